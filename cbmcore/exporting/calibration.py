"""Making an export's probabilities mean what they say, by a temperature that is set on validation."""

import torch
from torch import Tensor

_TEMPERATURES = 2 ** torch.linspace(-2, 4, 25)


def calibrated(output: Tensor, temperature: float | Tensor, offsets: Tensor) -> Tensor:
    """Probabilities [B, C]. The offsets [C] take out the weights that training gave the classes."""
    return (output / temperature + offsets).softmax(1)


def best_temperature(output: Tensor, target: Tensor, offsets: Tensor) -> Tensor:
    """By cross-entropy. One error more than was seen is counted, as Platt does, so that none is never certain."""
    slip, losses = 1 / (len(target) + 2), []
    for temperature in _TEMPERATURES.tolist():
        surprise = -(output.float() / temperature + offsets).log_softmax(1)
        right = surprise.gather(1, target[:, None])[:, 0]
        runner_up = surprise.scatter(1, target[:, None], torch.inf).amin(1)
        losses.append(torch.lerp(right, runner_up, slip).mean())
    return _TEMPERATURES[torch.stack(losses).argmin().cpu()]
