"""Adam on plain tensors, for models whose inference is itself an optimisation."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor


def descend(start: Sequence[Tensor], gradient: Callable[..., Sequence[Tensor]], rates: Iterable[float]) -> list[Tensor]:
    """One Adam step per rate. Adam is elementwise, so each sample's result is independent of its batch."""
    values = [value.clone() for value in start]
    moments = [(torch.zeros_like(value), torch.zeros_like(value)) for value in values]
    for step, rate in enumerate(rates, 1):
        root = (1 - 0.999**step) ** 0.5
        for value, slope, (first, second) in zip(values, gradient(*values), moments, strict=True):
            first.lerp_(slope, 0.1)
            second.mul_(0.999).addcmul_(slope, slope, value=0.001)
            value.addcdiv_(first, second.sqrt().add_(1e-8 * root), value=-rate * root / (1 - 0.9**step))
    return values
