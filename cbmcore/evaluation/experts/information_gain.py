"""How much the answer to a question is expected to say about the class.

The gain of a question is H(Σ_y q(y) r(· | y)) − Σ_y q(y) H(r(· | y)), for the present class distribution q and the
chances r of each answer in each class. A group's answers are independent given the class, so their chances multiply.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cbmcore.models.layers.answer_slots import AnswerSlots

_MOST_JOINT_ANSWERS = 256  # A group with more is cut into blocks, whose gains are added. That can only overstate it.
_LOG_NEGLIGIBLE = -23  # A class this unlikely changes no gain in float32.


class InformationGain:
    """The gain of each question to N samples. A question, or unit, is one concept or one group of concepts.

    Args:
        chances: [N, S, C] of each answer in each class, or [1, S, C] if they are the same for all samples.
        slots: The layout of those S answers.
        units: [K] the unit of each concept.
        costs: [K] what it costs to ask for each concept, if they differ.
    """

    def __init__(self, chances: Tensor, slots: AnswerSlots, units: Tensor, costs: Tensor | None = None) -> None:
        count = int(units.max()) + 1
        self._costs = 1 if costs is None else units.bincount(costs)
        if count == len(units):
            joint = chances
            self._unit_of_answer = units[slots.owner]
        else:
            joint, self._unit_of_answer = _joint_answers(chances, slots, units)
        noise = chances.new_zeros(len(chances), count, chances.shape[2])
        noise.index_add_(1, units[slots.owner], torch.special.entr(chances))
        self._is_shared = len(chances) == 1
        self._by_class = torch.cat([joint, noise], 1).mT.flatten(0, 1).contiguous()  # [N · C, answers + units]

    def __call__(self, log_beliefs: Tensor) -> Tensor:
        """Return [N, units] each gain in nats for each unit of its cost, given the classes' log probabilities."""
        of_answers, noise = self._expected(log_beliefs).tensor_split([len(self._unit_of_answer)], 1)
        gains = (-noise).index_add(1, self._unit_of_answer, torch.special.entr(of_answers))
        return gains / self._costs

    def _expected(self, log_beliefs: Tensor) -> Tensor:
        is_possible = log_beliefs > _LOG_NEGLIGIBLE  # After a few answers, that is a handful of the classes.
        if self._is_shared:
            return (log_beliefs.clamp(min=_LOG_NEGLIGIBLE).exp() * is_possible) @ self._by_class
        places = is_possible.flatten().nonzero()[:, 0]
        counts = is_possible.sum(1)
        beliefs = log_beliefs.flatten()[places].exp()
        starts = counts.cumsum(0) - counts
        return F.embedding_bag(places, self._by_class, starts, mode="sum", per_sample_weights=beliefs)


def _joint_answers(chances: Tensor, slots: AnswerSlots, units: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chance [N, answers, C] of each possible answer to each unit, and the unit [answers] of each."""
    by_concept = sorted(zip(units.tolist(), chances.split(slots.sizes, 1), strict=True), key=lambda pair: pair[0])
    blocks: list[tuple[int, Tensor]] = []
    for unit, own in by_concept:
        continues_a_group = blocks and blocks[-1][0] == unit
        if continues_a_group and blocks[-1][1].shape[1] * own.shape[1] <= _MOST_JOINT_ANSWERS:
            own = (blocks.pop()[1][:, :, None] * own[:, None]).flatten(1, 2)
        blocks.append((unit, own))
    of_answers = [unit for unit, block in blocks for _ in range(block.shape[1])]
    return torch.cat([block for _, block in blocks], 1), units.new_tensor(of_answers)
