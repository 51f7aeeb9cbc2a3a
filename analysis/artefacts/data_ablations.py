"""Each arm against the values of a `data.*` key."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, table
from analysis.render.bands import against_values, sorted_values
from analysis.render.plotting import legend, line_style, new_panels, wrapped
from analysis.stats.cells import Absent, Cell, Difference
from analysis.stats.sections import Placed, Section
from analysis.stats.variants import describe

_MOST_LINES = 16
_FEW_LABELS = "data.concept_fraction"
_REFERENCE = "Each class's commonest values"
_AREA = "correction_auc@random"
_CONTROLS_AREA = "correction_auc@counted_random"


def artefacts(section: Section) -> Iterator[Artefact]:
    main = section.main
    titles = {
        f"corrected_{main.measure}": "All corrected (%)",
        "concept_accuracy": "Concept accuracy (%)",
        "concept_macro_f1": "Concept macro F1 (%)",
        _AREA: "Correction area, random (%)",
    }
    metrics = {main.measure: main.measure_name} | {
        name: title for name, title in titles.items() if name in main.metrics
    }
    for key in section.data_keys:
        series = section.series(key)
        name = key.removeprefix("data.")
        if not series:
            continue
        reference = main.first[key]
        rows = [
            _row(label, key, points[value], points.get(main.variants[0].config.get(key)), metrics)
            for label, points in series.items()
            for value in sorted_values(list(points))
        ]
        if key == _FEW_LABELS:
            rows += _reference_rows(next(iter(series.values())), metrics)
        if len({placed.test_sets for points in series.values() for placed in points.values()}) > 1:
            caveat = (
                f"The test samples differ between the values of {key}, so a difference may come from them, and none "
                "is computed across test sets."
            )
        else:
            caveat = "Every value is scored on the same test samples."
        caption = (
            f"On the test split. The change is in {main.measure}, from {describe({key: reference}, [key])}. {caveat}"
        )
        if _AREA in metrics and _CONTROLS_AREA in main.metrics:
            caption += " A model without concepts takes the corrections through a table counted from the labels."
        if any(row["Model"] == _REFERENCE for row in rows):
            caption += " The last rows give each sample the commonest concept values of a linear probe's class."
        yield table(main, f"against_{name}", f"Against {key}", caption, rows)
        caption = f"Bands are one standard deviation over seeds. {caveat}"
        yield Plot(f"against_{name}", f"Each arm against {key}", caption, partial(_plot, key, series, metrics))


def _row(label: str, key: str, placed: Placed, reference: Placed | None, metrics: dict[str, str]) -> dict[str, Any]:
    comparison = placed.comparison
    variant = placed.variant
    row = {"Model": label, key: describe(variant.row, [key]).partition("=")[2]}
    if key == _FEW_LABELS:
        row["Labelled rows"] = variant.row["labelled_rows"]
    row_of_cells = {name: _cell(placed, metric) for metric, name in metrics.items()}
    change: Difference | str = ""
    if reference is not None and reference != placed and reference.test_sets == placed.test_sets:
        change = Difference.paired(
            comparison.cell(variant, comparison.measure),
            reference.comparison.cell(reference.variant, comparison.measure),
        )
    return row | row_of_cells | {"Change": change}


def _cell(placed: Placed, metric: str) -> Cell | Absent:
    """Return a metric's cell. A model without concepts takes random corrections through its counted table."""
    if metric == _AREA and placed.variant.no_concepts and _CONTROLS_AREA in placed.comparison.metrics:
        metric = _CONTROLS_AREA
    return placed.comparison.cell(placed.variant, metric)


def _reference_rows(points: dict[Any, Placed], metrics: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Yield what so few labels give without a concept predictor: the commonest values of a linear probe's class."""
    for value in sorted_values(list(points)):
        placed = points[value]
        cell = placed.comparison.cell(placed.variant, "probe_concept_macro_f1")
        if isinstance(cell, Cell) and "concept_macro_f1" in metrics:
            row = _row(_REFERENCE, _FEW_LABELS, placed, None, {})
            yield row | {metrics["concept_macro_f1"]: cell}


def _plot(key: str, series: dict[str, dict[Any, Placed]], metrics: dict[str, str]) -> Figure:
    metrics = {name: title for name, title in metrics.items() if name != "concept_accuracy" or len(metrics) < 5}
    figure, all_axes = new_panels(len(metrics), 2 if len(metrics) == 4 else 3, 2.6)
    if key == _FEW_LABELS:
        key = "Training rows with concept labels"
        series = {
            label: {int(placed.variant.row["labelled_rows"]): placed for placed in points.values()}
            for label, points in series.items()
        }
    firsts = {label: next(iter(series[label].values())).variant for label in list(series)[:_MOST_LINES]}
    for axes, (metric, name) in zip(all_axes, metrics.items(), strict=True):
        lines = []
        for label, first in firsts.items():
            cells = {value: _cell(placed, metric) for value, placed in series[label].items()}
            lines.append((cells, line_style(first, list(firsts.values()), markers=True) | {"label": wrapped(label)}))
        against_values(axes, lines)
        axes.set(xlabel=key, ylabel=name)
    return legend(figure)
