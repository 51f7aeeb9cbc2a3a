"""A run's order of concepts, and the part `ordering`: how that order changes with the training sample."""

from collections.abc import Iterator

import numpy as np
import torch

from cbmcore.data.statistics.ordering import mrmr
from cbmcore.evaluation.part import Context, Part
from cbmcore.store.rows import Rows
from cbmcore.training.observed import Observed
from cbmcore.training.run import Run

_RESAMPLES = 5


@torch.no_grad()
def ranking_rows(run: Run) -> Rows:
    """The run's ranking, with each concept's weight in the full head where that is linear."""
    weights = np.full(len(run.ranking.order), np.nan)
    per_column = run.model.head_weights()
    if per_column is not None:
        weights[: len(run.order)] = np.add.reduceat(per_column.cpu().numpy(), run.model.columns.offsets[:-1])
    return Rows("ranking", run.ranking.table(run.dataset) | {"head_weight": weights})


def _resampled_orders(seen: Observed, _: Context) -> Iterator[Rows]:
    dataset = seen.dataset
    rng = np.random.default_rng(seen.seed)
    train = dataset.rows("train")
    names = np.array([concept.name for concept in dataset.concepts])
    for resample in range(_RESAMPLES):
        order = mrmr(dataset, rng.choice(train, len(train))).order
        yield Rows("resamples", {"resample": resample, "rank": np.arange(1, len(order) + 1), "concept": names[order]})


ORDERING = Part("ordering", _resampled_orders)
