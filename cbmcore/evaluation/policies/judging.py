"""Scoring a model's output for each sample along a correction curve."""

import math

import torch
from torch import Tensor


def judge_classes(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """For logits [B, S, C] and classes [B]: whether each is right, and −log₂ of the true class's probability, [B, S].

    It equals `argmax` and `log_softmax`, which are several times slower over a short last axis.
    """
    index = target[:, None, None].expand(-1, output.shape[1], 1)
    shifted = (output - output.amax(2, keepdim=True)).div_(math.log(2))
    of_target = shifted.gather(2, index)[..., 0]
    is_right = of_target == 0
    total = shifted.exp2_().sum(2)
    is_tied = is_right & (shifted.floor_().sum(2) > 1)
    if is_tied.any():
        is_right[is_tied] = output[is_tied].argmax(1) == index[..., 0][is_tied]
    return is_right, total.log2() - of_target


def judge(output: Tensor, target: Tensor, variance: Tensor | None) -> Tensor:
    """Return each output's score and its bits of cross-entropy, [B, S, 2].

    `variance` is that of a continuous target.
    """
    if variance is None:
        is_right, bits = judge_classes(output, target)
        return torch.stack([is_right.float(), bits], 2)
    score = 1 - (output[..., 0] - target[:, None]).square() / variance
    return torch.stack([score, torch.full_like(score, math.nan)], 2)
