"""Weighing a person's answers as evidence about the class, after Branson et al. (2010).

    ln q(y) = ln p(y | x) + w(k) · Σ_j ln R_j(a_j | y) + const,    w(k) = τ / (1 + δ (k − 1)) after k answers

R is the answer model. The rule needs only calibrated class probabilities, so it serves every classifier. An answer
acts on the class directly, and not through the model's head.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cbmcore.evaluation.experts.answer_model import AnswerModel
from cbmcore.evaluation.experts.information_gain import InformationGain
from cbmcore.evaluation.experts.temperature import Calibration
from cbmcore.runtime.progress import PULSE

ADAPTIVE_QUESTIONS = 128
"""How many questions are chosen one by one. The rest keep the order that they have then."""
_NUMBERS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Trust:
    """How much answers count."""

    weight: float
    """τ, the weight of a single answer."""
    decay: float
    """δ, which allows for a person's errors coming together."""

    def after(self, answers: Tensor) -> Tensor:
        """Return the weight w(k) of each answer, given their number k."""
        return self.weight / (1 + self.decay * (answers - 1).clamp(min=0))


@dataclass(frozen=True)
class AnswerWeighing:
    """All that is needed to weigh answers for one head of one model."""

    answer_model: AnswerModel
    trust: Trust
    calibration: Calibration

    @property
    def rows_at_once(self) -> int:
        classes, slots = self.answer_model.table.shape
        return max(_NUMBERS_AT_ONCE // (classes * slots if self.answer_model.is_per_sample else classes + slots), 1)


class AnswerTotals(NamedTuple):
    """The summed evidence of N samples' answers."""

    evidence: Tensor
    """[N, C] Σ_j ln R_j(a_j | y)."""
    answers: Tensor
    """[N] how many there are. "Can't tell" is none."""


class Interview:
    """The questions to a person about N samples, and the model's output once it has their answers.

    Args:
        weighing: How answers count.
        output: [N, C] the head's logits before any answer.
        concept_probabilities: [N, D] if the model predicts concepts.
    """

    def __init__(self, weighing: AnswerWeighing, output: Tensor, concept_probabilities: Tensor | None) -> None:
        self._weighing = weighing
        self._output = output.float()
        self._answer_model = weighing.answer_model
        class_probabilities = weighing.calibration.log_probabilities(output).exp()
        self._chances = self._answer_model.chances(class_probabilities, concept_probabilities)
        self.log_chances = self._chances.log()
        """[N or 1, S, C] ln R."""

    def hear(self, answers: Tensor) -> AnswerTotals:
        """Add up answers [N, K], which are NaN where there is none."""
        evidence = self._answer_model.told(answers)[:, None] @ self.log_chances
        return AnswerTotals(evidence[:, 0], (~answers.isnan()).sum(1))

    def evidence_of_each(self, answers: Tensor) -> Tensor:
        """Return [N, K, C] each answer's own ln R, which is 0 where there is none."""
        return self._answer_model.slots.totals(self._answer_model.told(answers)[..., None] * self.log_chances)

    def scale(self, answers: Tensor) -> Tensor:
        """Return what one nat of evidence adds to a logit, given the number of answers."""
        return self._weighing.calibration.temperature * self._weighing.trust.after(answers)

    def output(self, heard: AnswerTotals) -> Tensor:
        """Return the logits [N, C] after these answers. They are on the head's own scale, so its calibration holds."""
        return self._output + self.scale(heard.answers)[:, None] * heard.evidence

    def gains(self, heard: AnswerTotals) -> Tensor:
        """Return [N, K] how much each concept's answer is expected to say about the class."""
        units = torch.arange(len(self._answer_model.concepts), device=self._output.device)
        return InformationGain(self._chances, self._answer_model.slots, units)(self._log_beliefs(heard))

    def _log_beliefs(self, heard: AnswerTotals) -> Tensor:
        return self._weighing.calibration.log_probabilities(self.output(heard))

    def ask(
        self, answers: Tensor, units: Tensor, costs: Tensor | None = None, only_answered: bool = False
    ) -> Iterator[tuple[Tensor, AnswerTotals]]:
        """Ask every question, the most informative first. Yield each one's unit [N], and all that is heard by then.

        Args:
            answers: [N, K] what the person would say. An answer is read only once it is asked for.
            units: [K] concepts with one number here are one question.
            costs: [K] what it costs to ask for each concept.
            only_answered: Leave the concepts without an answer to the end, as in a table of answers already given.
        """
        slots = self._answer_model.slots
        told = self._answer_model.told(answers)
        is_answered = ~answers.isnan()
        gain = InformationGain(self._chances, slots, units, costs)
        heard = AnswerTotals(torch.zeros_like(self._output), torch.zeros_like(answers[:, 0]))
        handicap = answers.new_zeros(len(answers), int(units.max()) + 1)
        if only_answered:
            handicap.index_add_(1, units, 1e3 * ~is_answered)
        for question in range(handicap.shape[1]):
            PULSE.beat()
            if question < ADAPTIVE_QUESTIONS:
                gains = gain(self._log_beliefs(heard))
            unit = (gains - handicap).argmax(1)
            handicap.scatter_(1, unit[:, None], torch.inf)
            is_asked = units == unit[:, None]
            evidence = (told * is_asked[:, slots.owner])[:, None] @ self.log_chances.squeeze(0)
            heard = AnswerTotals(heard.evidence + evidence[:, 0], heard.answers + (is_asked & is_answered).sum(1))
            yield unit, heard

    def ask_in_order(self, answers: Tensor, units: Tensor, order: Tensor) -> Iterator[tuple[Tensor, AnswerTotals]]:
        """Like `ask`, but each sample's units come in the given order [N, units]."""
        is_asked = torch.zeros_like(answers, dtype=torch.bool)
        for unit in order.unbind(1):
            PULSE.beat()
            is_asked |= units == unit[:, None]
            yield unit, self.hear(torch.where(is_asked, answers, torch.nan))
