"""How the task reads the bottleneck: one head per prefix (Matryoshka eq. 3), or one masked matrix (eq. 5)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def perceptron(inputs: int, hidden: int, outputs: int, bias: bool = True) -> nn.Sequential:
    """Build a linear layer, or a network with one hidden ReLU layer."""
    if not hidden:
        return nn.Sequential(nn.Linear(inputs, outputs, bias))
    return nn.Sequential(nn.Linear(inputs, hidden, bias), nn.ReLU(), nn.Linear(hidden, outputs, bias))


class SeparateHeads(nn.Module):
    """One head for each prefix, with weights of its own."""

    def __init__(self, widths: list[int], hidden: int, outputs: int) -> None:
        super().__init__()
        self.at = nn.ModuleDict({str(width): perceptron(width, hidden, outputs) for width in widths})

    def forward(self, values: Tensor, width: int) -> Tensor:
        return self.at[str(width)](values if width == values.shape[1] else values[:, :width])

    def of_width(self, width: int) -> nn.Sequential:
        head = self.at[str(width)]
        assert isinstance(head, nn.Sequential)
        return head

    def full(self) -> nn.Sequential:
        return self.of_width(max(map(int, self.at)))


class SharedHead(nn.Module):
    """One head for all prefixes, which uses the leading columns of its matrix. As in the paper, it has no bias."""

    def __init__(self, widths: list[int], hidden: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Linear(widths[-1], hidden or outputs, bias=False)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(hidden, outputs)) if hidden else nn.Identity()

    def forward(self, values: Tensor, width: int) -> Tensor:
        return self.rest(F.linear(values[:, :width], self.first.weight[:, :width]))

    def full(self) -> nn.Sequential:
        return nn.Sequential(self.first, self.rest)


def linear_weights(head: Callable[[Tensor], Tensor], width: int, device: torch.device) -> Tensor:
    """[D] Σ_class |W| of a head that is affine in its D inputs."""
    return (head(torch.eye(width, device=device)) - head(torch.zeros(1, width, device=device))).abs().sum(1)


def attribute(head: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Input times gradient of the predicted class's logit, less the mean logit. Exact for a linear head."""
    with torch.enable_grad():
        values = values.detach().requires_grad_()
        output = head(values)
        margin = output[:, 0] if output.shape[1] == 1 else output.amax(1) - output.mean(1)
        return torch.autograd.grad(margin.sum(), values)[0] * values.detach()
