"""How well scores rank positives above negatives: the ROC area and average precision."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Ranked:
    """Scores [..., N], sorted once, with the positives and negatives counted around each. Unknown cells are neither."""

    def __init__(self, scores: Tensor, positive: Tensor, known: Tensor) -> None:
        scores, self._order = scores.contiguous().sort(-1)
        self._positive = (positive & known).expand_as(scores).gather(-1, self._order)
        self._negative = (~positive & known).expand_as(scores).gather(-1, self._order)
        self._positives = self._positive.sum(-1, keepdim=True)
        self._negatives = self._negative.sum(-1, keepdim=True)
        self._tie_start = torch.searchsorted(scores, scores)
        self._tie_end = torch.searchsorted(scores, scores, right=True)

    def _below(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """For each score, how many of the masked ones are lower, and how many are lower or equal."""
        counts = F.pad(mask.cumsum(-1), (1, 0))
        return counts.gather(-1, self._tie_start), counts.gather(-1, self._tie_end)

    def _share_below(self, mask: Tensor) -> Tensor:
        lower, lower_or_equal = self._below(mask)
        return (lower + lower_or_equal).double() / (2 * mask.sum(-1, keepdim=True))

    def auroc(self) -> Tensor:
        """The ROC area, with ties counted half. NaN where only one value occurs."""
        lower, lower_or_equal = self._below(self._negative)
        wins = ((lower + lower_or_equal) * self._positive).sum(-1)
        return wins.double() / (2 * self._positives * self._negatives)[..., 0]

    def auroc_scores(self) -> Tensor:
        """[..., N] scores whose mean is the area, and whose variance is DeLong's estimate of its own."""
        area = self.auroc()[..., None]
        count = self._order.shape[-1]
        of_positives = (self._share_below(self._negative) - area) * self._positive / self._positives
        of_negatives = (1 - self._share_below(self._positive) - area) * self._negative / self._negatives
        scores = area + count * (of_positives + of_negatives)
        return torch.empty_like(scores).scatter_(-1, self._order, scores)

    def average_precision(self) -> Tensor:
        """The mean, over positives, of the precision at that positive's score. NaN where there is none."""
        found = self._positives - self._below(self._positive)[0]
        false_alarms = self._negatives - self._below(self._negative)[0]
        precision = found.double() / (found + false_alarms).clamp(min=1)
        return (precision * self._positive).sum(-1) / self._positives[..., 0]

    def precision_scores(self) -> Tensor:
        """[N] scores whose mean is the average precision, and whose variance is that of its linear approximation.

        A sample changes its own precision if it is positive, and that of every positive that doesn't outrank it.
        """
        found = (self._positives - self._below(self._positive)[0]).double()
        flagged = found + self._negatives - self._below(self._negative)[0]
        precision = found / flagged.clamp(min=1)
        average = self.average_precision()
        sums = F.pad((torch.stack([1 - precision, -precision]) * self._positive / flagged).cumsum(1), (1, 0))
        of_positive, of_negative = sums[:, self._tie_end]
        effects = torch.where(self._positive, precision - average + of_positive, of_negative * self._negative)
        scores = average + (effects - effects.mean()) * len(effects) / self._positives
        return torch.empty_like(scores).scatter_(-1, self._order, scores)


def auroc(scores: Tensor, positive: Tensor, known: Tensor) -> Tensor:
    return Ranked(scores, positive, known).auroc()
