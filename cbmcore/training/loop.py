"""The one training loop. It is written for one device, and a `parallel` object shares it out."""

import math
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cbmcore.models.protocol import Phase, Step
from cbmcore.runtime.device import denormals_flushed, seed_device
from cbmcore.runtime.progress import PULSE
from cbmcore.training.config import unused_head_rate, within
from cbmcore.training.divergence import first_fault
from cbmcore.training.early_stopping import EarlyStopping
from cbmcore.training.feed import Feed
from cbmcore.training.optimiser import build_optimiser
from cbmcore.training.run import Run


class Diverged(ArithmeticError):
    """A loss, a gradient or the model's output is no longer finite."""

    def __init__(self, message: str, epoch: "Epoch | None" = None) -> None:
        super().__init__(message)
        self.epoch = epoch
        """The epoch in which that happened, if it was in training."""


@dataclass(frozen=True)
class Epoch:
    """The mean losses and the duration of one epoch."""

    number: int
    """From 1, across phases. A phase that stops early leaves a gap."""
    losses: dict[str, float]
    seconds: float
    fault: str = ""
    """Where a loss term or a gradient first wasn't finite, if one wasn't."""


class EpochPlan(NamedTuple):
    """All that is drawn or scheduled for one epoch."""

    seed: int
    """Seeds the device's generator, from which dropout and other noise come."""
    augment: str
    draws: Tensor | None
    """[N, 7] for each image's augmentation."""
    batches: list[Tensor]
    steps: list[Step]
    rates: list[float]
    """Each step's share of the peak learning rate."""


def mean_losses(names: Iterable[str], means: list[float]) -> dict[str, float]:
    return {"loss": sum(means)} | {f"{name}_loss": mean for name, mean in zip(names, means, strict=True)}


class Trainer:
    """Trains a run epoch by epoch, and saves and restores its progress.

    An epoch's randomness derives from the seed and its number, and the schedule from the step. So the weights, the
    optimiser's moments, the loss scale, early stopping and the count of epochs are a complete checkpoint, and a resumed
    run is the same run.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.config = run.config.train
        self.phases = [phase for phase in run.model.phases(self.config) if phase.epochs]
        self.head_phase = [phase for phase in self.phases if phase.split == "train"][-1]
        """The phase that trains the head. Before it, the model can't be validated."""
        self.total = sum(phase.epochs for phase in self.phases)
        self.done = 0
        """The number of finished epochs, including any that an early stop skipped."""
        self.trained = 0
        self.kept_epoch: int | None = None
        """Under `train.keep=best`, the epoch whose weights the trained network has."""
        self.packed_epoch: Epoch | None = None
        """The next epoch, if a pack has already trained it."""
        self._stopping = EarlyStopping()
        if run.network.preprocessing and run.device.type == "cuda":
            torch.backends.cudnn.benchmark = True  # Every image has one size, so the fastest kernels are found once.
        if self.config.compile and run.network.backbone:
            run.network.backbone.compile()
        self._wrapped = run.parallel.wrap(run.network)
        problem = unused_head_rate(run.config, run.model)
        if problem:
            warnings.warn(problem, stacklevel=2)
        backbone = run.network.backbone.parameters() if run.network.backbone else ()
        self._optimiser = build_optimiser(self.config, run.network, run.model.head_parameters(), backbone)
        # Small gradients vanish in fp16 unless the loss is scaled up.
        in_fp16 = run.network.backbone is not None and run.network.blueprint.precision == "fp16"
        self._scaler = torch.amp.GradScaler(run.device.type, enabled=in_fp16)

    def epochs(self) -> Iterator[Epoch]:
        """Train the remaining epochs, pausing after each."""
        first = 0
        for phase in self.phases:
            end = first + phase.epochs
            if self.done < end:
                yield from self._phase(phase, first)
            if self.done == end:  # Only now, since the caller validates and saves each epoch with its own weights.
                self._keep_the_best(phase)
            first = end

    def _phase(self, phase: Phase, first: int) -> Iterator[Epoch]:
        feed = self.run.feed(phase.split)
        if phase.starts_at != "inputs":
            feed = Feed(self.run.infer(phase.split, phase.starts_at), feed.truth)
        if self.done == first > 0:
            self._optimiser.state.clear()
            self._stopping = EarlyStopping()
        while self.done < first + phase.epochs:
            epoch = self.packed_epoch
            self.packed_epoch = None
            if epoch is None:
                started = time.perf_counter()
                losses, fault = self._epoch(phase, self.done - first, feed)
                epoch = Epoch(self.done + 1, losses, time.perf_counter() - started, fault)
            self.done += 1
            self.trained += 1
            if epoch.fault or not math.isfinite(epoch.losses["loss"]):
                fault = epoch.fault or f"The loss was {epoch.losses['loss']}"
                raise Diverged(f"{fault} in epoch {self.done}.", epoch)
            if self.config.watches_validation:
                self._stopping.after_epoch(self.run, phase, self.done, has_head=phase is self.head_phase)
                if self.config.patience and self._stopping.since_best >= self.config.patience:
                    self.done = first + phase.epochs
            yield epoch

    def _keep_the_best(self, phase: Phase) -> None:
        if self._stopping.best_weights:
            self.run.network.load_state_dict(self._stopping.best_weights)
            if phase.split == "train":
                self.kept_epoch = self._stopping.best_epoch

    def seconds_per_step(self, phase: Phase) -> float:
        """Take a step to warm up, and time two more. That changes the weights, so the run is of no use afterwards."""
        feed = self.run.feed("train")
        rows = torch.arange(min(len(feed), 2 * self.config.batch_size))
        if phase.starts_at != "inputs":
            feed = Feed(self.run.infer("train", phase.starts_at, rows), feed.select(rows)[1])
        self._epoch(phase, 0, feed, most_steps=1)
        started = time.perf_counter()
        self._epoch(phase, 0, feed, most_steps=2)
        return (time.perf_counter() - started) / math.ceil(len(rows) / self.config.batch_size)

    def plan(self, phase: Phase, epoch: int, rows: int) -> EpochPlan:
        """Draw the next epoch's batches, noise and learning rates. `epoch` counts within the phase."""
        config = self.config
        shared = np.random.default_rng([self.run.seed, self.done])
        seed = int(shared.integers(2**62)) + self.run.parallel.rank
        augment = config.augment if self.run.network.preprocessing and phase.starts_at == "inputs" else "none"
        draws = torch.from_numpy(shared.random((rows, 7), np.float32)) if augment != "none" else None
        batches = list(torch.from_numpy(shared.permutation(rows)).split(config.batch_size))
        if len(batches) > 1 and len(batches[-1]) < 2 * config.accumulation:  # Too few for batch normalisation.
            batches[-2:] = [torch.cat(batches[-2:])]
        numbers = range(epoch * len(batches), (epoch + 1) * len(batches))
        total = phase.epochs * len(batches)
        steps = [Step(phase.name, number / total, shared.random()) for number in numbers]
        rates = [config.rate(number, total, epoch) * config.step_factor**self._stopping.drops for number in numbers]
        return EpochPlan(seed, augment, draws, batches, steps, rates)

    @denormals_flushed()
    def _epoch(
        self, phase: Phase, epoch: int, feed: Feed, most_steps: int | None = None
    ) -> tuple[dict[str, float], str]:
        """Train one epoch. Return its mean losses, and where a value first wasn't finite."""
        run = self.run
        config = self.config
        parallel = self.run.parallel
        seed, augment, draws, batches, steps, rates = self.plan(phase, epoch, len(feed))
        seed_device(run.device, seed)
        run.network.train()
        recorded = []
        weights = []
        gradient_sums = []
        # With loss scaling, a gradient that overflows is routine, and its step is skipped.
        watched = {} if self._scaler.is_enabled() else dict(run.network.named_parameters())
        zero = torch.zeros((), device=run.device)
        for index, step, rate in zip(batches[:most_steps], steps, rates, strict=False):
            PULSE.beat()
            count = parallel.size * config.accumulation
            pieces = index.tensor_split(count)[parallel.rank :: parallel.size] if count > 1 else (index,)
            for piece in pieces:
                # A piece's mean loss counts by its share of the batch, so the split doesn't change the gradient.
                # A worker with no samples still has to take part, and does so with a weight of 0.
                weight = len(piece) * parallel.size / len(index)
                with nullcontext() if piece is pieces[-1] else parallel.without_sync(self._wrapped):
                    rows = piece if len(piece) else index[:2]
                    inputs, batch = feed.select(rows)
                    image_draws = None if draws is None else draws[rows].to(run.device, non_blocking=True)
                    terms = self._wrapped(inputs, phase.starts_at, batch, step, augment, image_draws)
                    values = torch.stack(list(terms.values()))
                    self._scaler.scale(weight * values.sum()).backward()
                recorded.append(values.detach())
                weights.append(len(piece) * parallel.size / len(feed))
            sums = [zero if parameter.grad is None else parameter.grad.sum() for parameter in watched.values()]
            gradient_sums.append(torch.stack([*sums, zero]))
            self.update_weights(rate)

        losses = torch.stack(recorded)
        gradients = torch.stack(gradient_sums)
        weighted = torch.tensor(weights, device=run.device) @ losses
        *means, gradient_total = parallel.average(torch.cat([weighted, gradients.sum()[None]])).tolist()
        if math.isfinite(sum(means) + gradient_total):
            return mean_losses(terms, means), ""
        by_step = parallel.average(losses.unflatten(0, (len(gradients), -1)).sum(1))
        return mean_losses(terms, means), first_fault(list(terms), by_step, list(watched), gradients)

    def update_weights(self, rate: float) -> None:
        """Take one optimiser step, at this share of the peak learning rates."""
        optimiser: Any = self._optimiser
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * rate
        if self.config.clip_norm:
            self._scaler.unscale_(optimiser)
            torch.nn.utils.clip_grad_norm_(self.run.network.parameters(), self.config.clip_norm)
        self._scaler.step(optimiser)
        self._scaler.update()
        optimiser.zero_grad()
        self.run.model.after_step(rate * (self.config.head_lr or self.config.lr))

    def _parameters(self) -> list[Tensor]:
        """Return the parameters in the order in which a checkpoint numbers them."""
        return [parameter for group in self._optimiser.param_groups for parameter in group["params"]]

    def state(self) -> dict[str, Tensor]:
        """Return a checkpoint, as flat tensors."""
        tensors = {f"network.{name}": tensor for name, tensor in self.run.network.state_dict().items()}
        for index, parameter in enumerate(self._parameters()):
            moments = self._optimiser.state.get(parameter, {})
            tensors |= {f"optimiser.{index}.{name}": value for name, value in moments.items() if value is not None}
        for name, value in self._scaler.state_dict().items():
            tensors[f"scaler.{name}"] = torch.tensor(value)
        if self.config.watches_validation:
            tensors |= {f"watch.{name}": tensor for name, tensor in self._stopping.state().items()}
        if self.kept_epoch is not None:
            tensors["kept_epoch"] = torch.tensor(self.kept_epoch)
        return tensors | {"epochs_done": torch.tensor(self.done), "epochs_trained": torch.tensor(self.trained)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        network = {}
        scaler = self._scaler.state_dict()
        parameters = self._parameters()
        for key, tensor in tensors.items():
            part, _, name = key.partition(".")
            if part == "network":
                network[name] = tensor
            elif part == "scaler":
                scaler[name] = tensor.item()
            elif part == "optimiser":
                index, _, moment = name.partition(".")
                # Fused optimisers need a moment in its parameter's memory layout, which a file doesn't keep.
                like = parameters[int(index)]
                laid_out = (
                    tensor.to(like.device, copy=True) if moment == "step" else torch.empty_like(like).copy_(tensor)
                )
                self._optimiser.state.setdefault(like, {})[moment] = laid_out
        self.run.network.load_state_dict(network)
        self._scaler.load_state_dict(scaler)
        self.done = int(tensors["epochs_done"])
        self.trained = int(tensors.get("epochs_trained", self.done))
        self.kept_epoch = int(tensors["kept_epoch"]) if "kept_epoch" in tensors else None
        if self.config.watches_validation:
            self._stopping = EarlyStopping.restored(within(tensors, "watch"))


def fit(run: Run) -> list[Epoch]:
    """Train a run to the end and calibrate its corrections."""
    history = list(Trainer(run).epochs())
    run.calibrate()
    return history
