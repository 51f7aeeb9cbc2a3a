"""Watching validation during a phase, to keep its best epoch, to stop early, or to lower the rates on a plateau."""

import math
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from cbmcore.models.protocol import Batch, Phase, Step
from cbmcore.store.selection import score
from cbmcore.training.config import within
from cbmcore.training.observed import Observed
from cbmcore.training.run import CALIBRATION_ROWS, Run

_COUNTS = ("best_value", "best_epoch", "since_best", "since_change", "drops")


@dataclass
class EarlyStopping:
    """The best validation value of a phase so far, and how long ago it came."""

    best_value: float = -math.inf
    best_epoch: int = 0
    since_best: int = 0
    since_change: int = 0
    """Epochs since the best one, or since the rates last fell."""
    drops: int = 0
    """How often the rates have fallen."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def after_epoch(self, run: Run, phase: Phase, number: int, has_head: bool) -> None:
        config = run.config.train
        value = monitored(run, phase, config.monitor if has_head else "loss")
        least_gain = config.min_delta * abs(self.best_value) if math.isfinite(self.best_value) else 0
        if run.parallel.broadcast(value > self.best_value + least_gain):
            self.best_value = value
            self.best_epoch = number
            self.since_best = 0
            self.since_change = 0
            if config.keep == "best":
                self.best_weights = {name: tensor.clone() for name, tensor in run.network.state_dict().items()}
            return
        self.since_best += 1
        self.since_change += 1
        if config.schedule == "plateau" and self.since_change >= config.plateau_epochs:
            self.drops += 1
            self.since_change = 0

    def state(self) -> dict[str, Tensor]:
        counts = torch.tensor([getattr(self, name) for name in _COUNTS], dtype=torch.float64)
        return {"counts": counts} | {f"weights.{name}": tensor for name, tensor in self.best_weights.items()}

    @classmethod
    def restored(cls, tensors: dict[str, Tensor]) -> Self:
        value, epoch, since_best, since_change, drops = tensors["counts"].tolist()
        return cls(value, int(epoch), int(since_best), int(since_change), int(drops), within(tensors, "weights"))


@torch.no_grad()
def monitored(run: Run, phase: Phase, monitor: str) -> float:
    """Return the validation value that `train.monitor` names, signed so that higher is better."""
    if monitor == "score":
        run.calibrate(CALIBRATION_ROWS)
    seen = run.observe_states("val")
    model = run.model
    if monitor == "loss":
        return -_loss(seen, phase, run.config.train.batch_size)
    if monitor == "accuracy":
        return seen.headline(model.levels[-1])
    return score(seen.headline, model.levels, not model.no_concepts)


def _loss(seen: Observed, phase: Phase, batch_size: int) -> float:
    """Return the validation loss. Every epoch gets the same noise, so that only the weights differ."""
    torch.manual_seed(seen.seed)
    total = torch.zeros((), device=seen.state.device)
    batches = list(zip(*(values.split(batch_size) for values in (seen.state, *seen.truth)), strict=True))
    for number, (state, *truth) in enumerate(batches):
        terms = seen.model.loss_terms(state, Batch(*truth), Step(phase.name, 1.0, (number + 0.5) / len(batches)))
        total += len(state) * torch.stack(list(terms.values())).sum()
    return total.item() / len(seen)
