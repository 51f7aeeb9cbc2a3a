"""Making a classifier's probabilities mean what they say, by a temperature that is set on validation."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cbmcore.training.observed import Observed

_TEMPERATURES = 2 ** torch.linspace(-2, 4, 25)


@dataclass(frozen=True)
class Calibration:
    """The map from a head's logits to calibrated probabilities."""

    temperature: float
    offsets: Tensor
    """[C] they take out the weights that training gave the classes."""

    def log_probabilities(self, output: Tensor) -> Tensor:
        return (output.float() / self.temperature + self.offsets).log_softmax(-1)

    @classmethod
    def fit(cls, validation: Observed, level: int | None = None) -> Self:
        """By cross-entropy. One error more than was seen is counted, as Platt does, so that none is never certain."""
        output, target = validation.output(level), validation.truth.target[:, None]
        class_weight = validation.model.class_weight
        offsets = output.new_zeros(output.shape[1]) if class_weight is None else -class_weight.log()
        slip = 1 / (len(target) + 2)
        candidates = [cls(temperature, offsets) for temperature in _TEMPERATURES.tolist()]
        losses = []
        for candidate in candidates:
            surprise = -candidate.log_probabilities(output)
            right = surprise.gather(1, target)[:, 0]
            runner_up = surprise.scatter(1, target, torch.inf).amin(1)
            losses.append(torch.lerp(right, runner_up, slip).mean())
        return candidates[int(torch.stack(losses).argmin())]
