"""A correction curve as a running sum. `ConceptModel.predict_along` is the reference that it is tested against."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from cbmcore.models.layers.summed import Summed, SummingModel
from cbmcore.models.protocol import Correction

_NUMBERS_AT_ONCE = 2**20
_FEW_NUMBERS = 2000


def rows_at_once(model: SummingModel, state: Tensor, steps: int) -> int:
    """Return how many samples' effects fit in a CPU's cache. A GPU takes far more."""
    _, size, width = model.summed(state[:1], None).weight.shape
    return max(1, _NUMBERS_AT_ONCE * (32 if state.is_cuda else 1) // (steps * max(size, width)))


def outputs_along(model: SummingModel, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
    """Yield the full head's outputs [b, count + 1, C] along the curve, for one chunk of samples after another."""
    size = rows_at_once(model, state, count)
    for states, answers, turns in zip(state.split(size), values.split(size), turn.split(size), strict=True):
        now = model.summed(states, None)
        then = model.summed(states, Correction(answers, torch.ones_like(turns, dtype=torch.bool)))
        yield _running(now, then, turns + 1, count + 1)


def matched_outputs(model: SummingModel, state: Tensor, correction: Correction, owner: Tensor) -> Iterator[Tensor]:
    """Yield the matched heads' outputs as the concepts are corrected in their order.

    `owner` is each column's concept.
    """
    size = rows_at_once(model, state, len(owner))
    for states, *answers in zip(state.split(size), *(tensor.split(size) for tensor in correction), strict=True):
        outputs = []
        for counts, now, then in model.matched_sums(states, Correction(*answers)):
            step = (owner[None, : now.codes.shape[1]] + 1 - counts.start).clamp(min=0)
            outputs.append(_running(now, then, step, len(counts)))
        yield torch.cat(outputs, 1)


def _running(now: Summed, then: Summed, step: Tensor, steps: int) -> Tensor:
    totals = now.effects(then, step, steps)
    totals[:, 0] += now.total()
    if len(totals) * totals.shape[2] < _FEW_NUMBERS:
        return now.rest(totals.cumsum(1))
    for before, after in pairwise(totals.unbind(1)):  # On a CPU this is several times as fast as cumsum.
        after.add_(before)
    return now.rest(totals)
