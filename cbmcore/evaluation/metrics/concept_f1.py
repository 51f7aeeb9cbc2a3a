"""The macro F1 of predicted concepts: for each concept, the mean F1 of its values that occur or are predicted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cbmcore.evaluation.part import Measurement
from cbmcore.training.observed import Observed


@dataclass(frozen=True)
class ConceptF1:
    """The F1 of some predictions on one split. Shapes: N samples, K concepts, V values of all discrete concepts."""

    claimed: Tensor
    """[N, V] whether each value is predicted, where its concept is known."""
    true: Tensor
    """[N, V] whether it is the label."""
    owner: Tensor
    """[V] the concept of each value."""
    concepts: int

    @classmethod
    def of(cls, seen: Observed, predicted: Tensor) -> "ConceptF1":
        """Score predicted values [N, K] against the split's labels."""
        columns = seen.model.columns
        truth, known, _ = seen.truth
        is_discrete = ~columns.continuous
        is_binary = is_discrete & (columns.category < 0)

        def by_value(is_set: Tensor) -> Tensor:
            return torch.cat([(is_set & known)[:, is_discrete], (~is_set & known)[:, is_binary]], 1)

        owner = torch.cat([columns.owner[is_discrete], columns.owner[is_binary]])
        return cls(by_value(columns.encode(predicted)[0] > 0.5), by_value(truth > 0.5), owner, len(columns.concepts))

    @cached_property
    def _mentions(self) -> Tensor:
        return (self.claimed.sum(0) + self.true.sum(0)).double()

    @cached_property
    def _of_values(self) -> Tensor:
        return 2 * (self.claimed & self.true).sum(0) / self._mentions.clamp(min=1)

    def _sum_by_concept(self, values: Tensor) -> Tensor:
        return self._mentions.new_zeros(self.concepts).index_add(0, self.owner, values.double())

    def of_concepts(self) -> Tensor:
        """Return [K] each concept's macro F1. It is NaN for one that is continuous or never known."""
        return self._sum_by_concept(self._of_values) / self._sum_by_concept(self._mentions > 0)

    def measurement(self, level: int) -> Measurement:
        """Return the mean over the concepts, with each sample's share in it."""
        of_concepts = self.of_concepts()
        mean = of_concepts.nanmean()

        def scores() -> Tensor:
            values_in_its_concept = self._sum_by_concept(self._mentions > 0)[self.owner]
            weights = 1 / (self._mentions * values_in_its_concept * of_concepts.isfinite().sum()).clamp(min=1)
            hits = (self.claimed & self.true).float() @ (2 * weights).float()
            mentions = (self.claimed.float() + self.true) @ (self._of_values * weights).float()
            return mean + len(self.true) * (hits - mentions)

        return Measurement("concept_macro_f1", level, mean.item(), scores)


def commonest_values(train: Observed) -> Tensor:
    """Return [C, K] each class's commonest value of each concept. Without a label, it gets that of all classes."""
    dataset = train.dataset
    rows = dataset.rows("train")
    classes = dataset.labels[rows]
    table = np.zeros((len(dataset.target.values), len(train.order)), np.float32)
    for place, j in enumerate(train.order):
        if dataset.concepts[j].kind == "continuous":
            continue
        values = dataset.concept_values[rows, j]
        is_known = ~np.isnan(values)
        counts = np.zeros((len(table), max(dataset.concepts[j].width, 2)))
        np.add.at(counts, (classes[is_known], values[is_known].round().astype(int)), 1)
        overall = counts.sum(0) / (counts.sum() + 1)  # Below 1, so it only breaks ties.
        table[:, place] = (counts + overall).argmax(1)
    return torch.from_numpy(table).to(train.state.device)
