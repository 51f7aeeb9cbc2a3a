"""Concept realignment (Singhi et al., 2024): a network that updates the other concepts after each correction.

It is trained on train, along the policy's own order, and stopped on validation. We depart from the authors in two ways.
It starts as the identity and learns what to add to each logit, so it does no harm where there is nothing to learn. And
the order is simulated once, without it, where they simulate it again in every step.
"""

from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cbmcore.models.layers.columns import Columns
from cbmcore.models.protocol import Correction, corrected
from cbmcore.runtime.progress import PULSE

_BATCH = 256
_MOST_CHECKS = 40
_STEPS_A_CHECK = 25
_PATIENCE = 4


class Rollouts(NamedTuple):
    """The corrections that a policy made on N samples, as the realigner's data. Each tensor is [N, D]."""

    probabilities: Tensor
    truth: Tensor
    known: Tensor
    turn: Tensor
    """How many corrections come before each column's."""


class Realigner(nn.Module):
    """The network that updates the uncorrected concepts' probabilities."""

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self.columns = columns
        width = max(64, columns.width)
        self.hidden = nn.Sequential(nn.Linear(2 * columns.width, width), nn.ReLU(), nn.Dropout(0.2))
        self.last = nn.Linear(width, columns.width)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def logits(self, probabilities: Tensor, correction: Correction) -> Tensor:
        given = 2 * corrected(probabilities, correction) - 1
        return probabilities.logit(1e-4) + self.last(self.hidden(torch.cat([given, given * correction.mask], 1)))

    def forward(self, probabilities: Tensor, correction: Correction) -> Tensor:
        """Update the probabilities. Continuous columns, and samples without a correction, stay as they are."""
        is_kept = self.columns.continuous | ~correction.mask.any(1, keepdim=True)
        return corrected(
            torch.where(is_kept, probabilities, self.logits(probabilities, correction).sigmoid()), correction
        )

    def loss(self, rollouts: Rollouts, steps: Tensor) -> Tensor:
        """Return the loss on the concepts that are still uncorrected after each sample's number of corrections [N,
        1].
        """
        probabilities, truth, known, turn = rollouts
        mask = known & (turn < steps)
        cells = F.binary_cross_entropy_with_logits(
            self.logits(probabilities, Correction(truth, mask)), truth, reduction="none"
        )
        return (cells * (known & ~mask & ~self.columns.continuous)).mean()


def fit_realigner(columns: Columns, train: Rollouts, val: Rollouts, count: int, seed: int) -> Realigner:
    """Train a realigner, and stop it on validation. `count` is the number of corrections in a whole curve."""
    device = train.truth.device

    def some_steps(rows: int) -> Tensor:
        return torch.randint(1, max(count, 2), (rows, 1)).to(device)

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(seed)
        realigner = Realigner(columns).to(device)
        optimiser = torch.optim.Adam(realigner.parameters(), 3e-3, weight_decay=1e-5)
        val = Rollouts(*(values.repeat(4, 1) for values in val))
        val_steps = some_steps(len(val.truth))
        least = realigner.eval().loss(val, val_steps).item()
        best = deepcopy(realigner)
        best_check = 0
        for check in range(1, _MOST_CHECKS + 1):
            PULSE.beat()
            for rows in torch.randint(len(train.truth), (_STEPS_A_CHECK, _BATCH)).to(device):
                optimiser.zero_grad()
                realigner.train().loss(Rollouts(*(values[rows] for values in train)), some_steps(_BATCH)).backward()
                optimiser.step()
            loss = realigner.eval().loss(val, val_steps).item()
            if loss < least:
                least = loss
                best = deepcopy(realigner)
                best_check = check
            elif check - best_check >= _PATIENCE:
                break
    return best
