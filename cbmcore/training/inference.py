"""A faster copy of a frozen image network, for a CPU."""

import warnings
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn


@torch.no_grad()
def frozen_trace(network: nn.Module, images: Tensor) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """A trace with batch normalisation folded into the convolutions.

    It is the network itself if that has none to fold, can't be traced, or gives more than rounding away from it on
    these images. The trace sees only the first, so the check also covers another batch size.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return network
    with suppress(RuntimeError, AssertionError), warnings.catch_warnings(action="ignore"):
        trace = torch.jit.trace(network, images[:1], check_trace=False)
        trace = torch.jit.optimize_for_inference(torch.jit.freeze(trace))
        expected = network(images)[0]
        torch.testing.assert_close(trace(images)[0], expected, rtol=0, atol=1e-4 * expected.abs().max().item())
        return trace
    return network
