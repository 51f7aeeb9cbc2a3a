"""Making an export's probabilities mean what they say, by a temperature that is set on validation."""

import torch
from torch import Tensor

_TEMPERATURES = 2 ** torch.linspace(-2, 4, 25)


def calibrated(output: Tensor, temperature: float | Tensor, offsets: Tensor) -> Tensor:
    """Probabilities [B, C]. The offsets [C] take out the weights that training gave the classes."""
    return ((output + offsets) / temperature).softmax(1)


def best_temperature(output: Tensor, target: Tensor, offsets: Tensor) -> Tensor:
    """By cross-entropy. One error more than was seen is counted, as Platt does, so that none is never certain."""
    logits, slip = (output + offsets).float(), 1 / (len(target) + 2)
    right = logits.gather(1, target[:, None])[:, 0]
    runner_up = logits.scatter(1, target[:, None], -torch.inf).amax(1)
    expected = torch.lerp(right, runner_up, slip)
    losses = [((logits / t).logsumexp(1) - expected / t).mean() for t in _TEMPERATURES.tolist()]
    return _TEMPERATURES[torch.stack(losses).argmin().cpu()]
