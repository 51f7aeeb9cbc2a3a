"""The short answers that the command line gives."""

import math

import pandas as pd

from analysis.stats.comparison import comparisons
from analysis.store.results import Results
from analysis.store.schema import ResultsError
from analysis.store.selection import in_percent


def winners(results: Results) -> pd.DataFrame:
    """The reported configs, as text. Of a long list, each model's best and the best of the rest."""
    return pd.DataFrame(
        {
            "arm": variant.label,
            f"val {c.objective}{', %' if in_percent(c.objective) else ''}": str(c.validation_objective(variant)),
            f"test {c.measure}, %": str(c.cell(variant, c.measure)),
            "best config": variant.chosen,
        }
        for c in comparisons(results)
        for variant in c.plotted
    )


def select_for_budget(results: Results, budget: int | None) -> tuple[str, str]:
    """The run to export and the rule that chose it. Only validation figures are looked at."""
    found = [comparison for comparison in comparisons(results) if comparison.variants]
    if not found:
        raise ResultsError("No replicate has finished yet, so there is nothing to select.")
    c = max(found, key=lambda comparison: comparison.runs.finished.max())
    usable = [variant for variant in c.variants if not variant.row["not_applicable"]]
    scores = {}
    for variant in usable:
        wanted = variant.levels[-1] if budget is None else budget
        if wanted in variant.levels or (variant.config.get("model.shared_head") and 0 < wanted <= variant.levels[-1]):
            level = max((level for level in variant.levels if level <= wanted), default=variant.levels[0])
            plain, fixed = (c.mean(variant, metric, level, "val") for metric in (c.measure, f"corrected_{c.measure}"))
            scores[variant] = -math.inf if math.isnan(plain + fixed) else (plain + fixed) / 2
    if not scores:
        offered = ", ".join(map(str, sorted({level for variant in usable for level in variant.levels}))) or "none"
        raise ResultsError(f"No run has a head for a budget of {budget}. The budgets here are: {offered}.")
    best = max(scores, key=scores.__getitem__)
    rule = (
        f"the first seed of {best.label}, which has the best mean validation {c.measure} without and with corrections "
        "at this budget."
    )
    latest = f" Of the {len(found)} studies or datasets here, the latest was used." if len(found) > 1 else ""
    return best.run_ids[0], rule + latest
