"""What an average hides: metrics for imbalanced data, and results by class and nuisance."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, by_variant, table
from analysis.render.plotting import colour, new_panels, wrapped
from analysis.stats.answer import LEAST_SAMPLES
from analysis.stats.cells import Absent, Cell, Rounded, mark_winner
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant

_METRICS = {
    "balanced_accuracy": "Balanced accuracy (%)",
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "task_ece": "Calibration error",
    "concept_macro_f1": "Concept macro F1 (%)",
    "weighted_kappa": "Weighted kappa",
    "mean_absolute_error": "Mean absolute error",
}
_BY_CLASS = {
    "recall": "Recall",
    "precision": "Precision",
    "f1": "F1",
    "auroc": "AUROC",
    "average_precision": "Average precision",
}
_MOST_NAMED_CLASSES = 20
_MOST_CONFUSIONS = 50
_MOST_DRAWN_CONFUSIONS = 10

Breakdowns = dict[Variant, pd.DataFrame]


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    columns = {
        name: mark_winner(
            [comparison.cell(variant, metric) for variant in comparison.variants],
            comparison.spec(metric).higher_is_better,
        )
        for metric, name in _METRICS.items()
        if metric in comparison.metrics
    }
    if not columns:
        return
    caption = (
        "On the test split, with all of a model's concepts. Balanced accuracy is the mean recall. AUROC and average "
        "precision set each class against the rest. All three are means over the classes that occur in the split. "
        "Calibration error is that of the predicted class's probability, in 15 bins."
    )
    title = "Metrics for imbalanced data"
    if not comparison.is_classification:
        title = "Further metrics"
        caption = "On the test split, with all of a model's concepts."
    yield table(comparison, "imbalance", title, caption, by_variant(comparison, columns))

    stored = {variant: comparison.rows("breakdowns", variant, "imbalance") for variant in comparison.plotted_arms}

    def by(kind: str) -> Breakdowns:
        chosen = {variant: rows[(rows.split == "test") & (rows["by"] == kind)] for variant, rows in stored.items()}
        return {
            variant: rows.astype(dict.fromkeys(("run_id", "name", "item"), str))
            for variant, rows in chosen.items()
            if len(rows)
        }

    classes = by("class")
    if classes:
        caption = (
            "Each arm's best config on the test split, in percent. A class with "
            f"under {LEAST_SAMPLES} samples is n/a, and one that is never predicted has no precision."
        )
        yield table(comparison, "by_class", "Results by class", caption, _class_rows(classes))
    confusions = by("confusion")
    if confusions:
        yield from _confusion(comparison, confusions, next(iter(classes.values())).name.unique().tolist())
    nuisances = by("nuisance")
    if nuisances:
        yield from _by_nuisance(comparison, nuisances, by("nuisance and class"))


def _cells(rows: pd.DataFrame, *keys: str) -> dict[tuple[str, ...], Cell]:
    """Group rows into cells by the values of some columns, each over the runs that have a value."""
    values: dict[tuple[str, ...], dict[str, float]] = {}
    for run_id, value, *key in rows.dropna(subset="value")[["run_id", "value", *keys]].itertuples(index=False):
        values.setdefault(tuple(key), {})[run_id] = value
    return {key: Cell(by_run) for key, by_run in values.items()}


def _class_rows(stored: Breakdowns) -> Iterator[dict[str, Any]]:
    for variant, rows in stored.items():
        cells = _cells(rows, "name", "metric")
        for name, samples in rows.drop_duplicates("name")[["name", "samples"]].itertuples(index=False):
            values = {title: cells.get((name, metric), "") for metric, title in _BY_CLASS.items()}
            scores = values if samples >= LEAST_SAMPLES else dict.fromkeys(values, Absent.NOT_APPLICABLE)
            yield {"Model": variant.label, "Class": name, "Samples": samples} | scores


def _confusion(comparison: Comparison, stored: Breakdowns, classes: list[str]) -> Iterator[Artefact]:
    counts = {}
    for variant, rows in stored.items():
        total = rows.pivot_table("samples", "name", "item", aggfunc="sum").reindex(index=classes, columns=classes)
        counts[variant] = total.fillna(0) / rows.run_id.nunique()
    caption = "Each arm's best config on the test split, averaged over seeds."
    if len(classes) <= _MOST_NAMED_CLASSES:
        drawing = f"{caption} A row shows how one true class's samples are shared among the predicted classes."
        yield Plot("confusion", "Confusion matrix", drawing, partial(_draw_confusion, counts))
        lines = [
            {"Model": variant.label, "True class": name}
            | {f"As {given}": round(count, 1) for given, count in row.items()}
            for variant, matrix in counts.items()
            for name, row in matrix.iterrows()
        ]
        yield table(comparison, "confusion", "Confusion matrix, in samples", caption, lines)
        return
    confusions = {
        variant: matrix.mask(np.eye(len(matrix), dtype=bool) | (matrix == 0)).stack().dropna()
        for variant, matrix in counts.items()
    }
    lines = [
        {"Model": variant.label, "True class": true, "Taken for": given, "Samples": Rounded(count, 1)}
        for variant, pairs in confusions.items()
        for (true, given), count in pairs.nlargest(_MOST_CONFUSIONS).items()
    ]
    if lines:
        best = next(variant for variant in comparison.ranked if len(confusions.get(variant, ())))
        drawing = f"The test samples that {best.label} gives to a wrong class most often, averaged over seeds."
        yield Plot("confusion", "The commonest confusions", drawing, partial(_draw_commonest, best, confusions[best]))
        yield table(comparison, "confusion", "The commonest confusions, in samples", caption, lines)


def _draw_commonest(variant: Variant, confusions: pd.Series) -> Figure:
    commonest = confusions.nlargest(_MOST_DRAWN_CONFUSIONS)
    figure, (axes,) = new_panels(1, height=0.32 * len(commonest) + 0.3)
    labels = [f"{true}\ntaken for {given}" for true, given in commonest.index]
    axes.barh(range(len(labels)), commonest.to_numpy(), color=colour(variant.model))
    axes.set_yticks(range(len(labels)), labels, fontsize=7.5)
    axes.invert_yaxis()
    axes.set_xlabel("Test samples")
    return figure


def _draw_confusion(counts: dict[Variant, pd.DataFrame]) -> Figure:
    figure, all_axes = new_panels(len(counts), 2 if len(counts) == 4 else 3, 3.2)
    for axes, (variant, matrix) in zip(all_axes, counts.items(), strict=True):
        image = axes.imshow(100 * matrix.div(matrix.sum(axis=1), axis=0), cmap="Blues", vmin=0, vmax=100)
        axes.set(title=wrapped(variant.label), xlabel="Predicted class", ylabel="True class")
        axes.grid(False)
        names = [name if len(name) <= 14 else f"{name[:13]}…" for name in matrix.index]
        axes.set_xticks(range(len(names)), names, rotation=90, fontsize=7)
        axes.set_yticks(range(len(names)), names, fontsize=7)
        for (row, column), count in np.ndenumerate(matrix.to_numpy()) if len(matrix) <= 8 else ():
            shade = "white" if count > matrix.iloc[row].sum() / 2 else "black"
            axes.text(column, row, f"{count:.0f}", ha="center", va="center", color=shade, fontsize=7)
    figure.colorbar(image, ax=all_axes, label="Share of the true class (%)", shrink=0.7)
    return figure


def _by_nuisance(comparison: Comparison, stored: Breakdowns, crossed: Breakdowns) -> Iterator[Artefact]:
    values = []
    worst = []
    for variant, rows in stored.items():
        cells = _cells(rows, "name", "item")
        for name, item, samples in rows.drop_duplicates(["name", "item"])[["name", "item", "samples"]].to_numpy():
            where = {"Model": variant.label, "Nuisance": name, "Value": item}
            values.append(where | {"Samples": samples, "Accuracy (%)": cells[name, item]})
        for name, of_nuisance in rows.groupby("name", sort=False):
            line = {"Model": variant.label, "Nuisance": name} | _worst(of_nuisance, "value")
            if variant in crossed:
                line |= _worst(crossed[variant][crossed[variant].name == name], "value and class")
            worst.append(line)
    caption = "Each arm's best config on the test split. A continuous nuisance is cut into quantiles."
    yield table(comparison, "by_nuisance", "Accuracy by the values of each nuisance", caption, values)
    caption = (
        "The lowest test accuracy of any group, taken for each seed and then averaged. The group named is the one "
        "with the lowest mean, with its number of samples: a small group is often the worst by chance."
    )
    yield table(comparison, "worst_group", "The worst group", caption, worst)


def _worst(rows: pd.DataFrame, grouping: str) -> dict[str, Any]:
    groups = rows.groupby("item", sort=False).agg({"value": "mean", "samples": "first"})
    name = groups.value.idxmin()
    return {
        f"Worst {grouping}": f"{name} ({groups.samples[name]})",
        f"Accuracy by {grouping} (%)": Cell(rows.groupby("run_id", sort=False).value.min().to_dict()),
    }
