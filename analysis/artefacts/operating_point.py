"""For two classes: each model's scores at its operating point, its risks, and its lead over other scores."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from matplotlib.figure import Figure
from numpy.typing import NDArray

from analysis.render.artefact import Artefact, Plot, table
from analysis.render.plotting import legend, line_style, new_panels
from analysis.render.risk_plots import RiskCurves, draw_risks
from analysis.stats.answer import BINARY_SCORES
from analysis.stats.cells import Difference, Rounded
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant
from cbmcore.store.specs import comparator_metric, comparators_in

_RISK_SCORES = {"calibration_slope": "Slope", "calibration_intercept": "Intercept", "brier": "Brier score"}


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    variants = [variant for variant in comparison.plotted_arms if comparison.runs_with(variant, "operating_point")]
    if "sensitivity" not in comparison.metrics or not variants:
        return
    rows = [
        {"Model": variant.label, "Threshold": Rounded(comparison.mean(variant, "threshold"), 3)}
        | {
            "Misses": Rounded(comparison.mean(variant, "misses"), 1),
            "False alarms": Rounded(comparison.mean(variant, "false_alarms"), 1),
        }
        | {
            f"{title} (%)": comparison.cell(variant, metric, scale=100, digits=1, shows_interval=True)
            for metric, title in BINARY_SCORES.items()
        }
        for variant in variants
    ]
    positive = variants[0].row["positive"]
    wanted = variants[0].config.get("data.sensitivity")
    caption = (
        f"A test sample is flagged as “{positive}” if its risk exceeds the threshold. That is set on validation "
        f"{f'for a sensitivity of {wanted:.0%}' if wanted else 'to the rate of that class'}; data.positive and "
        "data.sensitivity change it. Counts are means over seeds. The positive and negative predictive values "
        "(PPV, NPV) hold only where the class is as common as here."
    )
    yield table(comparison, "operating_point", "At the operating point", caption, rows)
    caption = "On the test split, for each arm's first seed. A dot marks its operating point."
    yield Plot("operating_point", "ROC and precision-recall curves", caption, partial(_draw, comparison, variants))
    if "brier" in comparison.metrics:
        yield from _risks(comparison, variants)
    comparators = comparators_in(comparison.metrics)
    if comparators:
        yield _against_comparators(comparison, variants, comparators)


def _risks(comparison: Comparison, variants: list[Variant]) -> Iterator[Artefact]:
    rows = [
        {"Model": variant.label}
        | {title: comparison.cell(variant, metric, shows_interval=True) for metric, title in _RISK_SCORES.items()}
        for variant in variants
    ]
    caption = (
        "The risks are calibrated on validation, and scored here on the test split. True risks have a slope of 1 and "
        "an intercept of 0. A slope under 1 says that they are too extreme, and an intercept above 0 that they are too "
        "low. Risks that separate the classes fully have no slope."
    )
    yield table(comparison, "risk_scores", "How true the risks are", caption, rows)
    caption = (
        "On the test split, for each arm's first seed. Left: up to ten equally large groups, which lie on the "
        "diagonal if the risks are true. Right: the cases found, less the false alarms weighted by the odds at which "
        "one would act. A model is of use where it lies above both grey lines."
    )
    if any("calibration" in _series(comparison, variant) for variant in variants):
        yield Plot("risks", "Calibration and decision curves", caption, partial(_draw_risks, comparison, variants))


def _series(comparison: Comparison, variant: Variant) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
    """Return the points of each line of its first seed."""
    rows = comparison.rows("pictures", replace(variant, run_ids=variant.run_ids[:1]), "operating_point")
    lines = rows.query("split == 'test' and picture == 'operating_point'").groupby("series", observed=True)
    return {str(name): (line.x.to_numpy(), line.y.to_numpy()) for name, line in lines}


def _draw_risks(comparison: Comparison, variants: list[Variant]) -> Figure:
    models = [
        RiskCurves(
            _series(comparison, v),
            comparison.mean(replace(v, run_ids=v.run_ids[:1]), "threshold"),
            line_style(v, variants),
        )
        for v in variants
    ]
    return draw_risks([model for model in models if "calibration" in model.series])


def _against_comparators(comparison: Comparison, variants: list[Variant], comparators: list[str]) -> Artefact:
    rows = []
    for variant, name in product(variants, comparators):
        row: dict[str, Any] = {"Model": variant.label, "Compared with": name}
        for metric in ("auroc", "sensitivity", "specificity"):
            ours, theirs = (
                comparison.cell(variant, of, scale=100, digits=1) for of in (metric, comparator_metric(name, metric))
            )
            row[BINARY_SCORES[metric]] = Difference.paired(ours, theirs)
        rows.append(row)
    caption = (
        "Each model's lead over a column of existing scores, in points on the test split. That column's direction and "
        "threshold are set on validation, as a model's are."
    )
    return table(comparison, "comparators", "Against existing scores", caption, rows)


def _draw(comparison: Comparison, variants: list[Variant]) -> Figure:
    figure, (roc, precision) = new_panels(2, height=3.2)
    for variant in variants:
        first = replace(variant, run_ids=variant.run_ids[:1])
        style = line_style(variant, variants)
        rows = comparison.rows("pictures", first, "operating_point").query(
            "split == 'test' and picture == 'operating_point'"
        )
        found, passed, right = (comparison.mean(first, name) for name in list(BINARY_SCORES)[:3])
        for axes, series, point in ((roc, "roc", (100 - passed, found)), (precision, "precision", (found, right))):
            curve = rows[rows.series == series]
            axes.plot(100 * curve.x, 100 * curve.y, linewidth=1.2, **style)
            axes.plot(*point, "o", color=style["color"], markersize=7, markeredgecolor="white", zorder=3)
    roc.set(xlabel="False alarms, 100 − specificity (%)", ylabel="Sensitivity (%)")
    precision.set(xlabel="Sensitivity (%)", ylabel="Precision (%)", ylim=(-2, 102))
    return legend(figure)
