"""Adam on plain tensors, for models whose inference is itself an optimisation."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from cbmcore.runtime.direct_adam import DirectAdam


def descend(start: Sequence[Tensor], gradient: Callable[..., Sequence[Tensor]], rates: Iterable[float]) -> list[Tensor]:
    """Take one Adam step for each rate. Adam is elementwise, so each sample's result is independent of its batch."""
    values = [value.clone(memory_format=torch.contiguous_format) for value in start]
    optimiser = DirectAdam([{"params": values}], weight_decay=0, is_decoupled=False)
    for rate in rates:
        optimiser.param_groups[0]["lr"] = rate
        for value, slope in zip(values, gradient(*values), strict=True):
            value.grad = slope.contiguous()
        optimiser.step()
    return values
