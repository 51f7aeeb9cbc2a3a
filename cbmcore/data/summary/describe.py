"""Looking at a dataset before training on it: its shape, its baselines, and what would spoil a study."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from cbmcore.config.digests import digest
from cbmcore.config.errors import some
from cbmcore.data.checks.leaks import void_reasons
from cbmcore.data.dataset import SPLITS, Dataset, group_ids
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.inputs import Vectors, inputs_of_type
from cbmcore.data.statistics.ceiling import concept_ceiling, true_concept_predictor
from cbmcore.data.statistics.ordering import mrmr
from cbmcore.data.summary.listing import (
    Agreement,
    ClassCounts,
    ColumnFacts,
    agreements,
    aligned,
    class_counts,
    column_facts,
)
from cbmcore.store.privacy import unmarked

_SPARSE = 0.1
_MOST_LISTED = 200


@dataclass(frozen=True, repr=False)
class Description:
    """What `describe` found in a dataset. It prints as the command's output."""

    facts: dict[str, str]
    """By heading."""
    notes: tuple[str, ...]
    """What is particular to this copy of the data."""
    warnings: tuple[str, ...]
    """What would make a study's results misleading."""
    columns: tuple[ColumnFacts, ...] = ()
    classes: tuple[ClassCounts, ...] = ()
    agreement: tuple[Agreement, ...] = ()
    """Of the target and of each concept, where several people have labelled a sample."""

    def __str__(self) -> str:
        lines = [
            *aligned(ColumnFacts._fields, self.columns),
            *aligned(ClassCounts._fields, self.classes[:_MOST_LISTED]),
            *aligned(("Agreement on", "Samples with two answers", "Krippendorff's α"), self.agreement),
        ]
        lines += [f"{heading:<20} {fact}" for heading, fact in self.facts.items()]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])

    __repr__ = __str__


def describe(dataset: Dataset, origin: str = "") -> Description:
    facts = ({"Source": origin} if origin else {}) | _summary_facts(dataset)
    if dataset.groups is not None:
        facts["Subjects"] = ", ".join(f"{len(np.unique(dataset.groups[dataset.rows(s)])):,} {s}" for s in SPLITS)
    for part, view in inputs_of_type(dataset.inputs, ImageFiles):
        missing = np.asarray(view.names)[~view.present()]
        facts[f"Images {part.name}".strip()] = f"{len(view) - len(missing):,} of {len(dataset):,} are present"
        if len(missing):
            facts[f"Missing {part.name}".strip()] = f"below {view.root}: {some(missing, 50)}"
    found = tuple(filter(None, [lack_of_inputs(dataset), *warnings(dataset)]))
    return Description(
        facts,
        tuple(map(unmarked, dataset.notes)),
        tuple(map(unmarked, found)),
        column_facts(dataset),
        class_counts(dataset),
        agreements(dataset),
    )


def lack_of_inputs(dataset: Dataset) -> str | None:
    """Return the message for a table that has no inputs, or None if it has some."""
    if not isinstance(dataset.inputs, Vectors) or dataset.inputs.values.shape[1] > 0:
        return None
    return (
        "The table has no inputs, so nothing can be trained on it. Give it a column `image` of paths or columns "
        "named `feature:NAME`, name a column with --set data.image=COLUMN or data.text=COLUMN, or put `image`, "
        "`text`, `features` or `image_folders` in a description."
    )


def _summary_facts(dataset: Dataset) -> dict[str, str]:
    """Return the summary's facts by heading. Baselines are scored on validation, so the test split stays unseen."""
    names = [concept.name for concept in dataset.concepts]
    values = dataset.concept_values
    train = dataset.rows("train")
    kinds = Counter(concept.kind for concept in dataset.concepts)
    same = defaultdict(list)
    for name, column, is_constant in zip(names, values.T, dataset.is_constant, strict=True):
        same["constant" if is_constant else digest(column)].append(name)
    constant = same.pop("constant", [])
    duplicates = [" = ".join(group) for group in same.values() if len(group) > 1]

    facts = {"Samples": f"{len(dataset):,}: " + ", ".join(f"{len(dataset.rows(s)):,} {s}" for s in SPLITS)}
    if dataset.is_classification:
        sizes = np.bincount(dataset.labels, minlength=len(dataset.target.values))
        facts["Classes"] = (
            f"{len(sizes):,} ({some(dataset.target.values)}), {sizes.min():,} to {sizes.max():,} samples each"
        )
    else:
        facts["Target"] = f"continuous, mean {dataset.labels.mean():.4g}, standard deviation {dataset.labels.std():.4g}"
    facts["Concepts"] = f"{len(names)} in {group_ids(dataset.concepts).max() + 1} groups"
    facts["Concepts by kind"] = ", ".join(f"{kinds[kind]} {kind}" for kind in sorted(kinds))
    if kinds["binary"]:
        rates = [np.nanmean(column) for c, column in zip(dataset.concepts, values.T, strict=True) if c.kind == "binary"]
        facts["Balance"] = (
            f"binary concepts hold in {min(rates):.1%} to {max(rates):.1%} of rows, median {np.median(rates):.1%}"
        )
    facts["Unknown cells"] = f"{np.isnan(values).mean():.1%}"
    facts["Constant"] = f"{len(constant)}: {some(constant, 10)}" if constant else "none"
    facts["Duplicates"] = f"{len(duplicates)}: {some(duplicates)}" if duplicates else "none"
    facts["People's answers"] = _answer_sources(dataset)
    related = sum(nuisance.task_related for nuisance in dataset.nuisances)
    facts["Nuisances"] = f"{related} task-related, {len(dataset.nuisances) - related} unrelated"

    scored_on = "val" if len(dataset.rows("val")) else "train"
    rows = dataset.rows(scored_on)
    order = mrmr(dataset, train).order
    baseline = concept_ceiling(dataset, order[:0], rows)[0]
    predictor = true_concept_predictor(dataset, tuple(order.tolist()))
    measure, baseline_name = ("accuracy", "Majority baseline") if dataset.is_classification else ("R²", "Mean baseline")
    facts[baseline_name] = f"{baseline:.1%} {measure} on {scored_on}"
    facts["True concepts allow"] = (
        f"{predictor.scores(rows).mean():.1%} {measure} on {scored_on}, by {predictor.name} fitted on train"
    )
    return facts


def _answer_sources(dataset: Dataset) -> str:
    sources = []
    if dataset.recorded_answers is not None:
        is_given = ~np.isnan(dataset.recorded_answers)
        sources.append(f"{is_given.sum():,} recorded, on {is_given.any((1, 2)).sum():,} samples")
    if dataset.answer_rates is not None:
        sources.append(f"rates by class for {(~np.isnan(dataset.answer_rates)).any(0).sum():,} concepts")
    return "; ".join(sources) or "none beside the labels, so correction curves are upper bounds"


def ranking_warnings(dataset: Dataset) -> list[str]:
    """Return the warnings that can be computed from the labels alone."""
    found = list(dataset.cautions)
    known = (~np.isnan(dataset.concept_values)).sum(0)
    sparse = np.flatnonzero(known < _SPARSE * known.max())
    if len(sparse):
        listed = some(f"'{dataset.concepts[j].name}' ({known[j]:,})" for j in sparse)
        found.append(
            f"{len(sparse)} concept(s) are known in few of the {len(dataset):,} rows, and rank lower for that: "
            f"{listed}. data.ignore or data.concepts leaves them out."
        )
    return found


def warnings(dataset: Dataset) -> list[str]:
    """Return a warning for each property of the data that would make results misleading."""
    found = [*void_reasons(dataset), *ranking_warnings(dataset)]
    trained = dataset.labels[dataset.rows("train")]
    absent = np.setdiff1d(dataset.labels, trained) if dataset.is_classification else np.empty(0, int)
    if len(absent):
        listed = some(dataset.target.values[label] for label in absent)
        found.append(f"{len(absent)} class(es) have no training sample and can never be predicted: {listed}.")
    return found
