"""How far an input lies from the training data, so that an export can doubt one that is unlike any of it.

The measure is the squared Mahalanobis distance of the backbone's features under probabilistic PCA. It needs the
training features' mean and their leading directions, and none of the samples.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

MOST_ROWS = 2048
_MOST_DIRECTIONS = 64
_ROWS_A_DIRECTION = 10
_FLAGGED_SHARE = 0.005


@dataclass(frozen=True)
class Familiarity:
    """A Gaussian fitted to the training features [N, F], and the distance beyond which an input is unfamiliar."""

    mean: Tensor
    """[F]"""
    directions: Tensor
    """[F, Q] orthonormal."""
    variances: Tensor
    """[Q + 1] along each direction, and then in every other."""
    threshold: Tensor

    @classmethod
    def fit(cls, train: Tensor, train_classes: Tensor, validation: Tensor, validation_classes: Tensor) -> Self:
        """Fit it with every class counting equally, so that a rare one is as familiar as a common one."""
        weights = 1 / train_classes.bincount()[train_classes]
        weights = (weights / weights.sum())[:, None]
        mean = (weights * train).sum(0)
        centred = (train - mean) * weights.sqrt()
        rows, width = train.shape
        count = min(_MOST_DIRECTIONS, width, max(rows // _ROWS_A_DIRECTION, 1))
        start = torch.randn(width, count, generator=torch.Generator().manual_seed(0)).to(train.device)
        for _ in range(3):  # Subspace iteration, which is far cheaper than a whole decomposition.
            start = torch.linalg.qr(centred.T @ (centred @ start)).Q
        along, rotation = torch.linalg.eigh((centred @ start).T @ (centred @ start))
        total = centred.square().sum()
        others = (total - along.sum()) / max(width - count, 1)
        variances = torch.cat([along, others[None]]).clamp(min=1e-4 * total / width + 1e-12)
        fitted = cls(mean, start @ rotation, variances, mean.new_zeros(()))
        threshold = _threshold(fitted.distance(validation), validation_classes)
        return replace(fitted, threshold=1.01 * threshold)  # The margin absorbs rounding.

    def distance(self, features: Tensor) -> Tensor:
        centred = features - self.mean
        along = centred @ self.directions
        others = (centred - along @ self.directions.T).square().sum(1, keepdim=True)
        return (torch.cat([along.square(), others], 1) / self.variances).sum(1)

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        return ~(self.distance(features) <= self.threshold)  # So is NaN.


def _rarely_exceeded(values: Tensor) -> Tensor:
    """Return the value that about one more sample in 200 would exceed, or the highest if there are fewer."""
    place = min(math.ceil((len(values) + 1) * (1 - _FLAGGED_SHARE)), len(values))
    return values.sort().values[place - 1]


def _threshold(distances: Tensor, classes: Tensor) -> Tensor:
    """Return a distance that even the farthest class rarely exceeds.

    A rare class has too few samples to show its own tail. So each class gives only its typical distance, and all
    together how many times that a sample may lie out.
    """
    _, classes, counts = classes.unique(return_inverse=True, return_counts=True)
    logs = distances.clamp(min=1e-12).log()
    typical = torch.zeros_like(logs[: len(counts)]).index_add_(0, classes, logs) / counts
    beyond = (logs - typical[classes]) * (counts / (counts - 1).clamp(min=1)).sqrt()[classes]
    return torch.maximum((typical.max() + _rarely_exceeded(beyond)).exp(), _rarely_exceeded(distances))
