"""Faster rules under `vmap` for the three operations that take most of a pack's step.

torch's own rules copy a shared input for every run, transpose each weight's gradient, and take a loss apart into a
dozen passes. Each rule here gets the runs' stacked tensors, with the runs first, and gives the same values.

This is the one module that uses private names of torch. The public way, an `autograd.Function` with a `vmap` method,
costs more than the rules save. If those names change, a pack fails, and a sweep then trains its runs alone.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.overrides import TorchFunctionMode


def outside_vmap() -> AbstractContextManager[object]:
    """Leave `vmap` for a moment, so that torch picks the kernels that it would pick for a run alone."""
    return temporarily_pop_interpreter_stack()


def _linear(inputs: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    if inputs.stride(0) == 0:  # The runs share their inputs, so their layers are one wide layer.
        wide = F.linear(inputs[0], weights.flatten(0, 1), biases.flatten())
        return wide.unflatten(1, biases.shape).transpose(0, 1).contiguous()
    if inputs.shape[2] > inputs.shape[1]:  # Transposing the outputs is then cheaper than the weights' gradient.
        return torch.baddbmm(biases[..., None], weights, inputs.mT).mT.contiguous()
    return torch.baddbmm(biases[:, None], inputs, weights.mT)


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none").view_as(target).mean(1)


class StackedOps(TorchFunctionMode):
    """Sends linear layers and cross-entropies within `vmap` to the faster rules above."""

    def __init__(self, runs: int) -> None:
        super().__init__()
        self._runs = runs

    def __torch_function__(self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is F.linear and len(arguments) == 3 and arguments[0].ndim == 2 and arguments[2] is not None:
            return self._by_rule(_linear, arguments)
        if function is F.binary_cross_entropy_with_logits and _is_plain(keywords, "none"):
            return self._by_rule(partial(function, reduction="none"), arguments)
        if function is F.cross_entropy and _is_plain(keywords, "mean") and arguments[1].ndim == 1:
            return self._by_rule(_cross_entropy, arguments)
        return function(*arguments, **keywords)

    def _by_rule(self, rule: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        level = torch._C._functorch.current_level()
        stacks = [torch._C._functorch._remove_batch_dim(tensor, level, self._runs, 0) for tensor in tensors]
        with outside_vmap():  # Or torch would still take the loss apart.
            result = rule(*stacks)
        return torch._C._functorch._add_batch_dim(result, 0, level)


def _is_plain(keywords: dict[str, Any], reduction: str) -> bool:
    """Whether a loss has this reduction, and no weights or other options."""
    usual = {"reduction": reduction, "ignore_index": -100, "label_smoothing": 0.0}
    return all(value is None or (name in usual and value == usual[name]) for name, value in keywords.items())
