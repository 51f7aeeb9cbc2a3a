"""The Minimal CBM paper's Tables 3 to 7 as it prints them, with a column for each dataset."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis.papers.leakage import ALIGNMENT, correlation, urr_column
from analysis.render.artefact import Table, cell_notes
from analysis.stats.cells import Absent, mark_winner, with_bold
from analysis.stats.comparison import Comparison
from analysis.stats.papers import protocol_note, published
from analysis.stats.variants import Variant

NAME = "across_datasets"
_DATASETS = {"mpi3d": "MPI3D", "shapes3d": "Shapes3D", "cifar10": "CIFAR-10", "cub": "CUB", "awa2": "AwA2"}
_URR = "URR (%) by held-out cross-entropy; lower is better. The published values belong beside the authors' estimator."
_TABLES = {
    3: ("urr_task", "Leakage of task-related nuisances", _URR),
    4: ("urr_unrelated", "Leakage of unrelated nuisances", _URR),
    5: ("concept_accuracy", "Concept accuracy", "In percent."),
    6: ("accuracy", "Task accuracy", "In percent."),
}


def artefacts(sections: dict[str, Comparison]) -> Iterator[Table]:
    leaky = [
        (name, comparison)
        for dataset in _DATASETS
        for name, comparison in sections.items()
        if comparison.dataset == dataset
    ]
    leaky = [(name, comparison) for name, comparison in leaky if "urr_task" in comparison.metrics]
    datasets = [comparison.dataset for _, comparison in leaky]
    if len(set(datasets)) < 2:
        return
    columns = {
        _DATASETS[comparison.dataset] if datasets.count(comparison.dataset) == 1 else name: comparison
        for name, comparison in leaky
    }
    for number, (metric, title, meaning) in _TABLES.items():
        having = {name: comparison for name, comparison in columns.items() if metric in comparison.metrics}
        if having:
            yield _table(number, title, f"{meaning} {_gammas(having)}", _per_model(having, metric), having)
    having = {name: comparison for name, comparison in columns.items() if ALIGNMENT.keys() & comparison.metrics}
    if having:
        caption = (
            "Spearman's ρ with task-related URR across each dataset's configs. The two-sided p in brackets takes each "
            "model as one point, and the published one each config."
        )
        yield _table(7, "Alignment as a proxy for leakage", caption, _correlations(having), having)


def _three_gammas(comparison: Comparison) -> list[Variant]:
    """Return the variants at a low, a medium and a high γ, at which the paper compares its datasets."""
    families = [family for family in comparison.families("model.ib_weight") if family[0].model == "minimal"]
    if [len(family) for family in families] != [3]:
        return []
    return sorted(families[0], key=lambda variant: variant.config["model.ib_weight"])


def _gammas(columns: dict[str, Comparison]) -> str:
    values = {
        name: [f"{v.config['model.ib_weight']:g}" for v in _three_gammas(comparison)]
        for name, comparison in columns.items()
    }
    listed = "; ".join(f"{', '.join(gammas)} on {name}" for name, gammas in values.items() if gammas)
    return f"On the test split.{f' γ is {listed}.' if listed else ''}"


def _per_model(columns: dict[str, Comparison], metric: str) -> pd.DataFrame:
    cells: dict[str, dict[str, Any]] = {}
    for name, comparison in columns.items():
        strengths = dict(zip(_three_gammas(comparison), ("low", "medium", "high"), strict=False))
        rows = {f"minimal ({strengths[v]} γ)" if v in strengths else v.label: v for v in comparison.variants}
        ours: list[object] = [comparison.cell(variant, metric) for variant in rows.values()]
        is_urr = comparison.spec(metric).part == "urr"
        if is_urr:
            ours = urr_column(comparison, metric)
        elif metric != "accuracy":
            ours = mark_winner(ours)
        cells[name] = dict(zip(rows, ours, strict=True)) | dict.fromkeys(comparison.absent_arms, Absent.MISSING)
        if is_urr and f"{metric}_authors" not in comparison.metrics:
            continue
        if is_urr:
            cells[f"{name}, authors' estimator"] = {
                label: comparison.cell(v, f"{metric}_authors") for label, v in rows.items()
            }
        cells[f"Published {name}"] = {label: published("minimal", comparison, v, metric) for label, v in rows.items()}
    labels = dict.fromkeys(label for column in cells.values() for label in column)
    return pd.DataFrame(
        [
            {"Model": label}
            | {name: column.get(label, Absent.MISSING if name in columns else "") for name, column in cells.items()}
            for label in labels
        ],
        dtype=object,
    )


def _correlations(columns: dict[str, Comparison]) -> pd.DataFrame:
    rows = []
    for metric, label in ALIGNMENT.items():
        row = {"Metric": label}
        rows.append(row)
        for name, comparison in columns.items():
            found = correlation(comparison, metric)
            p_value = "too few models" if math.isnan(found.p_value) else f"{found.p_value:.2g}"
            row[name] = Absent.MISSING if math.isnan(found.over_configs) else f"{found.over_configs:.2f} ({p_value})"
            row[f"Published {name}"] = published("minimal", comparison, None, f"spearman_{metric}")
    return pd.DataFrame(rows, dtype=object)


def _table(number: int, title: str, caption: str, cells: pd.DataFrame, columns: dict[str, Comparison]) -> Table:
    cells = cells.drop(columns=[name for name in cells if name.startswith("Published") and not cells[name].any()])
    cells = with_bold(cells)
    notes = [
        caption,
        *cell_notes(cells, [variant for comparison in columns.values() for variant in comparison.variants]),
    ]
    notes += [
        f"{name}: {protocol_note('minimal', comparison)}"
        for name, comparison in columns.items()
        if f"Published {name}" in cells
    ]
    return Table(f"minimal_table_{number}", f"{title} (Minimal Table {number})", " ".join(notes), cells)
