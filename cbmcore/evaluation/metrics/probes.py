"""Many small MLP probes, trained side by side as one batched model."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from cbmcore.runtime.progress import PULSE


class Probes(nn.Module):
    """P independent ReLU networks of one shape: [P, B, inputs] to [P, B, outputs]."""

    def __init__(self, count: int, sizes: list[int], generator: torch.Generator, same_start: bool = False) -> None:
        super().__init__()

        def uniform(rows: int, inputs: int, outputs: int) -> nn.Parameter:
            values = torch.rand(1 if same_start else count, rows, outputs, generator=generator) * 2 - 1
            return nn.Parameter((values * math.sqrt(6 / (inputs + outputs))).expand(count, -1, -1).clone())

        self.weights = nn.ParameterList(uniform(a, a, b) for a, b in pairwise(sizes))
        self.biases = nn.ParameterList(uniform(1, a, b) for a, b in pairwise(sizes))

    def forward(self, values: Tensor, which: slice = slice(None)) -> Tensor:
        PULSE.beat()
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(bias[which], values.relu() if layer else values, weight[which])
        return values


def standardiser(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation along an axis, with 1 for a constant."""
    std, mean = torch.std_mean(values, axis, keepdim=True)
    return mean, torch.where(std > 1e-7, std, 1)
