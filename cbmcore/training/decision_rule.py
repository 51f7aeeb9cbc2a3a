"""For two classes, a head's one calibration and its one decision rule. Every score and every export goes through it.

    log odds = slope · (logit of the positive class − the other's) + intercept

One line is fitted on validation without corrections, and one with all of them. A sample lies between the two by the
share of its concepts that are corrected. It is flagged if its log odds exceed the threshold.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cbmcore.training.operating_threshold import choose_threshold

_MOST_NEWTON_STEPS = 100
_LONGEST_STEP = 5
_CONVERGED = 1e-9


def log_loss(log_odds: Tensor, outcomes: Tensor) -> float:
    return F.binary_cross_entropy_with_logits(log_odds, outcomes).item()


def information(design: Tensor, log_odds: Tensor) -> Tensor:
    """Return [P, P] the curvature of the mean log loss."""
    variances = log_odds.sigmoid() * (-log_odds).sigmoid()
    return design.T @ (design * variances[:, None]) / len(design) + 1e-12 * torch.eye(design.shape[1])


def fit_logistic(design: Tensor, outcomes: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    """Return the coefficients [P] of a design [N, P] in float64 on the CPU, by Newton's method."""
    coefficients = design.new_zeros(design.shape[1])
    for _ in range(_MOST_NEWTON_STEPS):
        log_odds = design @ coefficients + offset
        gradient = design.T @ (log_odds.sigmoid() - outcomes) / len(design)
        step = torch.linalg.solve(information(design, log_odds), gradient)
        step *= min(_LONGEST_STEP * (1 + coefficients.norm()) / (step.norm() + 1e-300), 1)
        loss = log_loss(log_odds, outcomes)
        while step.norm() > _CONVERGED and log_loss(log_odds - design @ step, outcomes) > loss:
            step /= 2
        coefficients -= step
        if step.norm() <= _CONVERGED:
            break
    return coefficients


Share = Tensor | float
_LEAST_SPREAD = 0.01  # Of the log odds. A slope must stay positive, or it would turn the ranking round.


def margins(output: Tensor, positive: int) -> Tensor:
    """Turn logits [..., 2] into the head's own log odds of the positive class. Unlike a risk, they don't saturate."""
    return (output[..., positive] - output[..., 1 - positive]).double()


def fit_line(margins: Tensor, is_positive: Tensor) -> tuple[float, float]:
    """Fit the calibration's slope and intercept, so that the mean risk is the rate and the log loss is no worse.

    The slope is Platt's, which counts one error in each class more than was seen, so that it stays finite.
    """
    margins = margins.cpu()
    outcomes = is_positive.cpu().double()
    positives = outcomes.sum()
    negatives = (1 - outcomes).sum()
    spread = margins.std().item()
    if not (positives and negatives and spread > 0):
        return 1.0, 0.0
    ones = torch.ones_like(margins)[:, None]
    softened = torch.where(outcomes > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    standardised = (margins - margins.mean())[:, None] / spread
    platts = max(fit_logistic(torch.cat([standardised, ones], 1), softened)[0].item(), _LEAST_SPREAD) / spread

    def with_intercept(slope: float) -> tuple[float, float]:
        return slope, fit_logistic(ones, outcomes, slope * margins).item()

    slope, intercept = with_intercept(platts)
    is_worse = log_loss(slope * margins + intercept, outcomes) > log_loss(margins, outcomes)
    return with_intercept(1.0) if is_worse else (slope, intercept)


@dataclass(frozen=True)
class DecisionRule:
    """From one head's logits to risks, and to the class that it answers."""

    positive: int
    """The index of the class that matters."""
    slope: float
    intercept: float
    corrected_slope: float
    corrected_intercept: float
    threshold: float
    """In log odds."""

    @classmethod
    def fit(cls, output: Tensor, target: Tensor, positive: int, sensitivity: float | None, subjects: int = 0) -> Self:
        """Fit the rule to validation's logits [N, 2] without corrections. `subjects` counts the positive subjects."""
        own = margins(output, positive)
        is_positive = target == positive
        slope, intercept = fit_line(own, is_positive)
        if sensitivity is not None:
            threshold = choose_threshold(slope * own + intercept, is_positive, sensitivity, subjects)
        else:
            # With true risks, their mean is the best threshold for balanced accuracy. It varies far less with the
            # sample than the one that happens to do best on it.
            threshold = is_positive.double().mean().logit(1e-9).item() if own.std() > 0 else 0.0
        return cls(positive, slope, intercept, slope, intercept, threshold)

    @property
    def threshold_risk(self) -> float:
        return torch.tensor(self.threshold, dtype=torch.double).sigmoid().item()

    def log_odds(self, margins: Tensor, corrected: Share = 0.0) -> Tensor:
        """Return calibrated log odds. `corrected` is the share of corrected concepts, for all samples or for each."""
        slope = self.slope + corrected * (self.corrected_slope - self.slope)
        return slope * margins + self.intercept + corrected * (self.corrected_intercept - self.intercept)

    def probabilities(self, output: Tensor, corrected: Share = 0.0) -> Tensor:
        """Return [..., 2] the calibrated probabilities."""
        log_odds = self.log_odds(margins(output, self.positive), corrected)
        return self._in_class_order(log_odds, -log_odds).sigmoid().float()

    def decisive(self, output: Tensor, corrected: Share = 0.0) -> Tensor:
        """Return [..., 2] scores of which the answered class has the higher."""
        excess = self.log_odds(margins(output, self.positive), corrected) - self.threshold
        return self._in_class_order(excess, torch.full_like(excess, 1e-12)).float()

    def _in_class_order(self, of_positive: Tensor, of_other: Tensor) -> Tensor:
        return torch.stack([of_other, of_positive] if self.positive else [of_positive, of_other], -1)
