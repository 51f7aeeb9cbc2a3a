"""The policy `information`: ask for the concept or group whose answer is expected to say most about the class.

The gain of a question is H(Σ_y q(y) r(· | y)) − Σ_y q(y) H(r(· | y)), for the present class distribution q and the
chances r of each answer in each class. A group's answers are independent given the class, so their chances multiply.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cbmcore.evaluation.correcting.policy import POLICIES, Rule, parse_policy
from cbmcore.evaluation.correcting.situation import Situation

_MOST_JOINT_ANSWERS = 256  # A group with more is cut into blocks, whose gains are added. That can only overstate it.
_LOG_NEGLIGIBLE = -23  # A class this unlikely changes no gain in float32.


class Interview:
    """The questions to some samples. It learns each answer only once that has been asked for."""

    def __init__(self, seen: Situation) -> None:
        model, self._units = seen.model, seen.units
        self._chances = model.answer_chances(seen.state)  # [N, K, V, C]
        self._logits = model.predict(seen.state)
        self._firsts, self._is_told = model.columns.offsets[:-1], torch.zeros_like(seen.values, dtype=torch.bool)
        self._costs = 1 if seen.costs is None else seen.units.bincount(seen.costs)
        joint, self._unit_of_answer = self._joint_answers()
        count = int(seen.units.max()) + 1
        entropies = torch.special.entr(self._chances).sum(2)
        noise = entropies.new_zeros(len(seen), count, model.outputs).index_add_(1, seen.units, entropies)
        self._by_class = torch.cat([joint, noise], 1).mT.flatten(0, 1).contiguous()  # [N · C, answers + units]

    def _joint_answers(self) -> tuple[Tensor, Tensor]:
        """The chance [N, answers, C] of each possible answer to each unit, and the unit [answers] of each."""
        units, sizes = self._units.tolist(), (self._chances.amax((0, 3)) > 0).cumsum(1).argmax(1).add(1).tolist()
        blocks: list[tuple[int, Tensor]] = []
        for concept in sorted(range(len(units)), key=units.__getitem__):
            chances = self._chances[:, concept, : sizes[concept]]
            if (
                blocks
                and blocks[-1][0] == units[concept]
                and blocks[-1][1].shape[1] * chances.shape[1] <= _MOST_JOINT_ANSWERS
            ):
                chances = (blocks.pop()[1][:, :, None] * chances[:, None]).flatten(1, 2)
            blocks.append((units[concept], chances))
        of_answers = [unit for unit, chances in blocks for _ in range(chances.shape[1])]
        return torch.cat([chances for _, chances in blocks], 1), self._units.new_tensor(of_answers)

    def __call__(self, seen: Situation, corrected: Tensor) -> Tensor:
        """[N, K] the gain in nats of each concept's unit, for each unit of its cost."""
        values, mask = seen.correction
        sample, concept = (mask[:, self._firsts] & ~self._is_told).nonzero().T
        self._is_told[sample, concept] = True
        answers = self._chances[sample, concept, seen.model.answer_indices(values)[sample, concept]]
        self._logits = self._logits.index_add(0, sample, answers.clamp(min=1e-37).log())

        log_beliefs = self._logits.log_softmax(1)
        is_left = log_beliefs > _LOG_NEGLIGIBLE  # After a few answers, that is a handful of the classes.
        places, counts = is_left.flatten().nonzero()[:, 0], is_left.sum(1)
        beliefs, starts = log_beliefs.flatten()[places].exp(), counts.cumsum(0) - counts
        expected = F.embedding_bag(places, self._by_class, starts, mode="sum", per_sample_weights=beliefs)
        of_answers, noise = expected.tensor_split([len(self._unit_of_answer)], 1)
        gains = (-noise).index_add(1, self._unit_of_answer, torch.special.entr(of_answers))
        return (gains / self._costs)[:, self._units]


def _information(seen: Situation, corrected: Tensor) -> Tensor:
    return Interview(seen)(seen, corrected)


POLICIES.register("information")(Rule(_information, needs=("classes", "answer_chances"), begin=Interview))
INFORMATION = parse_policy("information")
