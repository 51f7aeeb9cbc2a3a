"""The two ways in which an export takes a person's answers: weighed as evidence, or as facts.

Shapes: N samples, K concepts in D columns, C classes. Answers are [N, K], with NaN where there is none.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cbmcore.evaluation.experts.interview import AnswerWeighing, Interview
from cbmcore.exporting.asking import next_concept, situation_of
from cbmcore.models.protocol import ConceptModel, Correction, corrected


class Advice(NamedTuple):
    """Whether a person may stop answering on one sample."""

    is_sure: bool
    check_next: tuple[int, ...]
    """The concepts to check before trusting the answer."""


class Decision(NamedTuple):
    """What an export answers for N samples."""

    output: Tensor
    """[N, C] the logits."""
    labels: Tensor
    """[N]"""
    probabilities: Tensor
    """[N, C] calibrated."""

    @property
    def probability(self) -> Tensor:
        """[N] of those labels."""
        return self.probabilities.gather(1, self.labels[:, None])[:, 0]


class Answering(ABC):
    """How answers change a model's output, and which to ask for next."""

    def __init__(self, model: ConceptModel) -> None:
        self._model = model

    def level(self, is_answered: list[bool]) -> int:
        """Return the head that answers."""
        return self._model.levels[-1]

    def corrected_share(self, answers: Tensor, level: int) -> Tensor:
        """Return [N] the share of the head's concepts that it reads from the answers."""
        return torch.zeros_like(answers[:, 0])

    @abstractmethod
    def output(self, state: Tensor, answers: Tensor, level: int | None = None) -> Tensor:
        """Return [N, C] the head's output, given the answers."""

    @abstractmethod
    def concept_probabilities(self, state: Tensor, answers: Tensor) -> Tensor:
        """Return [N, D], with the answers in their concepts' places."""

    @abstractmethod
    def contributions(self, state: Tensor, answers: Tensor, level: int, labels: Tensor) -> Tensor:
        """Return [N, K] what each concept adds to the answered class, or NaN where that isn't known."""

    @abstractmethod
    def outputs_if_each(self, state: Tensor, answers: Tensor, trying: Tensor) -> Tensor:
        """Return [N, K, C] for each concept, the output if it alone also got its answer in `trying`."""

    @abstractmethod
    def next_concepts(self, state: Tensor, answers: Tensor, is_asked: Tensor) -> Tensor | None:
        """Return [N] the concept to ask for next, or None if no answer would count."""

    @abstractmethod
    def advice(self, state: Tensor, answers: Tensor, decision: Decision) -> list[Advice]:
        """Advise on samples that all have answers for the same concepts."""

    def _correction(self, answers: Tensor) -> Correction:
        return Correction(*self._model.columns.encode(answers))

    def _own_contributions(self, state: Tensor, answers: Tensor, level: int, labels: Tensor) -> Tensor:
        """Return [N, K] what each concept adds in the model's own head.

        The model explains its own likeliest class. Of two classes, what speaks for one speaks against the other.
        """
        model = self._model
        correction = self._correction(answers)
        by_column = model.contributions(state, correction, level)
        if by_column is None:
            return torch.full_like(answers, math.nan)
        by_concept = torch.zeros_like(answers).index_add_(1, model.columns.owner, by_column)
        is_its_own = model.predict(state, correction, level).argmax(1) == labels
        return by_concept * torch.where(is_its_own, 1, -1 if model.outputs == 2 else math.nan)[:, None]


class WeighedAnswering(Answering):
    """Takes each answer as evidence about the class.

    `confidence` is the probability at which it is sure enough to stop asking, or None if it never is.
    """

    def __init__(self, model: ConceptModel, weighing: AnswerWeighing, confidence: float | None) -> None:
        super().__init__(model)
        self.weighing = weighing
        self._confidence = math.inf if confidence is None else confidence

    def _interview(self, state: Tensor) -> Interview:
        probabilities = None if self._model.no_concepts else self._model.concept_probabilities(state)
        return Interview(self.weighing, self._model.predict(state), probabilities)

    def output(self, state: Tensor, answers: Tensor, level: int | None = None) -> Tensor:
        interview = self._interview(state)
        return interview.output(interview.hear(answers))

    def concept_probabilities(self, state: Tensor, answers: Tensor) -> Tensor:
        """A model without concepts gives the answers that its likely classes lead it to expect."""
        model = self._model
        answer_model = self.weighing.answer_model
        if not model.no_concepts:
            return corrected(model.concept_probabilities(state), self._correction(answers))
        expected = self.weighing.calibration.log_probabilities(self.output(state, answers)).exp() @ answer_model.table
        slots = answer_model.slots.first[model.columns.owner] + model.columns.category.abs()
        return corrected(torch.where(model.columns.continuous, 0, expected[:, slots]), self._correction(answers))

    def contributions(self, state: Tensor, answers: Tensor, level: int, labels: Tensor) -> Tensor:
        """An answered concept gives its answer's weight, and any other what it adds in the model's head."""
        interview = self._interview(state)
        terms = interview.evidence_of_each(answers)
        margins = terms.take_along_dim(labels[:, None, None], 2)[..., 0] - terms.mean(2)
        of_answers = margins * interview.scale(interview.hear(answers).answers)[:, None]
        of_the_head = self._own_contributions(state, torch.full_like(answers, math.nan), level, labels)
        return torch.where(answers.isnan(), of_the_head, of_answers)

    def outputs_if_each(self, state: Tensor, answers: Tensor, trying: Tensor) -> Tensor:
        interview = self._interview(state)
        heard = interview.hear(answers)
        evidence = heard.evidence[:, None] + interview.evidence_of_each(trying)
        scale = interview.scale(heard.answers[:, None] + ~trying.isnan())
        return self._model.predict(state)[:, None] + scale[..., None] * evidence

    def next_concepts(self, state: Tensor, answers: Tensor, is_asked: Tensor) -> Tensor | None:
        if not self.weighing.trust.weight:
            return None
        interview = self._interview(state)
        return interview.gains(interview.hear(answers)).masked_fill(is_asked, -math.inf).argmax(1)

    def advice(self, state: Tensor, answers: Tensor, decision: Decision) -> list[Advice]:
        is_sure = (decision.probability >= self._confidence).tolist()
        is_answered = ~answers.isnan()
        asked = None if all(is_sure) or is_answered.all() else self.next_concepts(state, answers, is_answered)
        if asked is None:
            return [Advice(sure, ()) for sure in is_sure]
        return [Advice(sure, () if sure else (j,)) for sure, j in zip(is_sure, asked.tolist(), strict=True)]


@dataclass(frozen=True)
class _Stage:
    """One step of the stopping rule."""

    checked: int
    head: int
    threshold: float


@dataclass(frozen=True)
class _Progress:
    """Where an expert's corrections stand in the stopping rule."""

    level: int
    """The head that answers."""
    threshold: float
    """The confidence at which nothing more needs checking."""
    pending: tuple[int, ...]
    """What is left to check before the next stage."""


class FactAnswering(Answering):
    """Takes each answer as a fact, which overwrites the concept's value. `description` is the export's."""

    def __init__(self, model: ConceptModel, description: dict[str, Any]) -> None:
        super().__init__(model)
        self._rule = description["stopping_rule"]
        self._single_questions = description["interview"]
        self._stages = [_Stage(**stage) for stage in self._rule["stages"]] if self._rule else []
        self._stops_on_risks = bool(description["operating_point"]) and description["operating_point"]["sets_stops"]

    def level(self, is_answered: list[bool]) -> int:
        """With a whole prefix of concepts corrected, the head matched to it answers; otherwise the largest does."""
        return self._progress(is_answered).level

    def corrected_share(self, answers: Tensor, level: int) -> Tensor:
        return (~answers[:, :level].isnan()).double().mean(1)

    def _progress(self, is_answered: list[bool]) -> _Progress:
        top = self._model.levels[-1]
        if self._model.no_concepts:
            return _Progress(top, math.inf, ())
        prefix = [*is_answered, False].index(False)
        next_stop = min((stage.checked for stage in self._stages if stage.checked > prefix), default=top)
        pending = tuple(j for j in range(next_stop) if not is_answered[j])
        reached = [stage for stage in self._stages if stage.checked <= prefix]
        if not reached:
            return _Progress(top, math.inf, pending)
        # A matched head can't see a correction beyond its prefix, so it answers only if there is none.
        stage = reached[-1]
        return _Progress(stage.head if stage.checked == sum(is_answered) else top, stage.threshold, pending)

    def output(self, state: Tensor, answers: Tensor, level: int | None = None) -> Tensor:
        return self._model.predict(state, self._correction(answers), level)

    def concept_probabilities(self, state: Tensor, answers: Tensor) -> Tensor:
        return self._model.probabilities_after(state, self._correction(answers))

    def contributions(self, state: Tensor, answers: Tensor, level: int, labels: Tensor) -> Tensor:
        return self._own_contributions(state, answers, level, labels)

    def outputs_if_each(self, state: Tensor, answers: Tensor, trying: Tensor) -> Tensor:
        return situation_of(self._model, state, answers).outputs_if_each(trying)

    def next_concepts(self, state: Tensor, answers: Tensor, is_asked: Tensor) -> Tensor:
        policy = self._single_questions["policy"] if self._single_questions else "prefix"
        return next_concept(policy, situation_of(self._model, state, answers), is_asked)

    def advice(self, state: Tensor, answers: Tensor, decision: Decision) -> list[Advice]:
        is_answered = ~answers.isnan()
        progress = self._progress(is_answered[0].tolist())
        if not self._rule:
            return [Advice(False, progress.pending)] * len(state)
        threshold = progress.threshold
        pending = [progress.pending] * len(state)
        if self._model.offers("answer_chances") and not is_answered.all():
            threshold = self._single_questions["confidence"]
            pending = [(j,) for j in self.next_concepts(state, answers, is_answered).tolist()]
        confidence, of_the_full_head = self._confidences(state, answers, decision)
        meets_the_rule = (confidence >= threshold).tolist()
        to_check = [() if is_met else unchecked for is_met, unchecked in zip(meets_the_rule, pending, strict=True)]

        if self._single_questions:
            is_sure = of_the_full_head >= self._single_questions["confidence"]
        else:
            is_sure = torch.tensor([not unchecked for unchecked in to_check], device=state.device)
        is_sure &= decision.probability >= self._rule["target_accuracy"]
        return list(map(Advice, is_sure.tolist(), to_check))

    def _confidences(self, state: Tensor, answers: Tensor, decision: Decision) -> tuple[Tensor, Tensor]:
        """Return [N] those of the answering head and of the full one, on the scale that the thresholds were set on."""
        if self._stops_on_risks:
            return decision.probability, decision.probability
        highest, likeliest = decision.output.softmax(1).max(1)
        return torch.where(decision.labels == likeliest, highest, -1), self.output(state, answers).softmax(1).amax(1)
