"""Training several runs of one shape as one, through `torch.func.vmap`.

Each run keeps its own network, optimiser and checkpoint. Its parameters are views of the pack's stacked ones. It sees
the batches and the noise that it would see alone, so its weights differ from those only by rounding.
"""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from cbmcore.config.section import Section
from cbmcore.models.layers.batch import Batch
from cbmcore.models.protocol import Step
from cbmcore.runtime.device import denormals_flushed
from cbmcore.runtime.progress import PULSE
from cbmcore.training.divergence import first_fault
from cbmcore.training.loop import Epoch, EpochPlan, Trainer, mean_losses
from cbmcore.training.packs.packable import pack_key
from cbmcore.training.packs.randomness import PerRunRandomness
from cbmcore.training.packs.stacked_ops import StackedOps
from cbmcore.training.run import Run

NumberLocation = tuple[str, str, str | int | None]
"""Where a number is: a module's name, its attribute, and any field or position within that."""
_RUNS_PER_SEED_FOR_OWN_PACK = 6


def _plain_numbers(network: nn.Module) -> dict[NumberLocation, float]:
    """Return the plain numbers that a network's modules hold, such as loss weights and dropout rates."""
    found: dict[NumberLocation, Any] = {}
    for path, module in network.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Section | list):
                inner = enumerate(value) if isinstance(value, list) else value
                found |= {(path, name, key): number for key, number in inner}
            else:
                found[path, name, None] = value
    return {place: number for place, number in found.items() if type(number) in (int, float)}


@contextmanager
def _with_tensors_for_numbers(network: nn.Module, numbers: dict[NumberLocation, Tensor]) -> Iterator[None]:
    """Replace some of a network's plain numbers by tensors, so that they can differ within `vmap`."""
    replaced = []
    for (path, name, key), tensor in numbers.items():
        attributes = vars(network.get_submodule(path))
        old = attributes[name]
        replaced.append((attributes, name, old))
        if isinstance(key, str):
            attributes[name] = old.model_copy(update={key: tensor})
        else:
            attributes[name] = tensor if key is None else [*old[:key], tensor, *old[key + 1 :]]
    try:
        yield
    finally:
        for attributes, name, old in reversed(replaced):
            attributes[name] = old


class Pack:
    """Several runs that train as one.

    They have the same frozen features, and are in the same epoch of their first phase.
    """

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = list(trainers)
        self._phase = trainers[0].phases[0]
        self._networks = [trainer.run.network for trainer in trainers]
        self._feed = trainers[0].run.feed("train")
        self._device = trainers[0].run.device
        self._parameters = [list(network.parameters()) for network in self._networks]
        self._stacked: dict[str, Tensor] = {}
        for (name, _), *alike in zip(self._networks[0].named_parameters(), *self._parameters, strict=True):
            self._stacked[name] = torch.stack(alike).detach().requires_grad_(alike[0].requires_grad)
            for parameter, view in zip(alike, self._stacked[name].detach(), strict=True):
                parameter.data = view
        buffers = [dict(network.named_buffers()) for network in self._networks]
        self._differing_buffers = [
            name for name, first in buffers[0].items() if any(not first.equal(b[name]) for b in buffers)
        ]
        numbers = list(map(_plain_numbers, self._networks))
        settings = {place: [of_run[place] for of_run in numbers] for place in numbers[0]}
        self._settings = {place: values for place, values in settings.items() if len(set(values)) > 1}
        self._tensors = [self._on_device(values) for values in self._settings.values()]
        self._members = torch.arange(len(trainers), device=self._device)

    def _on_device(self, values: Any) -> Tensor:
        return torch.tensor(values).to(self._device, non_blocking=True)

    def _plans(self) -> list[EpochPlan]:
        return [trainer.plan(self._phase, trainer.done, len(self._feed)) for trainer in self.trainers]

    def _steps(self, plans: list[EpochPlan]) -> Iterator[dict[str, Tensor]]:
        """Yield each step's loss terms, with one value for each run."""
        network = self._networks[0].train()
        draws = PerRunRandomness(self._device, [plan.seed for plan in plans])
        buffers = {name: torch.stack([n.get_buffer(name) for n in self._networks]) for name in self._differing_buffers}

        def terms(step: Step, state: dict[str, Tensor], settings: list[Tensor], member: Tensor, *data: Tensor) -> Any:
            draws.member = member
            draws.numbers = dict(zip(map(id, settings), self._settings.values(), strict=True))
            with (
                _with_tensors_for_numbers(network, dict(zip(self._settings, settings, strict=True))),
                draws,
                StackedOps(len(plans)),
            ):
                return functional_call(network, state, (data[0], "inputs", Batch(*data[1:]), step), tie_weights=False)

        is_one_seed = len({plan.seed for plan in plans}) == 1
        together = vmap(terms, (None, 0, 0, 0, *[None if is_one_seed else 0] * 4), randomness="same")
        for number, step in enumerate(plans[0].steps):
            PULSE.beat()
            if is_one_seed:
                inputs, batch = self._feed.select(plans[0].batches[number])
                data = [inputs, *batch]
            else:  # Each has another `draw`, which no model that packs reads.
                inputs, batch = self._feed.select(torch.cat([plan.batches[number] for plan in plans]))
                data = [t.unflatten(0, (len(plans), -1)) for t in (inputs, *batch)]
                step = step._replace(draw=math.nan)
            yield together(step, self._stacked | buffers, self._tensors, self._members, *data)

    @denormals_flushed()
    def train_epoch(self) -> None:
        """Train one epoch of every run, which each trainer then yields as its next."""
        started = time.perf_counter()
        plans = self._plans()
        recorded = []
        gradient_sums = []
        zeros = torch.zeros(len(plans), device=self._device)
        for number, terms in enumerate(self._steps(plans)):
            values = torch.stack(list(terms.values()), 1)
            values.sum().backward()
            recorded.append(values.detach())
            gradients = [stacked.grad for stacked in self._stacked.values()]
            sums = [zeros if gradient is None else gradient.reshape(len(plans), -1).sum(1) for gradient in gradients]
            gradient_sums.append(torch.stack(sums, 1))
            for place, stacked in enumerate(self._stacked.values()):
                if stacked.grad is None:
                    continue
                for parameters, gradient in zip(self._parameters, stacked.grad, strict=True):
                    parameters[place].grad = gradient
                stacked.grad = None
            for trainer, plan in zip(self.trainers, plans, strict=True):
                trainer.update_weights(plan.rates[number])
        shares = self._on_device([len(batch) / len(self._feed) for batch in plans[0].batches])
        losses = torch.stack(recorded, 1)
        by_step = torch.stack(gradient_sums, 1)
        totals = torch.cat([shares @ losses, by_step.sum((1, 2))[:, None]], 1).tolist()
        seconds = (time.perf_counter() - started) / len(plans)
        for run, trainer in enumerate(self.trainers):
            *means, gradient_total = totals[run]
            is_finite = math.isfinite(sum(means) + gradient_total)
            fault = "" if is_finite else first_fault(list(terms), losses[run], list(self._stacked), by_step[run])
            trainer.packed_epoch = Epoch(trainer.done + 1, mean_losses(terms, means), seconds, fault)


def can_be_packed(trainer: Trainer) -> bool:
    """Whether a pack could train this run's next epoch."""
    return trainer.done < trainer.phases[0].epochs and pack_key(trainer.run.config.dotted()) is not None


def packs_of(trainers: Sequence[Trainer]) -> list[Pack]:
    """Group runs into packs. A run that is in none trains alone."""
    packable = [trainer for trainer in trainers if can_be_packed(trainer)]
    alike = _grouped(packable, lambda run: (pack_key(run.config.dotted()), tuple(run.order)))
    return [Pack(members) for group in alike for members in _by_seed_if_faster(group) if len(members) > 1]


def _by_seed_if_faster(trainers: list[Trainer]) -> list[list[Trainer]]:
    """Split a pack by seed where that is faster: runs of one seed share their batches and their noise."""
    by_seed = _grouped(trainers, lambda run: run.seed)
    is_faster = trainers[0].run.device.type == "cpu" and len(by_seed) <= len(trainers) / _RUNS_PER_SEED_FOR_OWN_PACK
    return by_seed if is_faster else [trainers]


def _grouped(trainers: Sequence[Trainer], key: Callable[[Run], Hashable]) -> list[list[Trainer]]:
    groups: dict[Hashable, list[Trainer]] = {}
    for trainer in trainers:
        groups.setdefault(key(trainer.run), []).append(trainer)
    return list(groups.values())
