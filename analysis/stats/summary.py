"""The short answers that the command line gives."""

import pandas as pd

from analysis.stats.sections import sections
from cbmcore.store.results import StoredResults


def winners(results: StoredResults) -> pd.DataFrame:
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
