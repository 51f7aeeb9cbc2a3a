"""How K concepts lie in a model's D columns.

A binary concept is one 0/1 column, a categorical one is one-hot, and a continuous one is standardised.
Concepts are in the model's own order, so a prefix of concepts is a prefix of columns.
"""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.data.dataset import ENOUGH_KNOWN, Variable


class Columns(nn.Module):
    """Converts between concept values [N, K] and a model's columns [N, D], and gives the concept loss."""

    owner: Tensor
    """[D] the concept of each column."""
    continuous: Tensor
    category: Tensor
    mean: Tensor
    std: Tensor
    positive_weight: Tensor
    """[D] r = negatives / positives on train, or 1 without imbalance weights."""
    label_weight: Tensor
    """[D] above 1 for a concept with few labels, whose loss would otherwise vanish beside the task's."""

    def __init__(self, concepts: tuple[Variable, ...]) -> None:
        super().__init__()
        self.concepts = concepts
        self.offsets = [0, *accumulate(concept.width for concept in concepts)]
        self.width = self.offsets[-1]
        spans = [slice(*ends) for ends in pairwise(self.offsets)]
        self.categorical = [span for span, c in zip(spans, concepts, strict=True) if c.kind == "categorical"]
        self.any_continuous = any(concept.kind == "continuous" for concept in concepts)
        self.weighted = "none"
        layout = [
            (j, concept.kind == "continuous", value if concept.kind == "categorical" else -1)
            for j, concept in enumerate(concepts)
            for value in range(concept.width)
        ]
        for name, values in zip(("owner", "continuous", "category"), zip(*layout, strict=True), strict=True):
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("std", torch.ones(self.width))
        self.register_buffer("positive_weight", torch.ones(self.width), persistent=False)
        self.register_buffer("label_weight", torch.ones(self.width), persistent=False)

    def fit(self, values: Tensor, balance: bool, weighted: str = "positives") -> None:
        """Take the statistics of the training values [N, K]. `weighted` is `train.balance_scope`."""
        mean = values.nanmean(0).nan_to_num()
        std = (values - mean).square().nanmean(0).sqrt().nan_to_num()
        self.mean = torch.where(self.continuous, mean[self.owner], 0)
        self.std = torch.where(self.continuous & (std[self.owner] > 0), std[self.owner], 1)
        known_share = (~values.isnan()).sum(0).clamp(min=1) / len(values)
        self.label_weight = (ENOUGH_KNOWN / known_share).clamp(min=1)[self.owner]
        self.weighted = weighted if balance else "none"
        if balance:
            columns, known = self.encode(values)
            positives = columns.sum(0)
            negatives = known.sum(0) - columns.sum(0)
            self.positive_weight = torch.where((positives > 0) & (negatives > 0), negatives / positives, 1)

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Values [N, K] to columns [N, D], 0 where unknown, and the mask of known cells."""
        spread = values[:, self.owner] if self.categorical else values
        known = ~spread.isnan()
        columns = torch.where(self.category >= 0, spread == self.category, (spread - self.mean) / self.std)
        return torch.where(known, columns, 0), known

    def prior_logits(self, truth: Tensor, known: Tensor) -> Tensor:
        """Return the constant logits [D] with the least loss.

        An encoder's bias starts there. On centred features, a rare concept's bias would need thousands of steps to
        arrive.
        """
        positives = (truth * known).sum(0)
        negatives = ((1 - truth) * known).sum(0)
        return torch.where(self.continuous, 0, ((positives + 1) / (negatives + 1)).log())

    def decode(self, probabilities: Tensor) -> Tensor:
        """The most likely value of each concept, [N, K]."""
        flat = torch.where(self.continuous, probabilities * self.std + self.mean, probabilities > 0.5)
        for span in self.categorical:
            flat[:, span.start] = probabilities[:, span].argmax(1)
        return flat[:, self.offsets[:-1]] if self.categorical else flat

    def confidence(self, probabilities: Tensor) -> Tensor:
        """[N, K] the probability of the most likely value. A continuous concept has none and counts as 1."""
        flat = torch.where(self.continuous, 1, torch.maximum(probabilities, 1 - probabilities))
        for span in self.categorical:
            flat[:, span.start] = probabilities[:, span].amax(1) / probabilities[:, span].sum(1).clamp(min=1e-12)
        return flat[:, self.offsets[:-1]] if self.categorical else flat

    def probabilities(self, logits: Tensor, softmax: bool = False) -> Tensor:
        """Turn logits into probabilities, by sigmoids or a softmax within each concept.

        Continuous columns pass through.
        """
        result = logits.sigmoid()
        if self.any_continuous or (softmax and self.categorical):
            result = torch.where(self.continuous, logits, result)
            for span in self.categorical if softmax else []:
                result[:, span] = logits[:, span].softmax(1)
        return result

    def binary_losses(self, logits: Tensor, truth: Tensor) -> Tensor:
        """The cross-entropy of each cell [..., D], with any imbalance weights.

        Weighting positives by r moves the best logit up by ln r. That shift is added here, inside the loss, so a
        model's own logits stay calibrated, and so does every probability that is formed from them.
        """
        if self.weighted == "positives":
            shifted = logits + self.positive_weight.log()
            return F.binary_cross_entropy_with_logits(shifted, truth, pos_weight=self.positive_weight, reduction="none")
        cells = F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
        return cells * self.positive_weight if self.weighted == "both" else cells

    def loss(self, logits: Tensor, truth: Tensor, known: Tensor, softmax: bool = False) -> Tensor:
        """Σ_j E_batch[loss_j] over known cells: cross-entropy, or squared error for a continuous concept."""
        cells = self.binary_losses(logits, truth)
        if self.any_continuous or (softmax and self.categorical):
            cells = torch.where(self.continuous, (logits - truth).square(), cells)
            for span in self.categorical if softmax else ():
                cells[:, span] = -truth[:, span] * logits[:, span].log_softmax(1)
        return (cells * (known * self.label_weight)).sum() / len(logits)
