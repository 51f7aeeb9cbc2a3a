"""Fetching the user's own images and texts for a report, since a store holds only their row numbers.

This reads the data itself, so it is the one part of a report that needs torch.
"""

from dataclasses import replace

import pandas as pd

from cbmcore.config.errors import UserError
from cbmcore.evaluation.outputs.mistakes import previews
from cbmcore.store.privacy import unmarked
from cbmcore.store.results import StoredResults
from cbmcore.swept import data_of_run


def with_samples(results: StoredResults, notices: list[str]) -> StoredResults:
    """Return the results with a way to fetch samples. Why a fetch fails is added to `notices`."""

    def fetch(run_id: str, mistakes: pd.DataFrame) -> pd.DataFrame:
        try:
            dataset = data_of_run(results, run_id)
        except UserError as error:
            notices.append(f"Some samples can't be shown. {unmarked(str(error))}")
            return mistakes
        return mistakes.assign(**previews(dataset.inputs, mistakes["sample"].to_numpy()))

    return replace(results, fetch_samples=fetch)
