"""Giving each run of a pack the random numbers that it would have drawn alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cbmcore.runtime.device import seed_device
from cbmcore.training.packs.stacked_ops import outside_vmap

_FROM_A_SHAPE = {torch.rand, torch.randn, torch.randint, torch.randperm}
_LIKE_A_TENSOR = {torch.rand_like: torch.rand, torch.randn_like: torch.randn}


class PerRunRandomness(TorchFunctionMode):
    """Within `vmap`, makes each random call once for each run, from that run's own state of the generator.

    A model that packs makes no random call but those listed here.
    """

    def __init__(self, device: torch.device, seeds: Sequence[int]) -> None:
        super().__init__()
        self._device = device
        self._states = []
        self._is_one_seed = len(set(seeds)) == 1
        for seed in seeds:
            seed_device(device, seed)
            self._states.append(self._state())
        self.member = torch.zeros((), dtype=torch.long)
        """Within `vmap`, each run's place in the pack."""
        self.numbers: dict[int, list[float]] = {}
        """By the id of a tensor that stands for a setting, each run's value of that setting."""

    def __torch_function__(self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _FROM_A_SHAPE:
            return self._for_each(lambda run: function(*arguments, **keywords))
        if function in _LIKE_A_TENSOR:
            like = arguments[0]
            draw = _LIKE_A_TENSOR[function]
            return self._for_each(
                lambda run: draw(like.shape, **{"dtype": like.dtype, "device": like.device} | keywords)
            )
        if function is F.dropout and keywords["training"]:
            values = arguments[0]
            rates = self.numbers.get(id(keywords["p"])) or [keywords["p"]] * len(self._states)
            if not any(rates):
                return values
            ones = partial(torch.ones, values.shape, dtype=values.dtype, device=values.device)
            return values * self._for_each(lambda run: F.dropout(ones(), rates[run]), is_alike=len(set(rates)) == 1)
        return function(*arguments, **keywords)

    def _state(self) -> Tensor:
        return torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else torch.get_rng_state()

    def _for_each(self, draw: Callable[[int], Tensor], is_alike: bool = True) -> Tensor:
        """Make a draw for each run. Runs of one seed share it, for as long as they have all made the same calls."""
        self._is_one_seed &= is_alike
        drawn = []
        for run, state in enumerate(self._states):
            if self._device.type == "cuda":
                torch.cuda.set_rng_state(state, self._device)
            else:
                torch.set_rng_state(state)
            with outside_vmap():  # Within it, dropout on CUDA has another kernel, which draws other numbers.
                drawn.append(draw(run))
            self._states[run] = self._state()
            if self._is_one_seed:
                self._states = [self._states[0]] * len(self._states)
                return drawn[0]
        return torch.stack(drawn).index_select(0, self.member[None])[0]
