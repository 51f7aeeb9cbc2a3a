"""The short answers that the command line gives."""

import pandas as pd

from analysis.stats.sections import sections
from cbmcore.store.results import StoredResults


def winners(results: StoredResults) -> pd.DataFrame:
    """The reported configs as text, the best first. Of a long list, each model's best and the best of the rest."""
    return pd.DataFrame(
        {
            "arm": section.label(variant) if section.data_keys else variant.label,
            comparison.selection_title.lower(): comparison.selection_score(variant),
            f"test {comparison.measure} (%)": comparison.cell(variant, comparison.measure),
            "best config": variant.chosen,
        }
        for section in sections(results)
        for comparison in section.comparisons
        for variant in comparison.ranked
        if variant in comparison.plotted
    )
