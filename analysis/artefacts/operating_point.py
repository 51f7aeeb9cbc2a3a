"""For two classes: each model's scores at its operating point, and its ROC and precision-recall curves."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from matplotlib.figure import Figure

from analysis.artefacts.kinds import Artefact, Plot, table
from analysis.render.plotting import legend, look, panels
from analysis.stats.answer import BINARY_SCORES
from analysis.stats.cells import Rounded
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant


def artefacts(c: Comparison) -> Iterator[Artefact]:
    variants = [variant for variant in c.best_per_model if c.runs_with(variant, "operating_point")]
    if "sensitivity" not in c.metrics or not variants:
        return
    rows = [
        {"Model": variant.label, "Threshold": Rounded(c.mean(variant, "threshold"), 3)}
        | {"Misses": Rounded(c.mean(variant, "misses"), 1), "False alarms": Rounded(c.mean(variant, "false_alarms"), 1)}
        | {
            f"{title} (%)": c.cell(variant, metric, scale=100, digits=1, shows_interval=True)
            for metric, title in BINARY_SCORES.items()
        }
        for variant in variants
    ]
    positive, wanted = variants[0].row["positive"], variants[0].config.get("data.sensitivity")
    caption = (
        f"A test sample is flagged as “{positive}” if its probability exceeds the threshold. That is set on validation "
        f"for {f'a sensitivity of {wanted:.0%}' if wanted else 'the best balanced accuracy'}; data.positive and "
        "data.sensitivity change it. Counts are means over seeds. The positive and negative predictive values "
        "(PPV, NPV) hold only where the class is as common as here."
    )
    yield table(c, "operating_point", "At the operating point", caption, rows)
    caption = "On the test split, for each model's first seed. A dot marks its operating point."
    yield Plot("operating_point", "ROC and precision-recall curves", caption, partial(_draw, c, variants))


def _draw(c: Comparison, variants: list[Variant]) -> Figure:
    figure, (roc, precision) = panels(2, height=3.2)
    for variant in variants:
        first, style = replace(variant, run_ids=variant.run_ids[:1]), look(variant, variants)
        rows = c.rows("pictures", first, "operating_point").query("split == 'test' and picture == 'operating_point'")
        found, passed, right = (c.mean(first, name) for name in list(BINARY_SCORES)[:3])
        for axes, series, point in ((roc, "roc", (100 - passed, found)), (precision, "precision", (found, right))):
            curve = rows[rows.series == series]
            axes.plot(100 * curve.x, 100 * curve.y, linewidth=1.2, **style)
            axes.plot(*point, "o", color=style["color"], markersize=7, markeredgecolor="white", zorder=3)
    roc.set(xlabel="False alarms, 100 − specificity (%)", ylabel="Sensitivity (%)")
    precision.set(xlabel="Sensitivity (%)", ylabel="Precision (%)", ylim=(-2, 102))
    return legend(figure)
