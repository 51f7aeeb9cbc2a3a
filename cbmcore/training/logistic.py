"""Logistic regression on one or two columns, exact enough that a fitted intercept makes the mean risk the rate."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_STEPS = 100
_LONGEST_STEP = 5
_DONE = 1e-9


def log_loss(log_odds: Tensor, outcomes: Tensor) -> float:
    return F.binary_cross_entropy_with_logits(log_odds, outcomes).item()


def information(design: Tensor, log_odds: Tensor) -> Tensor:
    """Return [P, P] the curvature of the mean log loss."""
    variances = log_odds.sigmoid() * (-log_odds).sigmoid()
    return design.T @ (design * variances[:, None]) / len(design) + 1e-12 * torch.eye(design.shape[1])


def fit_logistic(design: Tensor, outcomes: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    """Return the coefficients [P] of a design [N, P] in float64 on the CPU, by Newton's method."""
    coefficients = design.new_zeros(design.shape[1])
    for _ in range(_MOST_STEPS):
        log_odds = design @ coefficients + offset
        gradient = design.T @ (log_odds.sigmoid() - outcomes) / len(design)
        step = torch.linalg.solve(information(design, log_odds), gradient)
        step *= min(_LONGEST_STEP * (1 + coefficients.norm()) / (step.norm() + 1e-300), 1)
        loss = log_loss(log_odds, outcomes)
        while step.norm() > _DONE and log_loss(log_odds - design @ step, outcomes) > loss:
            step /= 2
        coefficients -= step
        if step.norm() <= _DONE:
            break
    return coefficients
