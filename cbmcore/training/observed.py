"""What a trained model makes of one split: the argument of every metric."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import torch
from torch import Tensor

from cbmcore.data.dataset import Dataset
from cbmcore.models.protocol import Batch, ConceptModel, Correction
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.progress import PULSE
from cbmcore.training.decision_rule import DecisionRule, Share, fit_line, margins
from cbmcore.training.network import Network
from cbmcore.training.operating_threshold import positive_subjects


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
    rule_of: Callable[[int], DecisionRule] | None = None
    """For two classes, gives the decision rule of the head at each level."""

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
        """Return the samples that have any known concept, or all if none has."""
        has_labels = self.truth.known.any(1)
        return self if has_labels.all() or not has_labels.any() else self.take(has_labels.nonzero()[:, 0])

    @torch.no_grad()
    def map(self, function: Callable[..., Tensor], *per_sample: Tensor) -> Tensor:
        """Apply `function(state, *per_sample)` to as many samples at a time as the model can take."""
        PULSE.beat()
        chunks = zip(*(values.split(self.model.rows_at_once) for values in (self.state, *per_sample)), strict=True)
        return torch.cat([function(*chunk) for chunk in chunks])

    @cached_property
    def representation(self) -> Tensor:
        """The concept codes z, as [N, D, E]."""
        return self.map(self.model.representation)

    @cached_property
    def probabilities(self) -> Tensor:
        """The concepts' probabilities [N, D]."""
        return self.map(self.model.concept_probabilities)

    def output(self, level: int | None = None, corrected: int = 0) -> Tensor:
        """Return the output [N, C] of the head at `level`, with the first `corrected` concepts set to their true
        values.
        """
        top = self.model.levels[-1]
        if level not in (None, top) or corrected not in (0, top):
            return self._output(level, corrected)
        if corrected not in self._full_outputs:
            self._full_outputs[corrected] = self._output(level, corrected)
        return self._full_outputs[corrected].clone()

    def rule(self, level: int | None = None) -> DecisionRule | None:
        return self.rule_of(level or self.model.levels[-1]) if self.rule_of else None

    def as_validation(self) -> Self:
        """With two classes, return these samples with the decision rules that are fitted to them."""
        return replace(self, rule_of=cache(self._fit_rule)) if len(self.dataset.target.values) == 2 else self

    def _fit_rule(self, level: int) -> DecisionRule:
        dataset = self.dataset
        subjects = positive_subjects(self.dataset, self.rows)
        output = self.output(level)
        target = self.truth.target
        rule = DecisionRule.fit(output, target, dataset.positive, dataset.wanted_sensitivity, subjects)
        labelled = self.labelled()
        if not self.is_correctable or len(labelled.truth.target.unique()) < 2:
            return rule
        corrected = margins(labelled.output(level, level), rule.positive)
        slope, intercept = fit_line(corrected, labelled.truth.target == rule.positive)
        return replace(rule, corrected_slope=slope, corrected_intercept=intercept)

    def corrected_share(self, level: int | None, corrected: int) -> Share:
        """Return each sample's share [N] of corrected concepts, once the first `corrected` are set wherever known."""
        if not corrected or self.rule_of is None:
            return 0.0
        level = level or self.model.levels[-1]
        firsts = self.model.columns.offsets[: min(corrected, level)]
        return self.truth.known[:, firsts].sum(1).double() / level

    def decisive(self, output: Tensor, level: int | None = None, share: Share = 0.0) -> Tensor:
        """Turn a head's output into scores whose highest is its answer.

        Only the decision rule of two classes changes it.
        """
        rule = self.rule(level)
        return output if rule is None else rule.decisive(output, share)

    def decided(self, level: int | None = None, corrected: int = 0) -> Tensor:
        """[N, C] as `output`, but the highest score is the class that the run answers, by its decision rule."""
        return self.decisive(self.output(level, corrected), level, self.corrected_share(level, corrected))

    def class_probabilities(self, level: int | None = None, corrected: int = 0) -> Tensor:
        """Return the class probabilities [N, C] of the head at `level`. Those of two classes are calibrated."""
        return self._probabilities(self.output(level, corrected), level, self.corrected_share(level, corrected))

    def _probabilities(self, output: Tensor, level: int | None, share: Share) -> Tensor:
        rule = self.rule(level)
        return output.softmax(-1) if rule is None else rule.probabilities(output, share)

    def verdict(self, output: Tensor, level: int | None = None, share: Share = 0.0) -> tuple[Tensor, Tensor]:
        """From a head's output [..., C] to the probability of its answer, and that answer."""
        predicted = self.decisive(output, level, share).argmax(-1)
        return self._probabilities(output, level, share).gather(-1, predicted[..., None])[..., 0], predicted

    def headline(self, level: int, corrected: bool = False) -> float:
        """The accuracy of the head at `level`, or its R², without or with that level's concepts corrected."""
        output = self.decided(level, level if corrected else 0)
        target = self.truth.target
        if not self.model.is_classifier:
            return 1 - ((output[:, 0] - target).double().square().mean() / target.var(correction=0)).item()
        return (output.argmax(1) == target).sum().item() / len(target) if output.isfinite().all() else math.nan

    @cached_property
    def _full_outputs(self) -> dict[int, Tensor]:
        """A cache of the full head's output without and with all corrections, which some models infer slowly."""
        return {}

    def _output(self, level: int | None, corrected: int) -> Tensor:
        if not corrected:
            return self.map(lambda state: self.model.predict(state, None, level))

        def predict(state: Tensor, values: Tensor, mask: Tensor) -> Tensor:
            return self.model.predict(state, Correction(values, mask), level)

        return self.map(predict, self.truth.concepts, self.truth.known & (self.model.columns.owner < corrected))
