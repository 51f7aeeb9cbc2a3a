"""Each arm's best config, and accuracy against the concept budget."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import median_high

from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, table
from analysis.render.plotting import GREY, legend, level_lines, new_panels
from analysis.stats.cells import Absent, Cell
from analysis.stats.comparison import Comparison
from analysis.stats.people import PERFECT_EXPERT
from analysis.stats.variants import Variant


def _fewest(comparison: Comparison, variant: Variant) -> dict[str, object]:
    """The smallest level within a point of the variant's best, on validation, and its test figure."""
    if variant.no_concepts:
        return {"Fewest concepts": "n/a", "Accuracy with that many": "n/a"}
    # One fold validates on rows that another tests on, so each chooses its own level.
    levels = []
    values: dict[str, float] = {}
    for part in [replace(variant, run_ids=(i,)) for i in variant.run_ids] if variant.is_pooled else [variant]:
        means = {level: comparison.mean(part, comparison.measure, level, "val") for level in part.levels}
        scores = {level: mean for level, mean in means.items() if not math.isnan(mean)}
        levels.append(next((k for k, score in scores.items() if score >= max(scores.values()) - 1), part.levels[-1]))
        cell = comparison.cell(part, comparison.measure, levels[-1])
        if not isinstance(cell, Cell):
            return {"Fewest concepts": levels[-1], "Accuracy with that many": cell}
        values |= cell.values
    return {"Fewest concepts": median_high(levels), "Accuracy with that many": Cell(values)}


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    rows = [
        {
            "Model": variant.label,
            "Searched keys": variant.chosen or "none",
            comparison.selection_title: comparison.selection_score(variant),
            comparison.measure_name: comparison.cell(variant, comparison.measure),
            "All corrected": comparison.cell(variant, f"corrected_{comparison.measure}"),
        }
        | _fewest(comparison, variant)
        for variant in comparison.plotted_arms
    ]
    nested = any(len(variant.levels) > 1 for variant in comparison.plotted_arms)
    unused = [] if any(variant.chosen for variant in comparison.plotted_arms) else ["Searched keys"]
    unused += [] if nested else ["Fewest concepts", "Accuracy with that many"]
    rows = [{name: value for name, value in row.items() if name not in unused} for row in rows]
    rule = (
        f"{comparison.selection_rule} A search's winner is rerun on fresh seeds, and those runs are shown. The other "
        f"figures are on the test split. {PERFECT_EXPERT}"
    )
    if nested:
        rule += " Fewest concepts is the smallest level within a point of the config's best, on validation."
    yield table(
        comparison,
        "best",
        "Each arm's best config",
        rule,
        rows + [{"Model": arm, comparison.measure_name: Absent.MISSING} for arm in comparison.absent_arms],
    )

    def draw() -> Figure:
        figure, (plain, fixed) = new_panels(2, sharey=True)
        level_lines(plain, comparison, comparison.plotted_arms, comparison.measure)
        level_lines(fixed, comparison, comparison.plotted_arms, f"corrected_{comparison.measure}")
        most_nested = max(comparison.plotted_arms, key=lambda variant: len(variant.levels))
        lookup = comparison.lookup(most_nested).reindex(most_nested.levels)
        fixed.plot(lookup, "x", color=GREY, markersize=8, label="lookup table")
        plain.set(title="Predicted concepts", ylabel=comparison.measure_name)
        fixed.set(title="Those concepts corrected")
        return legend(figure)

    if nested:
        caption = (
            "Each arm's best config on the test split, through the head of each level. A flat model always reads all "
            f"its concepts, and its dotted line is for reference. Bars are one standard deviation. {PERFECT_EXPERT} "
            "The crosses are a lookup table on those true concepts, with no model."
        )
        yield Plot(
            "budget",
            "Accuracy against concept budget" if comparison.is_classification else "R² against concept budget",
            caption,
            draw,
        )
