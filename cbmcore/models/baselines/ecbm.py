"""The Energy-based CBM (Xu et al., 2024): energies E_xy, E_xc and E_cy, and inference by gradient descent.

Each energy is G(a, e) = w · ReLU(a + a ⊙ n(e)) + b, with n(e) of unit length. No entry of n(e) is below −1,
so this equals w · (ReLU(a) ⊙ (1 + n(e))) + b. The part without n(e) is the same for all candidates e, which
leaves a matrix product where the authors build a [B, candidates, hidden] tensor.
"""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import LogUniform
from cbmcore.config.section import Formerly
from cbmcore.models.baselines.descent import descend
from cbmcore.models.bottleneck_model import EncoderConfig
from cbmcore.models.protocol import Batch, ConceptModel, Correction, Problem, Step, register_model

_CORRECTED_LOGIT = 5.0
_RATE = 0.1
_FLIPPED = 0.2
_UNCORRECTED_SHARE = 0.01  # The weight of E_cy before any correction.
_IMAGE_TO_CLASS, _CONCEPTS_TO_CLASS, _CONCEPTS = range(3)  # The rows of `head` at which each energy's read-out starts.


class Solution(NamedTuple):
    """The class and the concepts that inference arrives at."""

    class_logits: Tensor
    """[B, C]"""
    concept_logits: Tensor
    """[B, D] u. The authors give each concept two logits, which Adam moves in opposite directions: here u and −u."""


class EcbmConfig(EncoderConfig):
    """The keys of `ecbm`."""

    concept_weight: float = Field(1.0, ge=0)
    energy_width: PositiveInt = 512
    """Length of the embeddings and activations that the energies compare."""
    correction_weight: float = Field(0.1, gt=0)
    """Weight of the concept-to-class energy against the image's evidence, after a correction."""
    direct_weight: float = Field(3.0, ge=0)
    """Weight of the loss on the image-to-class energy."""
    inference_steps: PositiveInt = 30
    """Adam steps of inference. Fixed, since the authors' stopping test makes a result depend on its batch."""
    class_inference: Annotated[Literal["exact", "descent"], Formerly("descent")] = "exact"
    """`exact` scores every class by its energy at the inferred concepts. `descent` reads the class from the gradient
    descent, as the authors do. With many classes, that often misses the class of the lowest energy."""


@register_model("ecbm")
class Ecbm(ConceptModel):
    """The Energy-based CBM. The state is the two image activations [B, 2 hidden]."""

    Config = EcbmConfig
    about = About(
        """Three learnt energies. A prediction is the concepts and class that minimise them, by gradient descent.
        After a correction the class follows from the concepts alone, so its curve dips at the first one.""",
        r"\hat c, \hat y = \arg\min_{c, y} E_{xy}(x, y) + E_{xc}(x, c) + 0.01 \, E_{cy}(c, y)",
        "Xu et al. (2024), Energy-Based Concept Bottleneck Models",
        """Inference takes a fixed number of steps, so that a result doesn't depend on its batch. By default every
        class is then scored by its energy. A correction also moves the other concepts. A concept's code is its energy
        gap. Class weights stand in for balanced sampling, and a cosine schedule for lowering the rate on a
        plateau.""",
    )
    authors: ClassVar = {
        "train.optimizer": "sgd", "train.lr": 0.01, "train.weight_decay": 4e-5, "train.batch_size": 64,
        "train.epochs": 300, "train.schedule": "cosine", "train.balance_classes": True, "train.augment": "crop",
        "model.class_inference": "descent",
    }  # fmt: skip
    no_onnx = "it predicts by gradient descent, with a number of steps that depends on the input"
    search: ClassVar = {"model.concept_weight": LogUniform(0.05, 2), "model.direct_weight": LogUniform(1, 10)}
    rows_at_once = 512

    def __init__(self, config: EcbmConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        hidden = config.energy_width
        width = self.columns.width
        self.project = config.encoder(problem.features, 2 * hidden).append(nn.Dropout(0.2))
        self.classes = nn.Parameter(torch.randn(self.outputs, hidden))
        self.states = nn.Parameter(torch.randn(width, 2, hidden))  # absent, present
        self.combine = nn.Linear(width * hidden, hidden)
        # The read-outs w of E_xy, E_cy and each E_xc,j. Their biases cancel in every softmax and gradient.
        self.head = nn.Linear(hidden, 2 + width, bias=False)

    def encode(self, features: Tensor) -> Tensor:
        return self.project(features)

    def class_scores(self, activation: Tensor, energy: int) -> Tensor:
        """[B, C] w · (ReLU(a) ⊙ U_y) of E_xy or E_cy, before U_y is normalised."""
        return (activation.relu() * self.head.weight[energy]) @ self.classes.T

    def state_scores(self, activation: Tensor) -> Tensor:
        """Return the unnormalised energies E_xc [B, D, 2] of each concept's two states."""
        return torch.einsum("bh,dsh->bds", activation.relu(), self.states * self.head.weight[_CONCEPTS:, None])

    def mixer(self) -> tuple[Tensor, Tensor]:
        """`combine` of the embeddings mixed by p [B, D] is base + p @ shift. Returns base and shift."""
        weights = self.combine.weight.unflatten(1, (self.columns.width, -1))
        absent, present = torch.einsum("hde,dse->dsh", weights, self.states).unbind(1)
        return self.combine.bias + absent.sum(0), present - absent

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        to_class, _ = state.chunk(2, 1)
        lengths = self.classes.norm(dim=1)
        logits = self.representation(state)[..., 0]

        # E_cy learns from true concepts, with the same fifth of them flipped in a fifth of the batch.
        noisy_samples = torch.rand_like(logits[:, :1]) < _FLIPPED
        noisy_concepts = torch.rand_like(logits[:1]) < _FLIPPED
        given = torch.where(batch.known, batch.concepts, logits.detach().sigmoid())
        given = torch.where(noisy_samples & noisy_concepts, 1 - given, given)
        base, shift = self.mixer()
        from_concepts = -self.class_scores(base + given @ shift, _CONCEPTS_TO_CLASS) / lengths
        from_image = -self.class_scores(to_class, _IMAGE_TO_CLASS) / lengths
        return {
            "task": self.config.direct_weight * self.task_loss(from_image, batch.target),
            "concept": self.config.concept_weight * self.columns.loss(logits, batch.concepts, batch.known),
            "concept_to_task": self.task_loss(from_concepts, batch.target),
        }

    @torch.no_grad()
    def infer(self, state: Tensor, correction: Correction | None = None) -> Solution:
        return _Inference(self, state).solve(correction)

    def representation(self, state: Tensor) -> Tensor:
        """Each concept's energy gap, E_xc(absent) − E_xc(present). The inferred logits only count Adam's steps."""
        _, to_concept = state.chunk(2, 1)
        energies = self.state_scores(to_concept) / self.states.norm(dim=2)
        return energies[..., :1] - energies[..., 1:]

    def concept_logits(self, state: Tensor) -> Tensor:
        return self.representation(state)[..., 0]

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return (2 * self.infer(state).concept_logits).sigmoid()

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.infer(state, correction).class_logits

    @torch.no_grad()
    def predict_along(self, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
        inference = _Inference(self, state)
        for k in range(count + 1):
            yield inference.solve(Correction(values, turn < k)).class_logits


class _Inference:
    """The energies of a batch of images, and the logits that minimise them.

    Uncorrected, those minimise E_xy + Σ_j E_xc,j + 0.01 E_cy. A correction fixes its concepts, resets the class and
    drops E_xy, so the class follows from E_cy alone. The other concepts stay softly mixed, so the correction reaches
    them through E_cy, while E_xc keeps them tied to the image.
    """

    def __init__(self, model: Ecbm, state: Tensor) -> None:
        self.model = model
        to_class, to_concept = state.chunk(2, 1)
        self.image_scores = model.class_scores(to_class, _IMAGE_TO_CLASS)
        self.absent, present = model.state_scores(to_concept).unbind(2)
        self.gap = present - self.absent
        self.base, self.shift = model.mixer()

        # The squared length of a concept's mixed embedding is a quadratic in p, with these coefficients.
        gram = model.states @ model.states.transpose(1, 2)
        self.constant = gram[:, 0, 0]
        self.linear = 2 * (gram[:, 0, 1] - gram[:, 0, 0])
        self.quadratic = gram[:, 1, 1] - self.constant - self.linear

        # What `gradient` needs in every step.
        self.rise = self.gap * self.constant - self.absent * self.linear / 2
        self.rise_per_p = self.gap * self.linear / 2 - self.absent * self.quadratic
        self.class_gram = model.classes @ model.classes.T
        self.class_readout = model.classes * model.head.weight[_CONCEPTS_TO_CLASS]

        self.uncorrected = self._minimise(torch.zeros_like(self.absent), None)

    def solve(self, correction: Correction | None) -> Solution:
        if correction is None or not correction.mask.any():
            return self.uncorrected
        given = _CORRECTED_LOGIT * (2 * correction.values - 1)
        start = torch.where(correction.mask, given, self.uncorrected.concept_logits)
        solved = self._minimise(start, correction)
        touched = correction.mask.any(1, keepdim=True)
        return Solution(
            torch.where(touched, solved.class_logits, self.uncorrected.class_logits),
            torch.where(touched, solved.concept_logits, self.uncorrected.concept_logits),
        )

    def _minimise(self, concept_logits: Tensor, correction: Correction | None) -> Solution:
        is_free = None if correction is None else (~correction.mask).float()

        def gradient(*values: Tensor) -> list[Tensor]:
            to_classes, to_concepts = self.gradient(Solution(*values), correction is not None)
            return [to_classes, to_concepts if is_free is None else to_concepts.mul_(is_free)]

        start = [torch.zeros_like(self.image_scores), concept_logits]
        found = Solution(*descend(start, gradient, [_RATE] * self.model.config.inference_steps))
        if self.model.config.class_inference == "descent":
            return found
        energies = self._class_energies(found.concept_logits, correction is not None)
        return Solution(-energies, found.concept_logits)

    def _class_energies(self, concept_logits: Tensor, corrected: bool) -> Tensor:
        """Return each class's energy [B, C] at these concepts. Training fits the softmax of their negatives."""
        p = (2 * concept_logits).sigmoid()
        from_concepts = self.model.class_scores(self.base + p @ self.shift, _CONCEPTS_TO_CLASS)
        scores = from_concepts if corrected else self.image_scores + _UNCORRECTED_SHARE * from_concepts
        return scores / self.model.classes.norm(dim=1)

    def gradient(self, point: Solution, corrected: bool) -> Solution:
        """Return the gradient of the summed energies.

        It is derived by hand, which is over twice as fast as autograd.

        The part of a class energy that doesn't depend on the class is left out: it cancels in every training loss, so
        it is never learnt, and its gradient would be noise.
        """
        p = (2 * point.concept_logits).sigmoid_()
        weights = point.class_logits.softmax(1)
        share = self.model.config.correction_weight if corrected else _UNCORRECTED_SHARE

        # A class energy is (q · scores) / ‖q U‖, for the class weights q.
        pulled = weights @ self.class_gram
        inverse_length = (pulled * weights).sum(1, keepdim=True).rsqrt_()
        hidden = torch.addmm(self.base, p, self.shift).relu_()
        scores = hidden @ self.class_readout.T
        scores = scores.mul_(share) if corrected else torch.add(self.image_scores, scores, alpha=share)
        along = (weights * scores).sum(1, keepdim=True).mul_(inverse_length.square())
        weights.mul_(inverse_length)
        # Scaling q leaves that energy as it is, so the softmax's own correction is 0.
        to_classes = scores.addcmul_(pulled, along, value=-1).mul_(weights)

        # A concept's energy is (absent + gap · p) / √(constant + linear · p + quadratic · p²).
        slope = torch.addcmul(self.linear, p, self.quadratic)
        to_p = (
            torch.addcmul(self.constant, p, slope).rsqrt_().pow_(3).mul_(torch.addcmul(self.rise, self.rise_per_p, p))
        )
        to_p.addmm_((weights @ self.class_readout).mul_(hidden.sign_()), self.shift.T, alpha=share)
        return Solution(to_classes, to_p.mul_(p).mul_(p.mul_(-2).add_(2)))
