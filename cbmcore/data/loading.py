"""From a registered source to a dataset that is ready to train on: selected, split, checked and ablated."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cbmcore.config.errors import UserError, some, unknown
from cbmcore.data.ablations import with_concept_fraction, with_concept_noise, with_test_noise, with_train_fraction
from cbmcore.data.checks.copies import with_copies_together
from cbmcore.data.checks.image_files import with_decoding, without_missing_images
from cbmcore.data.checks.sizes import check_width
from cbmcore.data.dataset import INDEPENDENT, SPLITS, TEST, VAL, Dataset, group_ids
from cbmcore.data.images.inputs import Fit
from cbmcore.data.source import DataSource
from cbmcore.data.splits import cut, places, refuse_broken_groups, strata, with_fold
from cbmcore.data.words import fold, listed, same_value


def load_annotations(source: DataSource, path: Path | None) -> Dataset:
    """Read every row, with the concepts that the config keeps and a test split. It needs no images."""
    if path is not None and not path.exists():
        raise UserError(f"--data {path} does not exist. Point it at your copy of {source.name}.")
    source = source.drawn()
    dataset = source.read(path)
    subgroups = listed(source.common("subgroups"))
    if subgroups:
        dataset = with_subgroups(dataset, subgroups)
    dataset = _with_chosen_concepts(source, dataset)
    check_width(dataset)
    return _with_test_split(source, dataset)


def _with_chosen_concepts(source: DataSource, dataset: Dataset) -> Dataset:
    """Apply `data.concepts` and `data.keep_groups`."""
    names = listed(source.common("concepts"))
    if names:
        dataset = _with_only(dataset, names)
    if source.keep_groups is None:
        return dataset
    groups = group_ids(dataset.concepts)
    count = groups.max() + 1
    if source.keep_groups > count:
        raise UserError(f"data.keep_groups={source.keep_groups}, but there are only {count} groups.")
    shuffled = np.random.default_rng(source.subset_seed).permutation(count)
    order = shuffled if source.subset == "random" else np.arange(count)
    return dataset.keep_concepts(np.isin(groups, order[: source.keep_groups]))


def _with_test_split(source: DataSource, dataset: Dataset) -> Dataset:
    """Keep each subject and each set of copies together, and cut a fold or a test split if there is none."""
    folds = source.common("folds")
    if dataset.times is not None and (source.has_draws or {VAL, TEST} <= set(np.unique(dataset.split))):
        raise UserError("`time` cuts the splits, so it can't go with data.folds, data.resample or three given splits.")
    if _has_independent_rows(source, dataset):
        dataset = replace(dataset, groups=None)
    else:
        if not folds:
            refuse_broken_groups(dataset)
        near_copies = source.common("near_copies") and not source.is_built_in
        dataset = with_copies_together(dataset, keeps_its_split=not folds, with_near_copies=near_copies)
    if folds:
        return with_fold(dataset, folds, (source.draw or 0) % folds, source.split_seed)
    if (dataset.split == TEST).any():
        return dataset
    return cut(dataset, TEST, source.test_fraction, source.split_seed)


def _has_independent_rows(source: DataSource, dataset: Dataset) -> bool:
    group = source.common("group")
    if fold(group) not in ("", INDEPENDENT) and dataset.groups is None:
        raise UserError(
            f"data.group={group} names a column, which only a table has. For {source.name}, it may be none."
        )
    return dataset.has_independent_rows or fold(group) == INDEPENDENT or (source.is_built_in and not source.needs_files)


def _with_only(dataset: Dataset, names: list[str]) -> Dataset:
    known = {name for concept in dataset.concepts for name in (concept.name, concept.group) if name}
    unknown_names = [name for name in names if fold(name) not in set(map(fold, known))]
    if unknown_names:
        raise UserError("\n".join(str(unknown("concept in data.concepts:", name, known)) for name in unknown_names))
    wanted = set(map(fold, names))
    return dataset.with_concepts(np.array([bool({fold(c.name), fold(c.group)} & wanted) for c in dataset.concepts]))


def with_validation(source: DataSource, dataset: Dataset) -> Dataset:
    if (dataset.split == VAL).any():
        return dataset
    return cut(dataset, VAL, source.val_fraction, source.drawn().split_seed)


def load_dataset(source: DataSource, path: Path | None) -> Dataset:
    """Load the rows whose image exists, in three splits, with any ablations applied."""
    source = source.drawn()
    may_lack_most = source.is_built_in or source.common("missing_images") == "drop"
    dataset = without_missing_images(load_annotations(source, path), may_lack_most)
    dataset = _without_empty_classes(limited(source, with_validation(source, dataset)))
    for split in SPLITS:
        if len(dataset.rows(split)) < 2:
            raise UserError(f"The {split} split has fewer than 2 of the {len(dataset)} samples. Add rows, or subjects.")
    window = [float(end) for end in listed(source.common("window"))]
    fit: Fit = source.common("fit") or ("crop" if source.is_built_in else "stretch")
    dataset = with_decoding(dataset, (window[0], window[1]) if window else None, source.common("fourth_band"), fit)
    dataset = ablated(source, with_positive_class(source, dataset))
    return replace(dataset, is_public=source.is_built_in)


def limited(source: DataSource, dataset: Dataset) -> Dataset:
    """Apply `data.max_classes` and `data.max_per_class`."""
    if source.max_classes is not None:
        if not dataset.is_classification:
            raise UserError("data.max_classes is for classes, and the target is continuous.")
        kept = np.isin(dataset.labels, np.unique(dataset.labels)[: source.max_classes])
        dataset = _without_empty_classes(dataset.take(np.flatnonzero(kept)))
    if source.max_per_class is not None:
        place, _ = places(strata(dataset) * len(SPLITS) + dataset.split, [source.drawn().split_seed, 0])
        dataset = dataset.take(np.flatnonzero(place < source.max_per_class))
        dataset = dataset.noting(f"At most {source.max_per_class} samples per class and split were used.")
    return dataset


def with_positive_class(source: DataSource, dataset: Dataset) -> Dataset:
    name = source.common("positive")
    sensitivity = source.common("sensitivity")
    classes = dataset.target.values
    if source.common("comparators") and not (dataset.comparators and len(classes) == 2):
        raise UserError("data.comparators names columns of a table whose target has two classes.")
    if not name and sensitivity is None:
        return dataset
    if len(classes) != 2:
        has = f"has {len(classes)} classes: {some(classes, 20)}" if classes else "is continuous"
        raise UserError(f"data.positive and data.sensitivity are for two classes, and the target {has}.")
    name = same_value(name, classes) if name else ""
    if name is None:
        raise UserError(f"data.positive={source.common('positive')} is no class. The classes are: {some(classes)}.")
    return replace(dataset, positive_class=name, wanted_sensitivity=sensitivity)


def with_subgroups(dataset: Dataset, names: list[str]) -> Dataset:
    """Look up the variables that `data.subgroups` names. A table's reader has added its own columns already."""
    variables = zip(
        dataset.concepts + dataset.nuisances, [*dataset.concept_values.T, *dataset.nuisance_values.T], strict=True
    )
    known = {fold(variable.name): (variable, values) for variable, values in (*variables, *dataset.subgroups)}
    for name in names:
        if fold(name) not in known:
            raise unknown("name in data.subgroups:", name, [variable.name for variable, _ in known.values()])
    return replace(dataset, subgroups=tuple(known[fold(name)] for name in names))


def ablated(source: DataSource, dataset: Dataset) -> Dataset:
    seed = source.drawn().split_seed
    chance = source.common("concept_noise")
    if chance:  # First, so that every share of train has the same wrong labels.
        dataset = with_concept_noise(dataset, chance, seed)
    fraction = source.common("train_fraction")
    if fraction < 1:
        dataset = with_train_fraction(dataset, fraction, seed)
    fraction = source.common("concept_fraction")
    if fraction < 1:
        dataset = with_concept_fraction(dataset, fraction, seed)
    share = source.common("test_noise")
    if share:
        dataset = with_test_noise(dataset, share)
    return dataset


def require_two_classes(dataset: Dataset) -> None:
    if dataset.is_classification and (dataset.labels == dataset.labels[0]).all():
        only = dataset.target.values[dataset.labels[0]]
        raise UserError(f"All samples have the class '{only}'. At least two classes are needed.")


def _without_empty_classes(dataset: Dataset) -> Dataset:
    if not dataset.is_classification:
        return dataset
    require_two_classes(dataset)
    used = np.unique(dataset.labels)
    classes = len(dataset.target.values)
    if len(used) == classes:
        return dataset
    return dataset.with_classes(used).noting(f"{len(used)} of the {classes} classes are used.")
