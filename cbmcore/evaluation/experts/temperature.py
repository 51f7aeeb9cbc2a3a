"""Making a classifier's probabilities mean what they say, by a temperature and intercepts set on validation."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cbmcore.training.decision_rule import DecisionRule
from cbmcore.training.observed import Observed

_TEMPERATURES = 2 ** torch.linspace(-7, 7, 57)
_LEAST_A_CLASS = 10
_MOST_ROUNDS = 200


@dataclass(frozen=True)
class Calibration:
    """The map from a head's logits, without corrections, to calibrated probabilities and to its answer."""

    temperature: float
    offsets: Tensor
    """[C] the intercepts."""
    rule: DecisionRule | None = None
    """For two classes. With more, the answer is the head's highest logit."""

    def log_probabilities(self, output: Tensor) -> Tensor:
        return (output.float() / self.temperature + self.offsets).log_softmax(-1)

    def verdict(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """From logits [N, C] to the probability of each answer, and that answer."""
        labels = (self.rule.decisive(output) if self.rule else output).argmax(1)
        return self.log_probabilities(output).gather(1, labels[:, None])[:, 0].exp(), labels

    @classmethod
    def of_rule(cls, rule: DecisionRule, device: torch.device) -> Self:
        return cls(1 / rule.slope, rule.intercept * (torch.arange(2, device=device) == rule.positive), rule)

    @classmethod
    def fit(cls, validation: Observed, level: int | None = None) -> Self:
        """Fit it on validation.

        If a class has too few samples for an intercept, the offsets only undo the class weights.
        """
        rule = validation.rule(level)
        if rule:
            return cls.of_rule(rule, validation.state.device)
        output = validation.output(level)
        target = validation.truth.target
        class_weight = validation.model.class_weight
        offsets = output.new_zeros(output.shape[1]) if class_weight is None else -class_weight.log()
        fitted = cls(1.0, offsets)._with_temperature(output, target)
        counts = target.bincount(minlength=output.shape[1])
        if counts.min() < _LEAST_A_CLASS:
            return fitted
        fitted = fitted._with_intercepts(output, counts)._with_temperature(output, target)
        return fitted._with_intercepts(output, counts)

    def _with_temperature(self, output: Tensor, target: Tensor) -> Self:
        """Choose the temperature by cross-entropy.

        As in Platt scaling, one extra error is counted, so that it stays finite.
        """
        slip = 1 / (len(target) + 2)
        candidates = [replace(self, temperature=temperature) for temperature in _TEMPERATURES.tolist()]
        losses = []
        for candidate in candidates:
            surprise = -candidate.log_probabilities(output)
            right = surprise.gather(1, target[:, None])[:, 0]
            runner_up = surprise.scatter(1, target[:, None], torch.inf).amin(1)
            losses.append(torch.lerp(right, runner_up, slip).mean())
        return candidates[int(torch.stack(losses).argmin())]

    def _with_intercepts(self, output: Tensor, counts: Tensor) -> Self:
        """Shift the offsets until each class's probabilities add up to its count."""
        fitted = self
        for _ in range(_MOST_ROUNDS):
            gaps = counts.log() - fitted.log_probabilities(output).logsumexp(0)
            fitted = replace(fitted, offsets=fitted.offsets + gaps)
        return fitted
