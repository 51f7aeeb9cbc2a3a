"""The part `levels`: how well each head does the task, and how well each prefix's concepts are predicted."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.store.selection import score
from cbmcore.store.specs import MetricSpec
from cbmcore.training.loop import Diverged
from cbmcore.training.observed import Observed


def macro_f1(predicted: Tensor, target: Tensor, level: int, only_occurring: bool = False) -> Measurement:
    """The mean F1 over the classes that occur or are predicted, or else over only those that occur."""
    classes = int(torch.maximum(predicted.max(), target.max())) + 1
    right = (predicted == target).double()
    support = target.bincount(minlength=classes)
    mentions = predicted.bincount(minlength=classes) + support
    is_counted = (support if only_occurring else mentions) > 0
    f1 = torch.where(is_counted, 2 * target.bincount(right, classes) / mentions, 0)
    mean = f1.sum() / is_counted.sum()

    def scores() -> Tensor:
        """A sample changes the F1 of its true class and of its predicted one."""
        effect = (2 * right - f1[target]) / mentions[target] - f1[predicted] / mentions[predicted]
        return mean + effect * len(target) / is_counted.sum()

    return Measurement("macro_f1", level, mean.item(), scores)


def balanced_accuracy(predicted: Tensor, target: Tensor, level: int) -> Measurement:
    """The mean recall over the classes that occur."""
    right = (predicted == target).double()
    support = target.bincount()
    recall = target.bincount(right) / support

    def scores() -> Tensor:
        weight = len(target) / (support[target] * support.count_nonzero())
        return recall.nanmean() + weight * (right - recall[target])

    return Measurement("balanced_accuracy", level, recall.nanmean().item(), scores)


def task_measurements(seen: Observed, output: Tensor, level: int) -> list[Measurement]:
    """Measure a head's output. The first result is the headline: accuracy, or R² for a continuous target."""
    target = seen.truth.target
    if seen.model.is_classifier:
        predicted = output.argmax(1)
        right = predicted == target
        accuracy = right.sum().item() / len(target) if output.isfinite().all() else math.nan
        return [Measurement("accuracy", level, accuracy, lambda: right), macro_f1(predicted, target, level)]
    errors = (output[:, 0] - target).double().square()
    error = errors.mean()
    variance = target.var(correction=0)
    r2 = 1 - error / variance
    rmse = error.sqrt() * seen.network.target_scale[1]

    def r2_scores() -> Tensor:
        deviations = (target - target.mean()).square()
        return r2 - (errors - deviations * error / variance) / variance

    return [
        Measurement("r2", level, r2.item(), r2_scores),
        Measurement("rmse", level, rmse.item(), lambda: rmse * (1 + errors / error.clamp(min=1e-30)) / 2),
    ]


def _renamed(measurements: list[Measurement], pattern: str) -> list[Measurement]:
    return [replace(measurement, metric=pattern.format(measurement.metric)) for measurement in measurements]


def _levels(seen: Observed, context: Context) -> Iterator[Measurement]:
    model = seen.model
    top = seen.model.levels[-1]
    headlines = {}
    for level in model.levels:
        plain = task_measurements(seen, seen.decided(level), level)
        yield from plain
        headlines[level, False] = plain[0].value
        if seen.is_correctable:
            matched = task_measurements(seen, seen.decided(level, level), level)
            yield from _renamed(matched, "corrected_{}")
            headlines[level, True] = matched[0].value
            if not context.in_training:
                yield from _renamed(task_measurements(seen, seen.decided(top, level), level), "corrected_{}_full")
        if not context.in_training and (math.isnan(plain[0].value) or not seen.state.isfinite().all()):
            _refuse_diverged(seen)
    levels = context.score_levels or model.levels
    yield Measurement("score", top, score(lambda *place: headlines[place], levels, seen.is_correctable))
    if seen.is_correctable:
        yield from _concept_measurements(seen)
    if not context.in_training:
        yield Measurement("samples", top, len(seen))


def _refuse_diverged(seen: Observed) -> None:
    if seen.model.is_classifier or not seen.state.isfinite().all():  # R² is also NaN if the target is constant.
        raise Diverged(f"The model's output on {seen.split} is not finite.")


def _concept_measurements(seen: Observed) -> Iterator[Measurement]:
    columns = seen.model.columns
    firsts = columns.offsets[:-1]
    known = seen.truth.known[:, firsts]
    continuous = columns.continuous[firsts]
    right = (columns.decode(seen.probabilities) == columns.decode(seen.truth.concepts)) & known
    squares = (seen.probabilities - seen.truth.concepts)[:, firsts].square() * known
    accuracy = torch.where(continuous, math.nan, right.sum(0).double() / known.sum(0))
    error = torch.where(continuous, squares.sum(0) / known.sum(0), math.nan).sqrt()

    def accuracy_scores(level: int) -> Tensor:
        effects = (right[:, :level].double() - accuracy[:level]) * known[:, :level] / known[:, :level].double().mean(0)
        return accuracy[:level].nanmean() + effects.nanmean(1)

    for level in seen.model.levels:
        yield Measurement("concept_accuracy", level, accuracy[:level].nanmean().item(), partial(accuracy_scores, level))
    for level in seen.model.levels:
        yield Measurement("concept_rmse", level, error[:level].nanmean().item())


def _specs() -> Iterator[MetricSpec]:
    spec = partial(MetricSpec, part="levels", each_epoch=True)
    for plain in (
        spec("accuracy", unit="fraction", rate="over_samples", needs=(Need.CLASSES,)),
        spec("macro_f1", unit="fraction", rate="over_classes", needs=(Need.CLASSES,)),
        spec("r2", unit="fraction", needs=(Need.CONTINUOUS_TARGET,)),
        spec("rmse", higher_is_better=False, needs=(Need.CONTINUOUS_TARGET,)),
    ):
        matched = replace(plain, name=f"corrected_{plain.name}", needs=(*plain.needs, Need.CONCEPTS))
        yield from (plain, matched, replace(matched, name=f"{matched.name}_full", each_epoch=False, is_objective=False))
    yield spec("score", unit="fraction")
    yield spec("concept_accuracy", unit="fraction", rate="over_samples", needs=(Need.CONCEPTS, Need.DISCRETE_CONCEPTS))
    yield spec("concept_rmse", higher_is_better=False, needs=(Need.CONCEPTS, Need.CONTINUOUS_CONCEPTS))
    yield spec("samples", each_epoch=False, is_objective=False)


LEVELS = Part("levels", _levels, tuple(_specs()), on_validation=True, has_scores=True)


def _full_score(seen: Observed, _: Context) -> Iterator[Measurement]:
    """`score` through the full head alone, so that it means the same for flat and nested models."""
    top = seen.model.levels[-1]
    yield Measurement("full_score", top, score(seen.headline, [top], seen.is_correctable))


FULL_SCORE = Part("full_score", _full_score, (MetricSpec("full_score", "full_score", "fraction", each_epoch=True),))


def _correction_score(seen: Observed, context: Context) -> Iterator[Measurement]:
    """Half the full head's uncorrected headline, and half the mean over the context's levels of the corrected one."""
    top = seen.model.levels[-1]
    levels = context.score_levels or seen.model.levels
    plain = seen.headline(top)
    corrected = fmean(seen.headline(level, True) for level in levels) if seen.is_correctable else plain
    yield Measurement("correction_score", top, (plain + corrected) / 2)


CORRECTION_SCORE = Part(
    "correction_score",
    _correction_score,
    (MetricSpec("correction_score", "correction_score", "fraction", each_epoch=True),),
)


def _balanced_score(seen: Observed, context: Context) -> Iterator[Measurement]:
    """`correction_score` and `full_score`, with balanced accuracy in the place of accuracy."""
    top = seen.model.levels[-1]
    levels = context.score_levels or seen.model.levels

    def headline(level: int, corrected: bool = False) -> float:
        if not seen.model.is_classifier:
            return seen.headline(level, corrected)
        output = seen.decided(level, level if corrected else 0)
        return (
            balanced_accuracy(output.argmax(1), seen.truth.target, level).value if output.isfinite().all() else math.nan
        )

    corrected = fmean(headline(level, True) for level in levels) if seen.is_correctable else headline(top)
    yield Measurement("balanced_score", top, (headline(top) + corrected) / 2)
    yield Measurement("full_balanced_score", top, score(headline, [top], seen.is_correctable))


_BALANCED = [
    MetricSpec(name, "balanced_score", "fraction", each_epoch=True)
    for name in ("balanced_score", "full_balanced_score")
]
BALANCED_SCORE = Part("balanced_score", _balanced_score, tuple(_BALANCED))
