"""Task and concept figures at each level of a model."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cbmcore.training.observed import Observed

Figure = tuple[str, int, float]
"""A metric's name, its level and its value."""


def macro_f1(predicted: Tensor, target: Tensor, classes: int) -> float:
    """The mean F1 over the classes that occur or are predicted."""
    hits, given, true = (v.bincount(minlength=classes) for v in (target[predicted == target], predicted, target))
    return (2 * hits.double() / (given + true)).nanmean().item()


def task_figures(seen: Observed, output: Tensor) -> dict[str, float]:
    """The first is the headline: accuracy, or R² for a continuous target."""
    target = seen.truth.target
    if seen.model.is_classifier:
        predicted = output.argmax(1)
        accuracy = (predicted == target).sum().item() / len(target) if output.isfinite().all() else math.nan
        return {"accuracy": accuracy, "macro_f1": macro_f1(predicted, target, seen.model.outputs)}
    error = (output[:, 0] - target).double().square().mean()
    return {
        "r2": (1 - error / target.var(correction=0)).item(),
        "rmse": (error.sqrt() * seen.network.target_scale[1]).item(),
    }


def level_figures(seen: Observed, score_levels: tuple[int, ...] = (), full_head: bool = True) -> Iterator[Figure]:
    """Per level: the task without and with the prefix corrected, and the accuracy of the prefix's concepts.

    `score` is the mean of the headline figure without and with corrections, over `score_levels` (default: all).
    """
    model, top = seen.model, seen.model.levels[-1]
    scores = []
    for level in model.levels:
        heads = {"{}": task_figures(seen, seen.output(level))}
        if not model.no_concepts:
            heads["corrected_{}"] = task_figures(seen, seen.output(level, level))
        if level in (score_levels or model.levels):
            scores += [next(iter(figures.values())) for figures in heads.values()]
        if full_head and not model.no_concepts:
            heads["corrected_{}_full"] = (
                heads["corrected_{}"] if level == top else task_figures(seen, seen.output(top, level))
            )
        for pattern, figures in heads.items():
            yield from ((pattern.format(name), level, value) for name, value in figures.items())
    yield "score", top, sum(scores) / len(scores)
    if not model.no_concepts:
        yield from _concept_figures(seen)


def _concept_figures(seen: Observed) -> Iterator[Figure]:
    columns = seen.model.columns
    firsts = columns.offsets[:-1]
    known, continuous = seen.truth.known[:, firsts], columns.continuous[firsts]
    hits = ((columns.decode(seen.probabilities) == columns.decode(seen.truth.concepts)) & known).sum(0)
    squares = ((seen.probabilities - seen.truth.concepts)[:, firsts].square() * known).sum(0)
    accuracy = torch.where(continuous, math.nan, hits.double() / known.sum(0))
    error = torch.where(continuous, squares / known.sum(0), math.nan).sqrt()
    for name, per_concept in (("concept_accuracy", accuracy), ("concept_rmse", error)):
        for level in seen.model.levels:
            if not math.isnan(value := per_concept[:level].nanmean().item()):
                yield name, level, value
