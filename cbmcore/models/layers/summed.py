"""Heads whose first layer is linear in the concepts' codes, so that the effects of corrections add up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.config.registry import is_builtin
from cbmcore.models.layers.batch import Correction


class Summed(NamedTuple):
    """A head's output, written as `rest(offset + Σ_d codes_d · weight_d)`."""

    codes: Tensor
    """[B, D, E] each depends on no correction but its own column's."""
    weight: Tensor
    """[D, E, H]"""
    offset: Tensor | float
    rest: Callable[[Tensor], Tensor]
    """[..., H] to [..., C]"""

    @classmethod
    def through(cls, layers: nn.Sequential, codes: Tensor) -> "Summed":
        """Write a `perceptron` that reads the flattened codes [B, E, D] as a sum."""
        first = layers[0]
        assert isinstance(first, nn.Linear)
        weight = first.weight.unflatten(1, codes.shape[1:]).permute(2, 1, 0)
        return cls(codes.transpose(1, 2), weight, 0.0 if first.bias is None else first.bias, layers[1:])

    @property
    def is_linear(self) -> bool:
        """Whether the total is the output."""
        return isinstance(self.rest, nn.Identity) or (isinstance(self.rest, nn.Sequential) and not self.rest)

    def total(self) -> Tensor:
        """Return the first layer's output [B, H]."""
        return self.codes.flatten(1) @ self.weight.flatten(0, 1) + self.offset

    def effects(self, then: "Summed", step: Tensor, steps: int) -> Tensor:
        """[B, steps, H] what is added to the total as the columns of each step go over to the codes of `then`.

        A column whose `step` [B or 1, D] is `steps` or more belongs to none.
        """
        batch, _, size = self.codes.shape
        step, order = step.clamp(max=steps).sort(dim=1, stable=True)
        order = order.expand(batch, -1)
        changes = (then.codes - self.codes).take_along_dim(order[..., None], 1)
        rows = order[..., None] * size + torch.arange(size, device=order.device)
        counts = step.new_zeros(len(step), steps + 1).scatter_add_(1, step, torch.full_like(step, size))
        counts = counts.expand(batch, -1).flatten()
        table = self.weight.flatten(0, 1).contiguous()
        starts = counts.cumsum(0) - counts
        sums = F.embedding_bag(rows.flatten(), table, starts, mode="sum", per_sample_weights=changes.flatten())
        return sums.view(batch, steps + 1, -1)[:, :steps]


class SummingModel(ABC):
    """A model whose corrections add up in its head's first layer, so that a curve is a running sum."""

    @abstractmethod
    def summed(self, state: Tensor, correction: Correction | None) -> Summed:
        """Return what `predict` gives at the top level, written as a sum over the columns."""

    def matched_sums(self, state: Tensor, correction: Correction) -> Iterator[tuple[range, Summed, Summed]]:
        """Yield for each head the numbers of corrections that it serves, and its sums before and after all of them."""
        raise NotImplementedError


def summing(model: nn.Module) -> SummingModel | None:
    """Return the model if its curves can be running sums.

    A user's subclass may predict in its own way, so its can't.
    """
    return model if isinstance(model, SummingModel) and is_builtin(type(model)) else None
