"""The first screen's table of every arm, and the lines above it that say what was run."""

import json
from dataclasses import replace
from typing import Any

import pandas as pd

from analysis.stats.answer import BINARY_SCORES, Answer, listing
from analysis.stats.cells import Absent, Cell, mark_winner, with_bold
from analysis.stats.comparison import Comparison
from analysis.stats.models import PUBLISHED_WITHOUT_CORRECTIONS, SMALL_NETWORKS
from analysis.stats.variants import Variant
from cbmcore.config.errors import counted
from cbmcore.store.specs import comparator_metric, comparators_in

_DATASET_NAMES = {
    "table": "your own data",
    "awa2": "AwA2",
    "cebab": "CEBaB",
    "celeba": "CelebA",
    "cifar10": "CIFAR-10",
    "cub": "CUB-200-2011",
    "lad": "LAD",
    "mpi3d": "MPI3D",
    "shapes3d": "Shapes3D",
    "wbcatt": "WBCAtt",
}
_REFERENCES = {"majority": "Commonest class", "probe": "Linear probe", "concepts": "True concepts"}


def scoreboard(answer: Answer) -> pd.DataFrame:
    """Return a row for each arm, the chosen one first, and then one for each reference."""
    comparison = answer.comparison
    titles = _test_metrics(comparison)

    def on_test(variant: Variant, metric: str) -> Cell | Absent:
        return comparison.cell(variant, metric, scale=100, digits=1, shows_interval=True)

    columns: dict[str, list[object]] = {
        "Model": [variant.label for variant in answer.rows],
        comparison.selection_title: [_mean_only(comparison.selection_score(variant)) for variant in answer.rows],
    }
    for metric, title in titles.items():
        columns[title] = mark_winner([on_test(variant, metric) for variant in answer.rows])
    for count in dict.fromkeys([1, answer.few]):
        cells = [_after(answer, variant, count) for variant in answer.rows]
        if any(isinstance(cell, Cell) for cell in cells):
            columns[f"After {counted(count, 'answer')} (%)"] = mark_winner(cells)
    arms = with_bold(pd.DataFrame(columns, dtype=object))

    names = _REFERENCES | ({} if comparison.is_classification else {"majority": "The mean"})
    prefixes = {comparator_metric(name, ""): name for name in comparators_in(comparison.metrics)}
    references = []
    for prefix, label in (prefixes | {f"{name}_": text for name, text in names.items()}).items():
        found = {title: on_test(answer.model, prefix + metric) for metric, title in titles.items()}
        if any(isinstance(cell, Cell) for cell in found.values()):
            scores = {title: cell if isinstance(cell, Cell) else "n/a" for title, cell in found.items()}
            references.append(dict.fromkeys(columns, "") | {"Model": label} | scores)
    return pd.DataFrame([*arms.to_dict("records"), *references], dtype=object)


def _test_metrics(comparison: Comparison) -> dict[str, str]:
    titles = {"r2": "R²"}
    if "sensitivity" in comparison.metrics:
        titles = BINARY_SCORES
    elif comparison.is_classification:
        titles = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "weighted_kappa": "Weighted kappa"}
    return {metric: f"{title} (%)" for metric, title in titles.items() if metric in comparison.metrics}


def _mean_only(cell: Cell | Absent) -> Cell | Absent:
    return replace(cell, shows_spread=False) if isinstance(cell, Cell) else cell


def _after(answer: Answer, variant: Variant, count: int) -> Cell | Absent:
    policy = answer.policy_of(variant)
    if policy is None:
        return Absent.NOT_APPLICABLE
    return _mean_only(answer.comparison.point_of_curve(variant, policy, count, answer.curve_metric))


def scoreboard_notes(answer: Answer, cells: pd.DataFrame) -> str:
    """Explain the table's columns and rows."""
    comparison = answer.comparison
    notes = [
        f"{comparison.selection_rule} All other figures are on the test split, with 95% intervals in brackets.",
        "Bold marks a significant lead over every other arm.",
    ]
    if any(name.startswith("After ") for name in cells):
        source = answer.people.name if answer.people else "a perfect expert, whom each model asks by its own policy"
        notes.append(f"The last columns give {answer.curve_name} with {source}.")
    controls = [variant.label for variant in answer.rows[1:] if variant.row["not_applicable"]]
    if controls and not answer.model.row["not_applicable"]:
        notes.append(f"A model without concepts is a control, and is never chosen: {listing(controls)}.")
    changed = [variant.label for variant in answer.rows if _is_our_version(variant)]
    if changed:
        notes.append(f"Our own versions, whose heads see corrections in training, are {listing(changed)}.")
    if len(cells) > len(answer.rows):
        notes.append(
            "The last rows are references: a constant answer, a linear model on the features, and a model on the true "
            "concepts."
        )
    else:
        notes.append("Run the study again to add its reference rows: nothing is retrained.")
    return " ".join(notes)


def _is_our_version(variant: Variant) -> bool:
    is_changed = variant.config.get("model.training_corrections") and variant.config["train.mode"] != "independent"
    return variant.model in PUBLISHED_WITHOUT_CORRECTIONS and bool(is_changed)


def state_of(comparison: Comparison) -> str:
    """Say so if the sweep is unfinished, or if runs went wrong. A search trial may diverge without harm."""
    runs = comparison.runs.drop_duplicates("run_id")
    pending = sum(comparison.results.left.get(comparison.study, {}).values())
    failed = ((runs.status == "failed") | ((runs.status == "diverged") & (runs.role == "replicate"))).sum()
    faults = [f"is unfinished, with {counted(pending, 'run')} still to do"] if pending else []
    faults += [f"has {counted(int(failed), 'run')} that failed or diverged"] if failed else []
    return f"This sweep {', and '.join(faults)}, so these figures are incomplete." if faults else ""


def setting_of(comparison: Comparison) -> str:
    """Describe the data, the encoder and the budget."""
    return " ".join(filter(None, [_data(comparison), _encoders(comparison), _budget(comparison)]))


def dataset_title(comparison: Comparison) -> str:
    """Return the dataset's name as a reader knows it."""
    title = comparison.first.get("data.title")
    return title if isinstance(title, str) and title else _DATASET_NAMES.get(comparison.dataset, comparison.dataset)


def _data(comparison: Comparison) -> str:
    first = comparison.first
    name = dataset_title(comparison)
    target = f"{first['classes']} classes" if comparison.is_classification else "a continuous target"
    sentence = f"Data: {name}, with {target} and {counted(int(comparison.runs.concepts.max()), 'concept')}"
    if isinstance(first["split_sizes"], str):
        train, val, test = json.loads(first["split_sizes"])
        each = " in each replicate's own split" if pd.notna(first["pooled_data"]) else ""
        return f"{sentence}; {train:,} training, {val:,} validation and {test:,} test samples{each}."
    tested = comparison.cell(comparison.variants[0], "samples") if comparison.variants else None
    return f"{sentence}; {tested.mean:,.0f} test samples." if isinstance(tested, Cell) else f"{sentence}."


def _encoders(comparison: Comparison) -> str:
    rows: list[dict[str, Any]] = [variant.row for variant in comparison.plotted_arms] or [comparison.first]
    return f"Encoder: {listing(list(dict.fromkeys(map(_encoder, rows))))}."


def _encoder(row: dict[str, Any]) -> str:
    name = row["backbone.name"]
    if name == "identity":
        return "none, since the inputs are features"
    layers = row.get("backbone.layers")
    if isinstance(layers, str) and layers != "output":
        name = f"layers {layers.replace(',', ', ')} of {name}"
    if row["backbone.frozen"]:
        return f"{name} (frozen)"
    is_pretrained = row["backbone.pretrained"] and name not in SMALL_NETWORKS
    return f"{name} (fine-tuned)" if is_pretrained else f"{name} (trained from scratch)"


def _budget(comparison: Comparison) -> str:
    if not comparison.variants:
        return ""
    trials = comparison.runs.query("role == 'search'").groupby(["arm", "search_id"]).size().tolist()
    seeds = [len(variant.run_ids) for variant in comparison.variants]
    epochs = [int(variant.row["train.epochs"]) for variant in comparison.variants]
    search = f"{_span(trials, 'trial')} for each search" if trials else "no search"
    return f"Budget: {search}, and {_span(seeds, 'seed')} of {_span(epochs, 'epoch')} for each reported config."


def _span(counts: list[int], noun: str) -> str:
    most = counted(max(counts), noun)
    return most if min(counts) == max(counts) else f"{min(counts):,} to {most}"
