"""The intervention-aware Concept Embedding Model."""

import random
from itertools import pairwise
from typing import ClassVar, NamedTuple, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import Choice, LogUniform
from cbmcore.models.baselines.cem import CEM_2025_TRAINING, CemConfig, GroupedCem
from cbmcore.models.protocol import Batch, Correction, Problem, Step, register_model

_POLICY_WIDTHS = (128, 128, 64, 64)
_LONGEST_ROLLOUT = 6
_GROWTH = 0.1


class IntCemConfig(CemConfig):
    """The keys of `intcem`."""

    concept_weight: float = Field(1 / 112, ge=0)
    discount: float = Field(1.5, ge=1)
    """γ: after T corrections the task loss counts γ^T times as much as before them."""
    rollout_weight: float = Field(1.0, ge=0)
    """Weight of the policy's loss."""


class _CorrectionPlan(NamedTuple):
    """The corrections of one training step."""

    groups: list[bool]
    """Those that are corrected from the start, in every sample."""
    further: int
    """How many more are drawn for each sample before the rollout."""
    rollout: int


@register_model("intcem")
class IntCem(GroupedCem):
    """A CEM that is trained under corrections, together with a policy that chooses them."""

    Config = IntCemConfig
    about = About(
        """A CEM that is trained on runs of T corrections. A policy network ψ chooses them, and learns to imitate
        the greedy choice that knows the label. The policy `learned` uses it.""",
        r"L = \frac{L_0 + \gamma^T L_T}{1 + \gamma^T} + \lambda_{\text{roll}} L_\psi + \alpha L_c",
        "Espinosa Zarlenga et al. (2023), Learning to Receive Help: Intervention-Aware Concept Embedding Models",
        """The authors' limit on the number of corrections grows with each step, so short trainings never reach it.
        Ours grows over the first tenth of any training. ψ has layer normalisation, not batch normalisation, and the
        task's gradient reaches it also where concepts are grouped.""",
    )
    authors: ClassVar = CEM_2025_TRAINING | {"train.clip_norm": 100.0}
    search: ClassVar = {
        "model.concept_weight": LogUniform(0.005, 3),
        "model.discount": Choice(1.5, 1.1),
        "model.rollout_weight": LogUniform(0.1, 5),
    }
    takes_continuous = frozenset()
    training_version = 2

    def __init__(self, config: IntCemConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(
            [(config.embedding_size + 1) * self.columns.width, *_POLICY_WIDTHS, self.groups]
        ):
            layers += [nn.LayerNorm(inputs), nn.Linear(inputs, outputs), nn.LeakyReLU()]
        self.policy = nn.Sequential(*layers[:-1])

    def _ask(self, mixed: Tensor, mask: Tensor) -> Tensor:
        """Score each group [B, G] from the mixed embeddings [B, E, D] and the corrected columns [B, D]."""
        return self.policy(torch.cat([mixed.flatten(1), mask], 1))

    def learned_scores(self, state: Tensor, correction: Correction) -> Tensor:
        scores = self._ask(self._mix(state, correction)[1], correction.mask.float())
        return scores[:, self.group_of_column[self.columns.offsets[:-1]]]

    def _plan(self, step: Step) -> _CorrectionPlan:
        """Draw a training step's corrections, on the CPU and alike on every worker."""
        draws = random.Random(step.draw)
        limit = int(2 * ((self.groups + 1) / 2) ** min(step.progress / _GROWTH, 1))
        groups = [draws.random() < self.config.random_interventions for _ in range(self.groups)]
        uncorrected = self.groups - sum(groups)
        further = draws.randrange(max(min(limit, uncorrected - 1), 1))
        longest = min(limit, _LONGEST_ROLLOUT, uncorrected - further)
        return _CorrectionPlan(groups, further, draws.randrange(1, longest) if longest > 1 else 0)

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        plan = self._plan(step)
        logits, uncorrected = self._mix(state, None)
        change = self._mix(state, Correction(batch.concepts, batch.known))[1] - uncorrected

        def mixed(mask: Tensor) -> Tensor:
            return torch.addcmul(uncorrected, change, mask[:, None, self.group_of_column])

        mask = torch.tensor(plan.groups, dtype=state.dtype).to(state.device, non_blocking=True).expand(len(state), -1)
        before = self.task_loss(self.head(mixed(mask)), batch.target)
        mask = mask.scatter(1, (torch.rand_like(mask) - mask).topk(plan.further).indices, 1)
        imitation = state.new_zeros(())
        effects = self._effects(change) if plan.rollout else None
        for _ in range(plan.rollout):
            assert effects is not None
            now = mixed(mask)
            scores = self._ask(now, mask[:, self.group_of_column])
            imitation = imitation + F.cross_entropy(scores, self._best_group(now, effects, mask, batch.target))
            mask = (mask + _sampled(scores)).clamp(max=1)
        after = self.task_loss(self.head(mixed(mask)), batch.target)
        weight = self.config.discount**plan.rollout
        return {
            "task": (before + weight * after) / (1 + weight),
            "concept": self.config.concept_weight * self.columns.loss(logits, batch.concepts, batch.known),
            "policy": self.config.rollout_weight * imitation / max(plan.rollout, 1),
        }

    @torch.no_grad()
    def _effects(self, change: Tensor) -> Tensor:
        """[B, G, H] what correcting each group adds to the head's first layer."""
        weight = cast(Tensor, self.head[1].weight).unflatten(1, change.shape[1:])
        by_column = torch.einsum("bed,hed->dbh", change, weight)
        by_group = by_column.new_zeros(self.groups, *by_column.shape[1:]).index_add_(0, self.group_of_column, by_column)
        return by_group.transpose(0, 1)

    @torch.no_grad()
    def _best_group(self, mixed: Tensor, effects: Tensor, mask: Tensor, target: Tensor) -> Tensor:
        """Return the group [B] whose correction gives the true class the highest logit."""
        outputs = self.head[2:](self.head[:2](mixed)[:, None] + effects * (1 - mask[..., None]))
        return outputs.take_along_dim(target[:, None, None], 2)[..., 0].argmax(1)


def _sampled(scores: Tensor) -> Tensor:
    """A one-hot draw from softmax(scores), with the gradient of the Gumbel-softmax at temperature 1."""
    soft = (scores - torch.rand_like(scores).clamp(min=1e-20).log().neg().log()).softmax(1)
    # The brackets keep the ones exact. A one that was rounded up would lose its gradient where the mask is clamped.
    return torch.zeros_like(soft).scatter_(1, soft.argmax(1, keepdim=True), 1) + (soft - soft.detach())
