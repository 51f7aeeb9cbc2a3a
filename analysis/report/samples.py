"""Fetching the user's own images and texts for a report, since a store holds only their row numbers.

This reads the data itself, so it is the one part of a report that needs torch.
"""

import json
from dataclasses import replace

import numpy as np
import pandas as pd

from cbmcore.config.errors import UserError
from cbmcore.data.dataset import Dataset
from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.inputs import inputs_of_type, samples_of
from cbmcore.evaluation.outputs.mistakes import previews
from cbmcore.exporting.predictor import Predictor
from cbmcore.store.privacy import unmarked
from cbmcore.store.results import StoredResults
from cbmcore.swept import data_of_run, stored_in

_MAP_SIDE = 192


def with_samples(results: StoredResults, notices: list[str]) -> StoredResults:
    """Return the results with a way to fetch samples. Why a fetch fails is added to `notices`."""

    def fetch(run_id: str, mistakes: pd.DataFrame) -> pd.DataFrame:
        try:
            dataset = data_of_run(results, run_id)
        except UserError as error:
            notices.append(f"Some samples can't be shown. {unmarked(str(error))}")
            return mistakes
        mistakes = mistakes.assign(**previews(dataset.inputs, mistakes["sample"].to_numpy()))
        if not inputs_of_type(dataset.inputs, ImageFiles) and not isinstance(dataset.inputs, ImageArray):
            return mistakes
        try:
            return _with_maps(mistakes, dataset, Predictor(stored_in(results, run_id).export(None, 0.9)))
        except UserError as error:
            notices.append(f"Some maps can't be shown. {unmarked(str(error))}")
            return mistakes

    return replace(results, fetch_samples=fetch)


def _with_maps(mistakes: pd.DataFrame, dataset: Dataset, model: Predictor) -> pd.DataFrame:
    """Add the columns `mapped`, with each sample's first wrong concept, and `map`, if that has a clear place."""
    mapped = []
    pictures = []
    for row, wrong in zip(mistakes["sample"], mistakes["wrong"], strict=True):
        concepts = [found["concept"] for found in json.loads(wrong)[:1]] if isinstance(wrong, str) else []
        inputs = dataset.inputs.take(np.array([row]))
        if isinstance(inputs, ImageArray):
            prepared = next(iter(inputs.read(inputs.rows)))[0]
        else:
            prepared = model.prepare(samples_of(inputs)[0])
        maps = model.maps_of_prepared(prepared, concepts) if concepts else []
        mapped.append(concepts[0] if concepts else None)
        pictures.append(next((found.png(_MAP_SIDE) for found in maps if found.heat is not None), None))
    return mistakes.assign(mapped=mapped, map=pictures)
