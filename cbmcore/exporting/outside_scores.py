"""Scoring what an export answers on new labelled data. Nothing is fitted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbmcore.config.errors import UserError
from cbmcore.evaluation.experts.simulated import in_the_models_order
from cbmcore.evaluation.metrics.imbalance import IMBALANCE
from cbmcore.evaluation.metrics.operating_point import OPERATING_POINT, decision_measurements, ranking_measurements
from cbmcore.evaluation.metrics.ordered_classes import ORDERED_CLASSES
from cbmcore.evaluation.metrics.task import LEVELS, balanced_accuracy, macro_f1
from cbmcore.evaluation.part import Context, Measurement
from cbmcore.exporting.figures import ScoredSamples
from cbmcore.exporting.outside_data import observe_outside_data, peoples_answers
from cbmcore.exporting.predictor import Predictor
from cbmcore.runtime.arrays import Array
from cbmcore.store.rows import Rows
from cbmcore.store.specs import comparator_metric
from cbmcore.training.observed import Observed


@dataclass(frozen=True)
class EffectOfAnswers:
    """Whether each sample is right before and after its answers [N], or NaN where it has none."""

    before: Array
    after: Array
    """The mean over its raters, each answering alone."""


@dataclass(frozen=True)
class OutsideScores:
    """An export's metrics on N new samples."""

    seen: Observed
    """The rows that were scored, in the model's own terms."""
    scored: ScoredSamples
    is_unfamiliar: Array
    """[N] the rows to which it gives no class. Each counts as wrong."""
    curves: dict[str, tuple[Array, Array]]
    """For two classes, the points of each picture of the part `operating_point`."""
    answers: EffectOfAnswers | None
    """None if the data has no answers, or the model takes none."""
    notes: tuple[str, ...]


def score_export(model: Predictor, path: Path, keys: Mapping[str, Any]) -> OutsideScores:
    seen, is_unfamiliar = observe_outside_data(model, path, keys)
    notes = (*seen.dataset.notes, *seen.dataset.cautions)
    if not seen.model.is_classifier and is_unfamiliar.any():
        count = f"{int(is_unfamiliar.sum()):,} of {len(seen):,} rows are unfamiliar to it, so it gives them no number"
        if (~is_unfamiliar).sum() < 2:
            raise UserError(f"{count}.")
        notes = (*notes, f"{count}. They are left out.")
        seen = seen.take(~is_unfamiliar)
        is_unfamiliar = is_unfamiliar[~is_unfamiliar]

    parts = (LEVELS, IMBALANCE, OPERATING_POINT, ORDERED_CLASSES)
    found = [item for part in parts for item in part.compute(seen, Context(lambda split: seen))]
    measurements = [item for item in found if isinstance(item, Measurement)]
    if seen.model.is_classifier:
        measurements += _answer_measurements(seen, is_unfamiliar)
    pictures = [item.columns for item in found if isinstance(item, Rows) and item.table == "pictures"]
    return OutsideScores(
        seen,
        ScoredSamples.of(seen, [*measurements, *_comparator_measurements(seen)]),
        is_unfamiliar.cpu().numpy(),
        {picture["series"]: (picture["x"], picture["y"]) for picture in pictures},
        _effect_of_answers(model, seen, is_unfamiliar),
        notes,
    )


def _answer_measurements(seen: Observed, is_unfamiliar: Tensor) -> Iterator[Measurement]:
    """Score what the export answers, where an unfamiliar sample is wrong.

    Means are over the classes that occur.
    """
    top = len(seen.order)
    target = seen.truth.target
    no_class = seen.model.outputs
    predicted = torch.where(is_unfamiliar, no_class, seen.decided().argmax(1))
    yield Measurement.mean_of("accuracy", top, (predicted == target).double())
    yield balanced_accuracy(predicted, target, top)
    yield macro_f1(predicted, target, top, only_occurring=True)
    rule = seen.rule()
    if rule:
        yield from decision_measurements(predicted, target, rule.positive, top)


def _comparator_measurements(seen: Observed) -> Iterator[Measurement]:
    """Give each comparator's ROC area, in its better direction. A threshold would have to be fitted."""
    rule = seen.rule()
    for name, column in seen.dataset.comparators if rule else ():
        assert rule is not None
        scores = torch.from_numpy(column[seen.rows])
        is_positive = seen.truth.target.cpu() == rule.positive
        areas = (ranking_measurements(sign * scores, is_positive, len(seen.order))[0] for sign in (1, -1))
        best = max(areas, key=lambda area: area.value)
        yield Measurement(comparator_metric(name, "auroc"), best.level, best.value, best.scores)


def _effect_of_answers(model: Predictor, seen: Observed, is_unfamiliar: Tensor) -> EffectOfAnswers | None:
    if model.no_corrections or not seen.model.is_classifier or not seen.truth.known.any():
        return None
    deployed = model.deployed
    answers = in_the_models_order(seen, peoples_answers(seen.dataset))

    def is_right(of_one_person: Tensor) -> Tensor:
        output = seen.map(deployed.answering.output, of_one_person)
        return ((deployed.decision(output, of_one_person).labels == seen.truth.target) & ~is_unfamiliar).double()

    has_answers = ~answers.isnan().all(2)
    by_person = torch.stack(list(map(is_right, answers.unbind(1))), 1)
    after = torch.where(has_answers, by_person, torch.nan).nanmean(1)
    before = torch.where(after.isnan(), torch.nan, is_right(torch.full_like(answers[:, 0], torch.nan)))
    return EffectOfAnswers(before.cpu().numpy(), after.cpu().numpy())


def unfamiliar_by_class(found: OutsideScores) -> dict[str, tuple[int, int]]:
    """Return, for each class that has any unfamiliar row, how many it has, and how many rows in all."""
    labels = found.seen.dataset.labels[found.seen.rows]
    names = found.seen.dataset.target.values
    classes, counts = np.unique(labels[found.is_unfamiliar], return_counts=True)
    return {names[c]: (int(count), int((labels == c).sum())) for c, count in zip(classes, counts, strict=True)}
