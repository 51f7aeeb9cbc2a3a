"""Heads whose first layer is linear in the concepts' codes, so that the effects of corrections add up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.base.registry import is_builtin
from cbmcore.models.parts.batch import Correction


class Summed(NamedTuple):
    """The full head's output is `rest(offset + Σ_d codes_d · weight_d)`."""

    codes: Tensor
    """[B, D, E] each depends on no correction but its own column's."""
    weight: Tensor
    """[D, E, H]"""
    offset: Tensor | float
    rest: Callable[[Tensor], Tensor]
    """[..., H] to [..., C]"""

    @classmethod
    def through(cls, layers: nn.Sequential, codes: Tensor) -> "Summed":
        """For a `perceptron` that reads the codes [B, E, D], flattened."""
        first = layers[0]
        assert isinstance(first, nn.Linear)
        weight = first.weight.unflatten(1, codes.shape[1:]).permute(2, 1, 0)
        return cls(codes.transpose(1, 2), weight, 0.0 if first.bias is None else first.bias, layers[1:])

    @property
    def is_linear(self) -> bool:
        """Whether the total is the output."""
        return isinstance(self.rest, nn.Identity) or (isinstance(self.rest, nn.Sequential) and not self.rest)

    def total(self) -> Tensor:
        """[B, H]"""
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
        """The same as `predict` at the top level."""

    def matched_sums(self, state: Tensor, correction: Correction) -> Iterator[tuple[range, Summed, Summed]]:
        """For each head: the numbers of corrections that it is matched to, and its sum without and with them all."""
        raise NotImplementedError


def summing(model: nn.Module) -> SummingModel | None:
    """A user's subclass may predict in its own way, so it takes the general path."""
    return model if isinstance(model, SummingModel) and is_builtin(type(model)) else None
