"""Fitting how much answers count, and when a model is sure enough to stop asking."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cbmcore.evaluation.experts.answer_model import AnswerSource, counted_answer_model, fit_answer_model
from cbmcore.evaluation.experts.interview import ADAPTIVE_QUESTIONS, AnswerTotals, AnswerWeighing, Interview, Trust
from cbmcore.evaluation.experts.simulated import (
    answers_at_the_rates,
    has_recorded_answers,
    in_the_models_order,
    one_persons_answers,
)
from cbmcore.evaluation.experts.temperature import Calibration
from cbmcore.training.observed import Observed

CAUTIOUS = Trust(weight=0.5, decay=0.1)
AT_THE_RATES = Trust(weight=1.0, decay=0.1)
LEAST_SAMPLES = 50
"""The fewest answered samples to which the trust is fitted."""
MOST_SAMPLES = 2000
_WEIGHTS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)
_DECAYS = (0.0, 0.03, 0.1, 0.3, 1.0)
THRESHOLDS = torch.linspace(-2, 12, 141).sigmoid()
"""The probabilities at which an interview may stop."""


@dataclass(frozen=True)
class AnsweredSamples:
    """N samples that the model hasn't trained on, each with one person's answers."""

    output: Tensor
    """[N, C] the head's logits."""
    concept_probabilities: Tensor | None
    classes: Tensor
    answers: Tensor
    """[N, K] NaN where there is none."""

    def __len__(self) -> int:
        return len(self.classes)

    def take(self, rows: Tensor) -> Self:
        probabilities = None if self.concept_probabilities is None else self.concept_probabilities[rows]
        return type(self)(self.output[rows], probabilities, self.classes[rows], self.answers[rows])

    def interviews(self, weighing: AnswerWeighing) -> Iterator[tuple[Self, Interview]]:
        """Split the samples into as many as fit in memory at once, each with their interview."""
        for rows in torch.arange(len(self), device=self.classes.device).split(weighing.rows_at_once):
            some = self.take(rows)
            yield some, Interview(weighing, some.output, some.concept_probabilities)


Panel = tuple[AnswerWeighing, AnsweredSamples]
"""Some samples, with a weighing whose answer model hasn't counted their answers."""


def answered_samples(seen: Observed, answers: Tensor, level: int | None = None) -> AnsweredSamples:
    probabilities = None if seen.model.no_concepts else seen.probabilities
    return AnsweredSamples(seen.output(level), probabilities, seen.truth.target, answers[:, :level])


def _heard_in_turn(samples: AnsweredSamples, interview: Interview) -> Iterator[AnswerTotals]:
    units = torch.arange(samples.answers.shape[1], device=samples.answers.device)
    questions = interview.ask(samples.answers, units, only_answered=True)
    return (heard for _, heard in islice(questions, ADAPTIVE_QUESTIONS))


def fit_trust(panels: Sequence[Panel]) -> Trust:
    """Return the trust with the least log loss after 1, 2, 4, 8 ... answers, and after the last."""
    candidates = [Trust(weight, decay) for weight, decay in product(_WEIGHTS, _DECAYS)]
    losses = []
    for weighing, samples in panels:
        for some, interview in samples.interviews(weighing):
            before = weighing.calibration.log_probabilities(some.output)
            last = min(some.answers.shape[1], ADAPTIVE_QUESTIONS)
            for count, heard in enumerate(_heard_in_turn(some, interview), 1):
                if count.bit_count() == 1 or count == last:
                    after = (before + trust.after(heard.answers)[:, None] * heard.evidence for trust in candidates)
                    losses.append(torch.stack([F.cross_entropy(a, some.classes, reduction="sum") for a in after]))
    return candidates[int(torch.stack(losses).sum(0).argmin())]


class StoppingCounts(NamedTuple):
    """What happens to some samples if an interview stops at each of `THRESHOLDS`. All are sums over the samples."""

    sure: Tensor
    """How many reach the threshold."""
    sure_and_right: Tensor
    right: Tensor
    """How many are right in the end, those included that ran out of questions."""
    samples: Tensor

    def confidence_for(self, target: float) -> float | None:
        """Return the lowest threshold at which sure answers are right that often, with one error to spare."""
        holds = (target <= THRESHOLDS) & (self.sure_and_right >= target * (self.sure + 1))
        return THRESHOLDS[holds][0].item() if holds.any() else None

    @property
    def best_accuracy(self) -> float:
        """The highest accuracy over all samples that any threshold gives."""
        return (self.right / self.samples).max().item()


def count_stops(panels: Sequence[Panel]) -> StoppingCounts:
    totals = torch.zeros(4, len(THRESHOLDS))
    for weighing, samples in panels:
        for some, interview in samples.interviews(weighing):
            outputs = (some.output, *map(interview.output, _heard_in_turn(some, interview)))
            verdicts = [weighing.calibration.verdict(output) for output in outputs]
            confidence = torch.stack([probability for probability, _ in verdicts], 1).cpu()
            is_right = torch.stack([labels == some.classes for _, labels in verdicts], 1).cpu()
            stop = torch.searchsorted(confidence.cummax(1).values, THRESHOLDS.repeat(len(some), 1))
            is_sure = stop < len(verdicts)
            ends_right = is_right.gather(1, stop.clamp(max=len(verdicts) - 1))
            totals += torch.stack([is_sure, is_sure & ends_right, ends_right, torch.ones_like(is_sure)]).sum(1)
    return StoppingCounts(*totals)


class AssumedPeople:
    """The annotators that a run's data describes, or a perfect expert, and their answers on its validation split."""

    def __init__(self, validation: Observed, is_perfect: bool = False) -> None:
        if is_perfect:
            answer_model = counted_answer_model(validation.dataset, validation.order)
            self.source = AnswerSource.LABELS
        else:
            answer_model, self.source = fit_answer_model(validation.dataset, validation.order)
        self.answer_model = answer_model.to(validation.state.device)
        generator = torch.Generator().manual_seed(0)
        shuffled = validation.take(torch.randperm(len(validation), generator=generator).to(validation.state.device))
        self._for_calibration = _first(shuffled, 5000)
        labelled = _first(shuffled.labelled(), MOST_SAMPLES)

        self.real_samples = 0
        """How many validation samples have a real person's answers."""
        if self.source == AnswerSource.RECORDED:
            self._samples = _first(shuffled.take(has_recorded_answers(shuffled).nonzero()[:, 0]), MOST_SAMPLES)
            self.real_samples = len(self._samples)
        elif self.source == AnswerSource.LABELS:
            self._samples = labelled
            self.real_samples = int(labelled.truth.known.any(1).sum())
        if self.source == AnswerSource.RECORDED and self.is_fitted:
            self._answers = one_persons_answers(self._samples, generator)
        elif self.answer_model.is_per_sample:
            self._samples = labelled
            self._answers = in_the_models_order(labelled, validation.dataset.concept_values[labelled.rows])
        else:
            self._samples = _first(shuffled, MOST_SAMPLES)
            self._answers = self._drawn_answers(generator)

    @property
    def is_fitted(self) -> bool:
        """Whether enough real answers are at hand to fit the trust."""
        return self.real_samples >= LEAST_SAMPLES

    def _drawn_answers(self, generator: torch.Generator) -> Tensor:
        if self.source == AnswerSource.RATES:
            return answers_at_the_rates(self._samples, generator)
        return self.answer_model.draw(self._samples.truth.target, generator)

    def panel(self, level: int | None = None) -> Panel:
        """Return the weighing for the head at `level`, which asks about its own concepts, and the samples."""
        answer_model = self.answer_model if level is None else self.answer_model.first(level)
        trust = AT_THE_RATES if self.source == AnswerSource.RATES else CAUTIOUS
        weighing = AnswerWeighing(answer_model, trust, Calibration.fit(self._for_calibration, level))
        samples = answered_samples(self._samples, self._answers, level)
        if self.is_fitted:
            weighing = replace(weighing, trust=fit_trust([(weighing, samples)]))
        return weighing, samples


def _first(seen: Observed, count: int) -> Observed:
    return seen.take(torch.arange(min(count, len(seen)), device=seen.state.device))


def fit_weighing(validation: Observed) -> AnswerWeighing:
    """Fit the answer model on train, and the calibration and the trust on these validation samples."""
    return AssumedPeople(validation).panel()[0]


def fit_counted_weighing(validation: Observed) -> AnswerWeighing:
    """Do the same for an expert who reads out the labels, whatever the data says of real people."""
    return AssumedPeople(validation, is_perfect=True).panel()[0]
