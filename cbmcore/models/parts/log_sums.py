"""The evidence model's sums over concepts, computed a few concepts at a time.

Left to autograd, a step fills several fresh tensors of samples by concepts by classes. With 200 classes, getting that
memory takes a CPU longer than the arithmetic.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_NUMBERS_IN_CACHE = 2**17


def _pieces(evidence: Tensor, table: Tensor, is_open: Tensor) -> Iterator[tuple[Tensor, ...]]:
    fitting = max(_NUMBERS_IN_CACHE // (evidence.shape[1] * table.shape[2]), 1)
    size = fitting if evidence.device.type == "cpu" else len(table)
    return zip(evidence.split(size), table.split(size), is_open[..., None].split(size), strict=True)


class LogSums(torch.autograd.Function):
    """Σ_j ln Σ_v a_j(v) T_j(v | y): once over all concepts, and once over the open ones.

    It takes a [K, B, V], T [K, V, C] and a mask [K, B] of zeros and ones, and gives two tensors [B, C].
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(evidence: Tensor, table: Tensor, is_open: Tensor) -> tuple[Tensor, Tensor]:
        of_all = of_open = evidence.new_zeros(())
        for a, t, mask in _pieces(evidence, table, is_open):
            logs = torch.bmm(a, t).log_()
            of_all, of_open = of_all + logs.sum(0), of_open + (logs * mask).sum(0)
        return of_all, of_open

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: object) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, of_all: Tensor, of_open: Tensor) -> tuple[Tensor, Tensor, None]:
        of_evidence, of_table = [], []
        for a, t, mask in _pieces(*ctx.saved_tensors):
            of_sums = (mask * of_open).add_(of_all).div_(torch.bmm(a, t))
            of_evidence.append(torch.bmm(t, of_sums.mT).mT)
            of_table.append(torch.bmm(a.mT, of_sums))
        return torch.cat(of_evidence), torch.cat(of_table), None
