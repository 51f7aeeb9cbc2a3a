"""Accuracy at a fixed number of effective concepts a class (Srivastava et al., 2024).

A sparse linear head is fitted to the standardised codes along an elastic-net path. `anec_5` keeps its 5 · classes
largest weights, and `anec` is the mean over 5, 10, ..., 30. A dense head does well on any projection of the features,
so the `_random` metrics give the same for 512 random ones.
"""

from collections.abc import Iterator
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from cbmcore.evaluation.metrics.probes import standardiser
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.runtime.progress import PULSE
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

TARGETS = (5, 10, 15, 20, 25, 30)
_L1_SHARE = 0.99
_PATH_STEPS = 150
_STEPS_EACH = 30
_RANDOM_UNITS = 512
_MOST_ROWS = 10_000


def elastic_net_path(codes: Tensor, labels: Tensor, classes: int) -> Iterator[tuple[float, Tensor, Tensor]]:
    """Each strength λ with its weights [C, D] and biases, by accelerated proximal gradient from the last solution."""
    inputs = F.pad(codes, (0, 1), value=1)
    onehot = F.one_hot(labels, classes)
    rate = 2 * len(inputs) / torch.linalg.matrix_norm(inputs, 2).item() ** 2
    is_weight = F.pad(codes.new_ones(codes.shape[1]), (0, 1))
    solution = inputs.new_zeros(classes, inputs.shape[1])
    solution[:, -1] = (onehot.float().mean(0) + 1e-6).log()
    for strength in (0.1 * 2 ** (-step / 10) for step in range(_PATH_STEPS)):
        PULSE.beat()
        ahead = solution
        shrink = rate * strength * is_weight
        for step in range(_STEPS_EACH):
            moved = ahead - rate / len(inputs) * ((inputs @ ahead.T).softmax(1) - onehot).T @ inputs
            sizes = (moved.abs() - _L1_SHARE * shrink).relu() / (1 + (1 - _L1_SHARE) * shrink)
            before = solution
            solution = moved.sign() * sizes
            ahead = torch.lerp(solution, before, -step / (step + 3))
        yield strength, solution[:, :-1], solution[:, -1]


def sparse_accuracies(train: Tensor, labels: Tensor, test: Tensor, truth: Tensor, classes: int) -> list[float]:
    """Return the test accuracy at each number of weights a class.

    One that the path never reaches gets its last solution.
    """
    mean, std = standardiser(train, 0)
    path = elastic_net_path((train - mean) / std, labels, classes)
    _, weights, biases = next(path)
    accuracies = []
    for target in TARGETS:
        count = min(target * classes, weights.numel())
        while (weights.abs() > 1e-5).sum() < count:
            denser = next(path, None)
            if denser is None:
                break
            _, weights, biases = denser
        largest = weights.abs().flatten().topk(count).indices
        kept = torch.zeros_like(weights).flatten().scatter(0, largest, weights.flatten()[largest]).view_as(weights)
        accuracies.append((F.linear((test - mean) / std, kept, biases).argmax(1) == truth).double().mean().item())
    return accuracies


@torch.no_grad()
def _anec(seen: Observed, context: Context) -> Iterator[Measurement]:
    assert context.features is not None
    train = context.observe("train")
    generator = torch.Generator().manual_seed(seen.seed)
    rows = torch.randperm(len(train), generator=generator)[:_MOST_ROWS]
    features = context.features("train")
    random = torch.randn(features.shape[1], _RANDOM_UNITS, generator=generator).to(features.device)
    inputs = {
        "": (train.representation.flatten(1)[rows], seen.representation.flatten(1)),
        "_random": (features[rows] @ random, context.features(seen.split) @ random),
    }
    for suffix, (fitted, scored) in inputs.items():
        found = sparse_accuracies(fitted, train.truth.target[rows], scored, seen.truth.target, seen.model.outputs)
        yield Measurement(f"anec{suffix}", len(seen.order), fmean(found))
        yield Measurement(f"anec_5{suffix}", len(seen.order), found[0])


_NEEDS = (Need.CLASSES, Need.SCALAR_CODES)
_SPECS = [
    MetricSpec(name + suffix, "anec", "fraction", needs=_NEEDS, is_objective=not suffix)
    for suffix in ("", "_random")
    for name in ("anec", "anec_5")
]
ANEC = Part("anec", _anec, tuple(_SPECS), _NEEDS, reads_representation=True)
