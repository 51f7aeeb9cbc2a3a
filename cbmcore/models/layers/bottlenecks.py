"""How concept values are formed from the encoder's output μ [B, D], and what a correction writes."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor, nn

from cbmcore.models.layers.batch import Batch
from cbmcore.models.layers.columns import Columns

# The Minimal CBM code scales its squared error by 0.2. Keeping that keeps the meaning of its tabulated γ.
IB_SCALE = 0.2
_CERTAIN_LOGIT = 5.0
LogitCorrection = Literal["fixed", "mean", "percentile"]


class Bottleneck(nn.Module, ABC):
    """The step from an encoder's output to what the concept loss and the task head read."""

    noise = 0.0

    def logits(self, z: Tensor) -> Tensor:
        """Return the concepts' logits, on which the concept loss is computed."""
        return z

    def read(self, z: Tensor, columns: Columns) -> Tensor:
        """Return the task head's input for the predicted concepts."""
        return z

    @abstractmethod
    def write(self, concepts: Tensor, columns: Columns) -> Tensor:
        """Return the task head's input for true concept values."""

    def write_in_training(self, concepts: Tensor, columns: Columns) -> Tensor:
        """Return the task head's input for a correction in training, which must not depend on `calibrate`."""
        return self.write(concepts, columns)

    def start(self, train: Batch, columns: Columns) -> Tensor:
        """Return the constant μ [D] with the least loss, at which the encoder's bias starts."""
        return columns.prior_logits(train.concepts, train.known)

    def penalties(self, mean: Tensor, batch: Batch, columns: Columns) -> dict[str, Tensor]:
        return {}

    def calibrate(self, mean: Tensor, batch: Batch) -> None:
        """Fit the values that corrections write, on training samples."""


class Logits(Bottleneck):
    """A bottleneck of logits. A correction writes a fixed logit, or a training statistic of that logit."""

    absent: Tensor
    present: Tensor

    def __init__(self, width: int, correction: LogitCorrection) -> None:
        super().__init__()
        self.correction = correction
        self.register_buffer("absent", torch.full((width,), -_CERTAIN_LOGIT))
        self.register_buffer("present", torch.full((width,), _CERTAIN_LOGIT))

    def write(self, concepts: Tensor, columns: Columns) -> Tensor:
        return torch.where(columns.continuous, concepts, torch.lerp(self.absent, self.present, concepts))

    def write_in_training(self, concepts: Tensor, columns: Columns) -> Tensor:
        return torch.where(columns.continuous, concepts, _CERTAIN_LOGIT * (2 * concepts - 1))

    def calibrate(self, mean: Tensor, batch: Batch) -> None:
        if self.correction == "fixed":
            return
        if self.correction == "percentile":
            ranked = mean.sort(0).values
            self.absent, self.present = (ranked[round(q * (len(ranked) - 1))].clone() for q in (0.05, 0.95))
            return
        is_absent = batch.known & (batch.concepts == 0)
        is_present = batch.known & (batch.concepts == 1)
        absent = (mean * is_absent).sum(0) / is_absent.sum(0)
        present = (mean * is_present).sum(0) / is_present.sum(0)
        # A value never seen in training has no mean. It gets the mirror image of the other value's.
        self.absent = torch.where(absent.isnan(), -present.abs(), absent).nan_to_num(-3.0)
        self.present = torch.where(present.isnan(), absent.abs(), present).nan_to_num(3.0)


class Probabilities(Bottleneck):
    """A bottleneck of probabilities. A correction writes 0 or 1."""

    def __init__(self, softmax: bool) -> None:
        super().__init__()
        self.softmax = softmax

    def read(self, z: Tensor, columns: Columns) -> Tensor:
        return columns.probabilities(z, self.softmax)

    def write(self, concepts: Tensor, columns: Columns) -> Tensor:
        return concepts


class Minimal(Bottleneck):
    """The minimal bottleneck: z = μ + N(0, I) in training, with μ pulled to ±λ, λ·one-hot or λ·c (Minimal eq. 6).

    The concept head is affine with a positive slope. The authors' three ReLU units can all die and lose
    a concept; this cannot.
    """

    noise = 1.0

    def __init__(self, columns: Columns, scale: float, weight: float, softmax: bool) -> None:
        super().__init__()
        self.scale = scale
        self.weight = weight
        self.softmax = softmax
        self.log_slope = nn.Parameter(torch.where(columns.continuous, 1 / scale, 1.0).log())
        self.bias = nn.Parameter(torch.zeros(columns.width))

    def logits(self, z: Tensor) -> Tensor:
        return torch.addcmul(self.bias, z, self.log_slope.exp())

    def write(self, concepts: Tensor, columns: Columns) -> Tensor:
        unsigned = columns.continuous | (columns.category >= 0) if self.softmax else columns.continuous
        return self.scale * torch.where(unsigned, concepts, 2 * concepts - 1)

    def start(self, train: Batch, columns: Columns) -> Tensor:
        return (self.write(train.concepts, columns) * train.known).sum(0) / train.known.sum(0).clamp(min=1)

    def penalties(self, mean: Tensor, batch: Batch, columns: Columns) -> dict[str, Tensor]:
        error = (mean - self.write(batch.concepts, columns)).square() * batch.known * columns.label_weight
        return {"bottleneck": self.weight * IB_SCALE / len(mean) * error.sum()}
