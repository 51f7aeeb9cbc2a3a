"""The short answers that the command line gives."""

import math

import pandas as pd

from analysis.stats.comparison import Comparison
from analysis.stats.sections import sections
from analysis.stats.variants import Variant
from analysis.store.results import Results
from analysis.store.schema import ResultsError


def winners(results: Results) -> pd.DataFrame:
    """The reported configs, as text. Of a long list, each model's best and the best of the rest."""
    return pd.DataFrame(
        {
            "arm": section.label(variant) if section.data_keys else variant.label,
            f"val {c.objective.label}{', %' if c.objective.metric.in_percent else ''}": c.validation_objective(variant),
            f"test {c.measure}, %": c.cell(variant, c.measure),
            "best config": variant.chosen,
        }
        for section in sections(results)
        for c in section.comparisons
        for variant in c.plotted
    )


def select_for_budget(results: Results, budget: int | None) -> tuple[str, str]:
    """The run to export and the rule that chose it. Only validation values are looked at."""
    found = [section.main for section in sections(results) if section.main.variants]
    if not found:
        raise ResultsError("No replicate has finished yet, so there is nothing to select.")
    c = max(found, key=lambda comparison: comparison.runs.finished.max())
    usable = [variant for variant in c.variants if not variant.no_concepts]
    levels = {variant: level for variant in usable if (level := _level_for(variant, budget))}
    if not levels:
        offered = ", ".join(map(str, sorted({level for variant in usable for level in variant.levels}))) or "none"
        raise ResultsError(f"No run has a head for a budget of {budget}. The budgets here are: {offered}.")
    best = max(levels, key=lambda variant: (variant.is_current, _merit(c, variant, levels[variant])))
    rule = (
        f"the first seed of {best.label}, which has the best mean validation {c.measure} without and with corrections "
        "at this budget."
    )
    if len(found) > 1:
        rule += f" Of the {len(found)} studies or datasets here, the latest was used: {c.study}."
    return best.run_ids[0], rule


def _level_for(variant: Variant, budget: int | None) -> int | None:
    """The level whose validation values stand for the budget. A shared head can be cut between its levels."""
    if budget is None:
        return variant.levels[-1]
    if budget in variant.levels or (variant.config.get("model.shared_head") and 0 < budget <= variant.levels[-1]):
        return max((level for level in variant.levels if level <= budget), default=variant.levels[0])
    return None


def _merit(c: Comparison, variant: Variant, level: int) -> float:
    total = c.mean(variant, c.measure, level, "val") + c.mean(variant, f"corrected_{c.measure}", level, "val")
    return -math.inf if math.isnan(total) else total / 2
