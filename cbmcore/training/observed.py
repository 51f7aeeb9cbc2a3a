"""What a trained model makes of one split: the argument of every metric."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from cbmcore.base.arrays import Array
from cbmcore.base.progress import PULSE
from cbmcore.data.dataset import Dataset
from cbmcore.models.protocol import Batch, ConceptModel, Correction
from cbmcore.training.network import Network


@dataclass(frozen=True, eq=False)
class Observed:
    """A trained model's view of N samples. `Run.observe` gives one, and so does a metric's `observe`."""

    network: Network
    dataset: Dataset
    order: Array
    """[K] the dataset's index of each of the model's concepts."""
    seed: int
    split: str
    rows: Array
    """[N] the dataset's index of each sample."""
    state: Tensor
    truth: Batch

    @property
    def model(self) -> ConceptModel:
        return self.network.model

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: Tensor) -> Self:
        truth = Batch(*(values[index] for values in self.truth))
        return replace(self, rows=self.rows[index.cpu().numpy()], state=self.state[index], truth=truth)

    @cached_property
    def is_correctable(self) -> bool:
        """Whether the model predicts concepts, and an expert would know any of them."""
        return not self.model.no_concepts and bool(self.truth.known.any())

    def labelled(self) -> Self:
        """The samples that have any known concept, or all if none has."""
        has_labels = self.truth.known.any(1)
        return self if has_labels.all() or not has_labels.any() else self.take(has_labels.nonzero()[:, 0])

    @torch.no_grad()
    def map(self, function: Callable[..., Tensor], *per_sample: Tensor) -> Tensor:
        """`function(state, *per_sample)` over as many samples at a time as the model can take."""
        PULSE.beat()
        chunks = zip(*(values.split(self.model.rows_at_once) for values in (self.state, *per_sample)), strict=True)
        return torch.cat([function(*chunk) for chunk in chunks])

    @cached_property
    def representation(self) -> Tensor:
        """z as [N, D, E]."""
        return self.map(self.model.representation)

    @cached_property
    def probabilities(self) -> Tensor:
        """[N, D]"""
        return self.map(self.model.concept_probabilities)

    def output(self, level: int | None = None, corrected: int = 0) -> Tensor:
        """[N, C] from the head at `level`, with the first `corrected` concepts set to their true values."""
        top = self.model.levels[-1]
        if level not in (None, top) or corrected not in (0, top):
            return self._output(level, corrected)
        if corrected not in self._full_outputs:
            self._full_outputs[corrected] = self._output(level, corrected)
        return self._full_outputs[corrected].clone()

    def headline(self, level: int, corrected: bool = False) -> float:
        """The accuracy of the head at `level`, or its R², without or with that level's concepts corrected."""
        output, target = self.output(level, level * corrected), self.truth.target
        if not self.model.is_classifier:
            return 1 - ((output[:, 0] - target).double().square().mean() / target.var(correction=0)).item()
        return (output.argmax(1) == target).sum().item() / len(target) if output.isfinite().all() else math.nan

    @cached_property
    def _full_outputs(self) -> dict[int, Tensor]:
        """Most metrics ask for the full head without or with all corrections, which some models infer slowly."""
        return {}

    def _output(self, level: int | None, corrected: int) -> Tensor:
        if not corrected:
            return self.map(lambda state: self.model.predict(state, None, level))

        def predict(state: Tensor, values: Tensor, mask: Tensor) -> Tensor:
            return self.model.predict(state, Correction(values, mask), level)

        return self.map(predict, self.truth.concepts, self.truth.known & (self.model.columns.owner < corrected))
