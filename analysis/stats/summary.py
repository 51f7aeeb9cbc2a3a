"""The short answers that the command line gives."""

import pandas as pd

from analysis.stats.sections import sections
from cbmcore.store.results import StoredResults
from cbmcore.store.selection import Objective


def _heading(objective: Objective) -> str:
    return f"val {objective.label}, %" if objective.metric.in_percent else f"val {objective.label}"


def winners(results: StoredResults) -> pd.DataFrame:
    """The reported configs, as text. Of a long list, each model's best and the best of the rest."""
    return pd.DataFrame(
        {
            "arm": section.label(variant) if section.data_keys else variant.label,
            _heading(comparison.objective): comparison.validation_objective(variant),
            f"test {comparison.measure}, %": comparison.cell(variant, comparison.measure),
            "best config": variant.chosen,
        }
        for section in sections(results)
        for comparison in section.comparisons
        for variant in comparison.plotted
    )
