"""The answer model: the chance that a person gives each answer about each concept, for each class.

Shapes: N samples, K concepts with S possible answers in all, D of a model's columns, C classes.
"""

from copy import deepcopy
from enum import StrEnum
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from cbmcore.data.dataset import Dataset, Variable
from cbmcore.models.layers.answer_slots import AnswerSlots
from cbmcore.runtime.arrays import Array

_BINS = 5
_SHRINKAGE = 0.1  # Of each class's chances, towards their mean over the classes.
_PRIOR_ANSWERS = 5  # What the rates or the class table are worth beside counted answers.
# About how CUB's workers answer.
_CAUTIOUS_TRUE_YES = 0.65
_CAUTIOUS_FALSE_YES = 0.15
_PRIOR_ERROR = 0.02
_PRIOR_COMPARISONS = 20
_MOST_ROWS = 100_000
_ROWS_AT_ONCE = 4096


class AnswerSource(StrEnum):
    """What is known of how people answer, from the most to the least."""

    RECORDED = "recorded"
    RATES = "rates"
    CLASS_TABLE = "class table"
    """Only one row of concepts for each class."""
    LABELS = "labels"
    """Only one person's labels, sample by sample."""


class AnswerModel(nn.Module):
    """How people answer questions about some concepts. A continuous concept's answer counts by its bin.

    Where all samples of a class share their concepts, an answer depends on the class alone. Where each sample has its
    own, `is_per_sample` is set: the model has then seen in the input much of what an answer says, so the table is
    combined with the model's own belief about that concept, and only the rest counts.
    """

    table: Tensor
    """[C, S] the chance of each answer. If `is_per_sample`, that of each true value."""
    errors: Tensor
    """[K] if `is_per_sample`, the chance that an answer differs from the true value."""
    edges: Tensor
    """[K, bins − 1] where each bin of a continuous concept ends."""
    is_continuous: Tensor
    slot_columns: Tensor
    """[S] the model's column that holds each answer's probability."""
    is_no: Tensor
    """[S] whether it is the answer no, whose probability is one less that column."""
    other_answers: Tensor
    """[S] how many other answers its concept has."""

    def __init__(self, concepts: tuple[Variable, ...], classes: int, is_per_sample: bool) -> None:
        super().__init__()
        self.concepts = concepts
        self.is_per_sample = is_per_sample
        self.slots = AnswerSlots([_BINS if c.kind == "continuous" else max(c.width, 2) for c in concepts])
        owner = self.slots.owner
        value = self.slots.value
        widths = torch.tensor([concept.width for concept in concepts])
        is_binary = torch.tensor([concept.kind == "binary" for concept in concepts])
        layout = {
            "is_continuous": torch.tensor([concept.kind == "continuous" for concept in concepts]),
            "slot_columns": (widths.cumsum(0) - widths)[owner] + value.minimum(widths[owner] - 1),
            "is_no": is_binary[owner] & (value == 0),
            "other_answers": torch.tensor(self.slots.sizes)[owner] - 1,
        }
        for name, tensor in layout.items():
            self.register_buffer(name, tensor, persistent=False)
        self.register_buffer("table", self.slots.normalised(torch.ones(classes, self.slots.count)))
        self.register_buffer("errors", torch.full((len(concepts),), _PRIOR_ERROR))
        self.register_buffer("edges", torch.full((len(concepts), _BINS - 1), torch.inf))

    def told(self, answers: Tensor) -> Tensor:
        """Turn answers [N, K] into slots [N, S], which are all 0 for a concept without an answer."""
        bins = (answers[..., None] > self.edges).sum(2)
        return self.slots.told(torch.where(self.is_continuous & ~answers.isnan(), bins, answers))

    def chances(self, class_probabilities: Tensor, concept_probabilities: Tensor | None) -> Tensor:
        """Return the chance of each answer in each class: [N, S, C], or [1, S, C] if the input doesn't matter.

        Args:
            class_probabilities: [N, C] calibrated, before any answer.
            concept_probabilities: [N, D] if the model predicts concepts.
        """
        if not self.is_per_sample:
            return self.table.lerp(self.table.mean(0), _SHRINKAGE).clamp(min=1e-4).T[None]
        of_values = self.table.T[None]
        if concept_probabilities is not None:
            believed = concept_probabilities.float()[:, self.slot_columns]
            believed = torch.where(self.is_no, 1 - believed, believed).clamp(min=1e-4)
            from_the_input = believed / (class_probabilities @ self.table)
            from_the_input = torch.where(self.is_continuous[self.slots.owner], 1, from_the_input)
            of_values = self.slots.normalised(from_the_input[..., None] * of_values)
        errors = self.errors[self.slots.owner, None]
        return (1 - errors) * of_values + errors * (1 - of_values) / self.other_answers[:, None]

    def draw(self, classes: Tensor, generator: torch.Generator) -> Tensor:
        """Draw answers [N, K] from the table for samples of these classes. A continuous concept gets none."""
        draws = torch.rand(len(classes), len(self.concepts), generator=generator).to(classes.device)
        table = self.table.double()
        share_below = (table.cumsum(1) - table - self.slots.owner)[classes]
        is_passed = (share_below <= draws[:, self.slots.owner]) & (self.slots.value > 0)
        return torch.where(self.is_continuous, torch.nan, self.slots.totals(is_passed.float()))

    def counts(self, answers: Tensor, classes: Tensor) -> Tensor:
        """Count answers [N, K] by the classes [N] of their samples, as [C, S]."""
        counts = torch.zeros_like(self.table)
        for some, their_classes in zip(answers.split(_ROWS_AT_ONCE), classes.split(_ROWS_AT_ONCE), strict=True):
            counts.index_add_(0, their_classes, self.told(some))
        return counts

    def updated(self, answers: Tensor, labels: Tensor, classes: Tensor) -> Self:
        """Return a copy that has also seen these recorded answers [N, R, K], with their samples' labels and classes."""
        model = deepcopy(self)
        if self.is_per_sample:
            model.errors = self._counted_errors(answers, labels)
        else:
            counts = sum(self.counts(of_rater, classes) for of_rater in answers.unbind(1))
            model.table = self.slots.normalised(counts + _PRIOR_ANSWERS * self.table)
        return model

    def _counted_errors(self, answers: Tensor, labels: Tensor) -> Tensor:
        """Estimate each concept's error rate from the samples that several people answered.

        One answer alone is the label.
        """
        agreed, compared = torch.zeros(2, len(self.concepts), device=answers.device)
        for some, their_labels in zip(answers.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True):
            is_compared = ((~some.isnan()).sum(1) > 1) & ~their_labels.isnan()
            for of_rater in some.unbind(1):
                agreed += (self.slots.totals(self.told(of_rater) * self.told(their_labels)) * is_compared).sum(0)
                compared += (~of_rater.isnan() & is_compared).sum(0)
        return (compared - agreed + _PRIOR_COMPARISONS * self.errors) / (compared + _PRIOR_COMPARISONS)

    def first(self, concepts: int) -> Self:
        """Return the answer model of only the first few concepts."""
        model = type(self)(self.concepts[:concepts], len(self.table), self.is_per_sample).to(self.table.device)
        model.table = self.table[:, : model.slots.count]
        model.errors = self.errors[:concepts]
        model.edges = self.edges[:concepts]
        return model


class _CountedLabels(NamedTuple):
    """The training labels of some rows, and the answer model that counting them gives."""

    rows: Array
    labels: Tensor
    classes: Tensor
    counts: Tensor
    model: AnswerModel


def _count_labels(dataset: Dataset, order: Array) -> _CountedLabels:
    rows = np.sort(np.random.default_rng(0).permutation(dataset.labelled(dataset.rows("train")))[:_MOST_ROWS])
    labels = torch.from_numpy(dataset.concept_values[rows][:, order])
    classes = torch.from_numpy(dataset.labels[rows])
    model = AnswerModel(tuple(dataset.concepts[j] for j in order), len(dataset.target.values), is_per_sample=True)
    for j in model.is_continuous.nonzero()[:, 0]:
        model.edges[j] = labels[:, j].nanquantile(torch.arange(1, _BINS) / _BINS).nan_to_num(torch.inf)
    counts = model.counts(labels, classes)
    model.table = model.slots.normalised(counts + 0.5)
    return _CountedLabels(rows, labels, classes, counts, model)


def counted_answer_model(dataset: Dataset, order: Array) -> AnswerModel:
    """Model an expert who reads out the labels, by counting each class's concepts on the training split."""
    return _count_labels(dataset, order).model


def fit_answer_model(dataset: Dataset, order: Array) -> tuple[AnswerModel, AnswerSource]:
    """Learn how people answer about these concepts, from the training split and any rates."""
    rows, labels, classes, counts, model = _count_labels(dataset, order)
    source = AnswerSource.LABELS

    values_of_a_class = model.slots.totals((counts > 0).float())
    has_class_table = bool(values_of_a_class.max() <= 1)
    if has_class_table:
        model.table = _cautious(model, counts)
        model.is_per_sample = False
        source = AnswerSource.CLASS_TABLE

    is_recorded = dataset.recorded_answers is not None
    if dataset.answer_rates is not None and (has_class_table or not is_recorded):
        rates = torch.from_numpy(dataset.answer_rates[:, order]).float()
        model.table = torch.where(rates.isnan()[:, model.slots.owner], model.table, model.slots.told(rates))
        source = AnswerSource.RATES
        model.is_per_sample = False
    if is_recorded:
        return model.updated(_training_answers(dataset, rows, order), labels, classes), AnswerSource.RECORDED
    return model, source


def _cautious(model: AnswerModel, counts: Tensor) -> Tensor:
    """Return answer chances [C, S] for people who often miss what the class table says, and sometimes see what it
    doesn't.
    """
    owner = model.slots.owner
    agreement = torch.where(model.is_no, 1 - _CAUTIOUS_FALSE_YES, _CAUTIOUS_TRUE_YES)
    is_its_value = counts > 0
    disagreement = model.slots.totals(is_its_value * (1 - agreement))[:, owner] / model.other_answers
    table = torch.where(is_its_value, agreement, disagreement)
    is_unknown = model.slots.totals(counts)[:, owner] == 0
    return torch.where(is_unknown, model.slots.normalised(table.sum(0, keepdim=True) + 1e-6), table)


def _training_answers(dataset: Dataset, rows: Array, order: Array) -> Tensor:
    """[N, R, K] the raters' answers, only where the concept has a label, so that an ablation of labels holds."""
    labels = dataset.concept_values[rows]
    if dataset.ratings:
        answers = dataset.ratings.concepts[rows]
    else:
        assert dataset.recorded_answers is not None
        answers = np.hstack([labels[:, None], dataset.recorded_answers[rows]])
    return torch.from_numpy(np.where(np.isnan(labels)[:, None], np.nan, answers)[..., order]).float()
