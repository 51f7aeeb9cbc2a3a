"""How well concept probabilities rank and how well they are calibrated."""

import torch
from torch import Tensor


def auroc(scores: Tensor, positive: Tensor, known: Tensor) -> Tensor:
    """The ROC area along the last axis, with ties counted half. NaN where only one value occurs."""
    scores, order = scores.contiguous().sort(-1)
    positives, negatives = (mask.expand_as(order).gather(-1, order) for mask in (positive & known, ~positive & known))
    below = torch.nn.functional.pad(negatives.cumsum(-1), (1, 0))
    first, after = (torch.searchsorted(scores, scores, right=right) for right in (False, True))
    wins = ((below.gather(-1, first) + below.gather(-1, after)) * positives).sum(-1)
    return wins.double() / (2 * positives.sum(-1) * negatives.sum(-1))


def calibration_error(confidence: Tensor, right: Tensor, bins: int = 15) -> float:
    """ECE of the top probabilities [N], in equal-width bins."""
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    return (index.bincount((confidence - right.float()).double(), bins).abs().sum() / len(confidence)).item()


def brier(probabilities: Tensor, truth: Tensor) -> float:
    """Summed over the values of one concept, [N, values]. A single column stands for a binary concept's two."""
    return (probabilities - truth).square().sum(1).mean().item() * (2 if truth.shape[1] == 1 else 1)
