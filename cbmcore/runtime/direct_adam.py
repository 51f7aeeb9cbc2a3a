"""Adam for small models. It takes exactly the steps of `torch.optim.Adam` or `AdamW` with `fused=True`.

Building one of those imports torch's compiler, which takes a new process two seconds, and their hooks are a tenth of a
small model's step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw


class DirectAdam:
    """Adam or AdamW, through torch's fused kernel and without the `Optimizer` class around it."""

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float, is_decoupled: bool) -> None:
        self.param_groups = groups
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self._weight_decay = weight_decay
        self._update = adamw if is_decoupled else adam

    def _moments(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter not in self.state:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.state[parameter] = {"step": torch.zeros((), device=parameter.device)} | moments
        return self.state[parameter]

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            moments = list(map(self._moments, parameters))
            self._update(
                parameters,
                [parameter.grad for parameter in parameters],
                [moment["exp_avg"] for moment in moments],
                [moment["exp_avg_sq"] for moment in moments],
                [],
                [moment["step"] for moment in moments],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=group["lr"],
                weight_decay=self._weight_decay,
                eps=1e-8,
                maximize=False,
            )

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
