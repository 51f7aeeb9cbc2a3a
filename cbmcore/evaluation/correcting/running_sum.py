"""A correction curve as a running sum. `ConceptModel.predict_along` is the reference that it is tested against."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cbmcore.models.parts.summed import SummingModel
from cbmcore.models.protocol import Correction

_NUMBERS_AT_ONCE = 2**20


def rows_at_once(model: SummingModel, state: Tensor, steps: int) -> int:
    """So many samples' effects stay in a CPU's cache. A GPU wants far more."""
    _, size, width = model.summed(state[:1], None).weight.shape
    return max(1, _NUMBERS_AT_ONCE * (32 if state.is_cuda else 1) // (steps * max(size, width)))


def outputs_along(model: SummingModel, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
    """[b, count + 1, C] for one chunk of samples after another."""
    size = rows_at_once(model, state, count)
    for own_state, own_values, own_turn in zip(state.split(size), values.split(size), turn.split(size), strict=True):
        now = model.summed(own_state, None)
        then = model.summed(own_state, Correction(own_values, torch.ones_like(own_turn, dtype=torch.bool)))
        totals = now.effects(then, own_turn + 1, count + 1)
        totals[:, 0] = now.total()
        steps = totals.unbind(1)
        for k in range(count):  # On a CPU this is several times as fast as cumsum.
            steps[k + 1].add_(steps[k])
        yield now.rest(totals)
