"""The policies that ask for the answer which is expected to say most about the class.

`information` takes the chance of each answer from a model that has it in closed form, and gives that model the answer.
`interview` serves any classifier: it takes those chances from the answer model, and weighs the answer.
`counted` does so with a table counted from the training labels, which makes it the control for a perfect expert.
"""

import torch
from torch import Tensor

from cbmcore.evaluation.experts.information_gain import InformationGain
from cbmcore.evaluation.experts.interview import AnswerWeighing, Interview
from cbmcore.evaluation.experts.trust import fit_counted_weighing, fit_weighing
from cbmcore.evaluation.policies.policy import POLICIES, PolicyDefinition, parse_policy, random_order
from cbmcore.evaluation.policies.situation import Situation


class InformationScorer:
    """Scores the questions to some samples, and remembers the answers that it has seen on earlier calls."""

    def __init__(self, seen: Situation) -> None:
        model = seen.model
        self._chances = model.answer_chances(seen.state)  # [N, S, C]
        self._logits = model.predict(seen.state)
        self._is_told = torch.zeros_like(seen.values, dtype=torch.bool)
        self._gain = InformationGain(self._chances, model.answer_slots(), seen.units, seen.costs)

    def __call__(self, seen: Situation, corrected: Tensor) -> Tensor:
        """Return [N, K] the gain in nats of each concept's unit, for each unit of its cost."""
        sample, concept = (~seen.values.isnan() & ~self._is_told).nonzero().T
        self._is_told[sample, concept] = True
        answers = self._chances[sample, seen.model.answer_indices(seen.correction.values)[sample, concept]]
        self._logits = self._logits.index_add(0, sample, answers.clamp(min=1e-37).log())
        return self._gain(self._logits.log_softmax(1))[:, seen.units]


def _information(seen: Situation, corrected: Tensor) -> Tensor:
    return InformationScorer(seen)(seen, corrected)


def _interview(seen: Situation, corrected: Tensor) -> Tensor:
    assert isinstance(seen.fitted, AnswerWeighing)
    probabilities = None if seen.model.no_concepts else seen.probabilities
    interview = Interview(seen.fitted, seen.model.predict(seen.state), probabilities)
    return interview.gains(interview.hear(seen.values))


POLICIES.register("information")(
    PolicyDefinition(_information, needs=("classes", "answer_chances"), begin=InformationScorer)
)
POLICIES.register("interview")(PolicyDefinition(_interview, fit_weighing, needs=("classes",), weighs_answers=True))
POLICIES.register("counted")(
    PolicyDefinition(_interview, fit_counted_weighing, needs=("classes",), weighs_answers=True)
)
POLICIES.register("counted_random")(
    PolicyDefinition(
        random_order, fit_counted_weighing, random=True, once=True, needs=("classes",), weighs_answers=True
    )
)
INFORMATION = parse_policy("information")
