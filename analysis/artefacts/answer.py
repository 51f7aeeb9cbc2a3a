"""What the report opens with: the best config per model, and accuracy against the concept budget."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from analysis.artefacts.kinds import Artefact, Plot, table
from analysis.render.plotting import legend, level_lines, panels
from analysis.stats.cells import MISSING
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant


def _fewest(c: Comparison, variant: Variant) -> dict[str, object]:
    """The smallest level within a point of the variant's best, on validation, and its test figure."""
    if variant.no_concepts:
        return {"Fewest concepts": "n/a", "Accuracy with that many": "n/a"}
    scores = {level: c.mean(variant, c.measure, level, "val") for level in variant.levels}
    level = next((level for level, score in scores.items() if score >= max(scores.values()) - 1), variant.levels[-1])
    return {"Fewest concepts": level, "Accuracy with that many": c.cell(variant, c.measure, level)}


def artefacts(c: Comparison) -> Iterator[Artefact]:
    named_by_model = all(variant.arm == variant.model for variant in c.best_per_model)
    rows = [
        ({"Model": variant.label} if named_by_model else {"Model": variant.model, "Config": variant.label})
        | {
            "Searched keys": variant.chosen or "none",
            f"Validation {c.objective.label}": c.validation_objective(variant),
            c.measure_name: c.cell(variant, c.measure),
            "All corrected": c.cell(variant, f"corrected_{c.measure}"),
        }
        | _fewest(c, variant)
        for variant in c.best_per_model
    ]
    nested = any(len(variant.levels) > 1 for variant in c.best_per_model)
    unused = [] if any(variant.chosen for variant in c.best_per_model) else ["Searched keys"]
    unused += [] if nested else ["Fewest concepts", "Accuracy with that many"]
    rows = [{name: value for name, value in row.items() if name not in unused} for row in rows]
    rule = (
        f"Chosen by the mean validation {c.objective.label}; "
        "a search's winner is rerun on fresh seeds, and those runs are shown. "
        + (
            "The score averages over a model's own levels, so it doesn't rank flat against nested models. "
            if c.objective.metric.name in ("score", "correction_score") and nested
            else ""
        )
        + "The other figures are on the test split."
        + (
            " Fewest concepts is the smallest level within a point of the config's best, on validation."
            if nested
            else ""
        )
    )
    yield table(
        c,
        "best",
        "The best config per model",
        rule,
        rows + [{"Model": arm, c.measure_name: MISSING} for arm in c.absent_arms],
    )

    def draw() -> Figure:
        figure, (plain, fixed) = panels(2, sharey=True)
        level_lines(plain, c, c.best_per_model, c.measure)
        level_lines(fixed, c, c.best_per_model, f"corrected_{c.measure}")
        plain.set(title="Predicted concepts", ylabel=c.measure_name)
        fixed.set(title="Those concepts corrected")
        return legend(figure)

    if nested:
        caption = (
            "Each model's best config on the test split, through the head of each level. A flat model always reads all "
            "its concepts, and its dotted line is for reference. Bars are one standard deviation."
        )
        yield Plot(
            "budget",
            "Accuracy against concept budget" if c.is_classification else "R² against concept budget",
            caption,
            draw,
        )
