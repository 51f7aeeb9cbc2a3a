"""Choosing the score above which a sample is flagged: for balanced accuracy, or to keep a promised sensitivity."""

import math

import numpy as np
import torch
from torch import Tensor

from cbmcore.config.errors import UserError
from cbmcore.data.dataset import Dataset
from cbmcore.runtime.arrays import Array

CONFIDENCE = 0.8
"""The chance that a threshold has at least the promised sensitivity on new cases."""


def counts_above(scores: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the distinct scores in falling order, and how many positives and negatives reach each."""
    ranked, order = scores.cpu().sort(descending=True)
    ends_a_tie = torch.cat([ranked[:-1] > ranked[1:], torch.ones(1, dtype=torch.bool)])
    hits = is_positive.cpu()[order]
    return ranked[ends_a_tie], hits.cumsum(0)[ends_a_tie].double(), (~hits).cumsum(0)[ends_a_tie].double()


def positives_needed(sensitivity: float) -> float:
    """Return the fewest cases whose lowest score is a threshold that keeps the promise."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(sensitivity)) if sensitivity < 1 else math.inf


def allowed_misses(cases: int, sensitivity: float) -> int:
    """Return how many of the independent positive cases may lie below the threshold.

    With m below it, the promise fails only if at most m cases fell among the lowest 1 − sensitivity of all cases. The
    chance of that is binomial, whatever the scores' distribution.
    """
    if sensitivity >= 1:
        return 0
    misses = torch.arange(cases + 1, dtype=torch.double)
    binomial = torch.distributions.Binomial(cases, torch.tensor(1 - sensitivity, dtype=torch.double))
    chance_of_failing = binomial.log_prob(misses).exp().cumsum(0)
    return max(int((chance_of_failing <= 1 - CONFIDENCE).sum()) - 1, 0)


def choose_threshold(scores: Tensor, is_positive: Tensor, sensitivity: float | None, subjects: int = 0) -> float:
    """Return the highest threshold that keeps the promise, or else the one with the best balanced accuracy.

    The positives count as so many `subjects`, if that is given. The threshold lies halfway to the next lower score. It
    is 0, which takes the likelier class, if the scores are all equal or a class has none.
    """
    ranked, found, alarms = counts_above(scores, is_positive)
    positives = int(found[-1])
    if not positives or not alarms[-1] or len(ranked) == 1:
        return 0.0
    if sensitivity is None:
        place = int((found / positives - alarms / alarms[-1]).argmax())
    else:
        cases = subjects or positives
        misses = allowed_misses(cases, sensitivity) * positives // cases
        place = int((found >= positives - misses).byte().argmax())
    return (ranked[place] + ranked[place + 1]).item() / 2 if place + 1 < len(ranked) else ranked[place].item() - 1


def positive_subjects(dataset: Dataset, rows: Array) -> int:
    positives = rows[dataset.labels[rows] == dataset.positive]
    return len(positives if dataset.groups is None else np.unique(dataset.groups[positives]))


def check_validation(dataset: Dataset) -> list[str]:
    """Refuse two classes of which validation lacks one. Return a warning if it is too small for the promise."""
    if len(dataset.target.values) != 2:
        return []
    rows = dataset.rows("val")
    wanted = dataset.wanted_sensitivity
    counts = np.bincount(dataset.labels[rows], minlength=2)
    if not counts.all():
        raise UserError(
            f"None of the {len(rows):,} validation samples is '{dataset.target.values[counts.argmin()]}', so no "
            "threshold can be set. Put some there, or raise data.val_fraction."
        )
    cases = positive_subjects(dataset, rows)
    if wanted is None or cases >= positives_needed(wanted):
        return []
    takes = "No number of cases is enough" if wanted == 1 else f"That takes {positives_needed(wanted):,} positive cases"
    promised = math.floor(100 * (1 - CONFIDENCE) ** (1 / cases))
    return [
        f"A sensitivity of {100 * wanted:g}% can't be promised. {takes} in validation, which has {cases}. The "
        f"threshold flags all of those, which promises {promised}%."
    ]
