"""The Energy-based CBM (Xu et al., 2024): energies E_xy, E_xc and E_cy, and inference by gradient descent.

Each energy is G(a, e) = w · ReLU(a + a ⊙ n(e)) + b, with n(e) of unit length. No entry of n(e) is below −1,
so this equals w · (ReLU(a) ⊙ (1 + n(e))) + b. The part without n(e) is the same for all candidates e, which
leaves a matrix product where the authors build a [B, candidates, hidden] tensor.
"""

from collections.abc import Callable, Iterator
from typing import ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.base.ranges import LogUniform
from cbmcore.models.baselines.descent import descend
from cbmcore.models.protocol import Batch, ConceptModel, Correction, ModelConfig, Problem, Step, register_model

_CORRECTED_LOGIT = 5.0
_RATE = 0.1


class EcbmConfig(ModelConfig):
    concept_weight: float = Field(1.0, ge=0)
    energy_width: PositiveInt = 512
    """Length of the embeddings and activations that the energies compare."""
    correction_weight: float = Field(0.1, gt=0)
    """Weight of the concept-to-class energy against the image's evidence, after a correction."""
    direct_weight: float = Field(3.0, ge=0)
    """Weight of the loss on the image-to-class energy."""
    inference_steps: PositiveInt = 30
    """Adam steps of inference. Fixed, since the authors' stopping test makes a result depend on its batch."""


@register_model("ecbm")
class Ecbm(ConceptModel):
    """The state is the two image activations [B, 2 hidden]."""

    Config = EcbmConfig
    authors: ClassVar = {
        "train.optimizer": "sgd", "train.lr": 0.01, "train.weight_decay": 4e-5, "train.batch_size": 64,
        "train.epochs": 300, "train.schedule": "cosine", "train.balance_classes": True, "train.augment": "crop",
    }  # fmt: skip
    search: ClassVar = {"model.concept_weight": LogUniform(0.05, 2), "model.direct_weight": LogUniform(1, 10)}
    rows_at_once = 2048

    def __init__(self, config: EcbmConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        hidden, width = config.energy_width, self.columns.width
        self.project = nn.Sequential(
            nn.Dropout(config.dropout), nn.Linear(problem.features, 2 * hidden), nn.Dropout(0.2)
        )
        self.classes = nn.Parameter(torch.randn(self.outputs, hidden))
        self.states = nn.Parameter(torch.randn(width, 2, hidden))  # absent, present
        self.combine = nn.Linear(width * hidden, hidden)
        # The read-outs w of E_xy, E_cy and each E_xc,j. Their biases cancel in every softmax and gradient.
        self.head = nn.Linear(hidden, 2 + width, bias=False)

    def encode(self, features: Tensor) -> Tensor:
        return self.project(features)

    def _class_scores(self, activation: Tensor, read_out: int) -> Tensor:
        """[B, C] w · (ReLU(a) ⊙ U_y), before U_y is normalised."""
        return (activation.relu() * self.head.weight[read_out]) @ self.classes.T

    def _state_scores(self, activation: Tensor) -> Tensor:
        """[B, D, 2] the same for the two states of each concept."""
        return torch.einsum("bh,dsh->bds", activation.relu(), self.states * self.head.weight[2:, None])

    def _mixer(self) -> tuple[Tensor, Tensor]:
        """`combine` of the embeddings mixed by p [B, D] is base + p @ shift."""
        table = torch.einsum("hde,dse->dsh", self.combine.weight.unflatten(1, (self.columns.width, -1)), self.states)
        return self.combine.bias + table[:, 0].sum(0), table[:, 1] - table[:, 0]

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        to_class, lengths = state.chunk(2, 1)[0], self.classes.norm(dim=1)
        logits = self.representation(state)[..., 0]
        flipped = (torch.rand_like(logits[:, :1]) < 0.2) & (torch.rand_like(logits[:1]) < 0.2)
        given = torch.where(batch.known, batch.concepts, logits.detach().sigmoid())
        base, shift = self._mixer()
        from_concepts = self._class_scores(base + torch.where(flipped, 1 - given, given) @ shift, 1)
        return {
            "task": self.config.direct_weight
            * self.task_loss(-self._class_scores(to_class, 0) / lengths, batch.target),
            "concept": self.config.concept_weight * self.columns.loss(logits, batch.concepts, batch.known),
            "concept_to_task": self.task_loss(-from_concepts / lengths, batch.target),
        }

    def _class_energy(self, scores: Tensor, class_logits: Tensor) -> Tensor:
        """The part of a class energy that depends on the mixed class embedding, summed over the batch.

        The rest cancels in every training loss, so it is never learnt, and its gradient would be noise.
        """
        weights = class_logits.softmax(1)
        return ((weights * scores).sum(1) / (weights @ self.classes).norm(dim=1)).sum()

    def _solver(self, state: Tensor) -> Callable[[Correction | None], list[Tensor]]:
        """Gives class logits [B, C] and concept logits u [B, D], under any correction.

        Uncorrected, they minimise E_xy + Σ_j E_xc,j + 0.01 E_cy. The authors give each concept two logits, which Adam
        moves in opposite directions: here u and −u. A correction fixes its concepts, resets the class and drops E_xy,
        so the class follows from E_cy alone. The other concepts stay softly mixed, so the correction reaches them
        through E_cy, while E_xc keeps them tied to the image.
        """
        to_class, to_concept = state.chunk(2, 1)
        class_scores, (absent, present) = self._class_scores(to_class, 0), self._state_scores(to_concept).unbind(2)
        (base, shift), gram = self._mixer(), self.states @ self.states.transpose(1, 2)
        square, cross = gram[:, 0, 0], 2 * (gram[:, 0, 1] - gram[:, 0, 0])
        gap, curvature = present - absent, gram[:, 1, 1] - square - cross

        def minimise(start: Tensor, correction: Correction | None) -> list[Tensor]:
            def gradient(*values: Tensor) -> list[Tensor]:
                with torch.enable_grad():
                    class_logits, u = (value.detach().requires_grad_() for value in values)
                    p = (2 * u).sigmoid()
                    energy = (torch.addcmul(absent, gap, p) * (square + p * (cross + p * curvature)).rsqrt()).sum()
                    linked = self._class_energy(self._class_scores(base + p @ shift, 1), class_logits)
                    if correction is None:
                        energy = energy + self._class_energy(class_scores, class_logits) + 0.01 * linked
                    else:
                        energy = energy + self.config.correction_weight * linked
                    to_classes, to_concepts = torch.autograd.grad(energy, [class_logits, u])
                return [to_classes, to_concepts if correction is None else to_concepts * ~correction.mask]

            return descend([torch.zeros_like(class_scores), start], gradient, [_RATE] * self.config.inference_steps)

        inferred = minimise(torch.zeros_like(absent), None)

        def solve(correction: Correction | None) -> list[Tensor]:
            if correction is None or not (touched := correction.mask.any(1, keepdim=True)).any():
                return inferred
            start = torch.where(correction.mask, _CORRECTED_LOGIT * (2 * correction.values - 1), inferred[1])
            return [torch.where(touched, *pair) for pair in zip(minimise(start, correction), inferred, strict=True)]

        return solve

    @torch.no_grad()
    def infer(self, state: Tensor, correction: Correction | None = None) -> list[Tensor]:
        return self._solver(state)(correction)

    def representation(self, state: Tensor) -> Tensor:
        """Each concept's energy gap, E_xc(absent) − E_xc(present). The inferred logits only count Adam's steps."""
        energies = self._state_scores(state.chunk(2, 1)[1]) / self.states.norm(dim=2)
        return energies[..., :1] - energies[..., 1:]

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return (2 * self.infer(state)[1]).sigmoid()

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.infer(state, correction)[0]

    @torch.no_grad()
    def predict_along(self, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
        solve = self._solver(state)
        for k in range(count + 1):
            yield solve(Correction(values, turn < k))[0]
