"""The post-hoc CBM: a linear SVM a concept on frozen features, and a sparse linear head."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import Choice, LogUniform
from cbmcore.config.section import Mark
from cbmcore.models.layers.bottlenecks import Logits
from cbmcore.models.layers.heads import attribute
from cbmcore.models.layers.summed import Summed, SummingModel
from cbmcore.models.protocol import Batch, ConceptModel, Correction, ModelConfig, Problem, Step, register_model
from cbmcore.runtime.progress import PULSE

_SVM_STEPS = 300
_NEWTON_STEPS = 25


class PcbmConfig(ModelConfig):
    """The keys of `pcbm`."""

    svm_samples: PositiveInt = 100
    """Each concept's SVM is fitted to at most this many positive samples, and as many negative ones."""
    svm_c: float = Field(0.1, gt=0)
    """The SVMs' C. A smaller one gives a wider margin."""
    elastic_net: float = Field(2e-4, ge=0)
    """Weight of the head's penalty, 0.99 ‖W‖₁ + 0.005 ‖W‖²."""
    correction: Annotated[Literal["mean", "percentile"], Mark.SAME_STEP] = "percentile"


def linear_svms(points: Tensor, signs: Tensor, c: float) -> tuple[Tensor, Tensor]:
    """w [S, F] and b [S] of S machines, from points [N, F] and their signs [S, N]. A sign of 0 leaves a point out.

    Accelerated projected gradient on the dual. Each machine's points are centred, and b is the weight of a constant.
    """
    origin = points.mean(0)
    used = signs.abs()
    points = points - origin
    centres = used @ points / used.sum(1, keepdim=True).clamp(min=1)

    def planes(alpha: Tensor) -> tuple[Tensor, Tensor]:
        total = (alpha * signs).sum(1, keepdim=True)
        weights = (alpha * signs) @ points - total * centres
        return weights, total - (weights * centres).sum(1, keepdim=True)

    def curvature(is_used: Tensor, centre: Tensor) -> Tensor:
        rows = F.pad(points[is_used > 0] - centre, (0, 1), value=1)
        return torch.linalg.matrix_norm(rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows)

    rate = 1 / torch.stack(list(map(curvature, used, centres))).clamp(min=1e-6)[:, None]
    alpha = torch.zeros_like(signs)
    ahead = alpha
    for step in range(_SVM_STEPS):
        PULSE.beat()
        weights, biases = planes(ahead)
        before = alpha
        alpha = (ahead + rate * (1 - signs * torch.addmm(biases, weights, points.T))).clamp(0, c)
        ahead = torch.lerp(alpha, before, -step / (step + 3))
    weights, biases = planes(alpha)
    return weights, biases[:, 0] - weights @ origin


def platt_scaling(scores: Tensor, truth: Tensor, known: Tensor) -> Tensor:
    """[2, D] the slope and intercept that make logits of scores [N, D]. Platt's soft targets keep them finite."""
    weight = known.float()
    positives = (truth * weight).sum(0)
    negatives = ((1 - truth) * weight).sum(0)
    target = torch.where(truth > 0.5, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    inputs = torch.stack([scores, torch.ones_like(scores)])
    fit = scores.new_zeros(2, 1, scores.shape[1])
    ridge = 1e-3 * torch.eye(2, device=scores.device)
    for _ in range(_NEWTON_STEPS):
        p = (fit * inputs).sum(0).sigmoid()
        gradient = (inputs * (p - target) * weight).sum(1)
        hessian = torch.einsum("and,bnd->dab", inputs * p * (1 - p) * weight, inputs) + ridge
        fit -= 0.7 * torch.linalg.solve(hessian, gradient.T).T[:, None]
    return fit[:, 0]


@register_model("pcbm")
class Pcbm(ConceptModel, SummingModel):
    """The post-hoc CBM. Its state starts with the distances [B, D] to the concepts' planes."""

    Config = PcbmConfig
    about = About(
        "A linear SVM for each concept, on frozen features. A sparse linear head reads the distances to their planes.",
        r"z_j = \frac{w_j \cdot f + b_j}{\|w_j\|}, \quad L = \mathrm{CE}(W z, y) + \lambda \, \text{elastic net}(W)",
        "Yuksekgonul et al. (2023), Post-hoc Concept Bottleneck Models",
        """The authors define no correction; ours writes a percentile or the mean of the distance. Our head is a
        softmax, not one-vs-rest. A logistic fit on train turns distances into probabilities. Their backbone had been
        trained on the task, so their numbers aren't comparable.""",
    )
    authors: ClassVar = {"backbone.frozen": True, "train.optimizer": "sgd", "train.lr": 0.01, "train.weight_decay": 0.0}
    search: ClassVar = {
        "model.svm_c": LogUniform(1e-4, 1),
        "model.elastic_net": LogUniform(1e-6, 1e-3),
        "model.correction": Choice("percentile", "mean"),
    }
    takes_continuous = frozenset({"target"})
    needs_frozen_backbone = True
    normals: Tensor
    """[D, F] of unit length."""
    offsets: Tensor
    platt: Tensor

    def __init__(self, config: PcbmConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        width = self.columns.width
        self.register_buffer("normals", torch.zeros(width, problem.features))
        self.register_buffer("offsets", torch.zeros(width))
        self.register_buffer("platt", torch.zeros(2, width))
        self.bottleneck = Logits(width, config.correction)
        self.head = nn.Linear(width, self.outputs)

    @torch.no_grad()
    def prepare(self, train: Batch, features: Callable[[str], Tensor]) -> None:
        points = features("train")
        shuffled = torch.randperm(len(points)).to(points.device)
        signs = ((2 * train.concepts - 1) * train.known)[shuffled].T
        for sign in (1, -1):
            signs = signs.masked_fill((signs == sign) & ((signs == sign).cumsum(1) > self.config.svm_samples), 0)
        is_used = signs.any(0)
        weights, biases = linear_svms(points[shuffled[is_used]], signs[:, is_used], self.config.svm_c)
        scale = ((signs.amax(1) > 0) & (signs.amin(1) < 0)) / weights.norm(dim=1).clamp(min=1e-9)
        self.normals = weights * scale[:, None]
        self.offsets = biases * scale
        self.platt = platt_scaling(F.linear(points, self.normals, self.offsets), train.concepts, train.known)

    def encode(self, features: Tensor) -> Tensor:
        return F.linear(features, self.normals, self.offsets)

    def scores(self, state: Tensor, correction: Correction | None = None) -> Tensor:
        predicted = state[:, : self.columns.width]
        if correction is None:
            return predicted
        return torch.where(correction.mask, self.bottleneck.write(correction.values, self.columns), predicted)

    def representation(self, state: Tensor) -> Tensor:
        return self.scores(state)[..., None]

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return (self.platt[0] * self.scores(state) + self.platt[1]).sigmoid()

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.head(self.scores(state, correction))

    def summed(self, state: Tensor, correction: Correction | None) -> Summed:
        return Summed.through(nn.Sequential(self.head), self.scores(state, correction)[:, None])

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        penalty = 0.99 * self.head.weight.abs().sum() + 0.005 * self.head.weight.square().sum()
        task = self.task_loss(self.head(self.scores(state)), batch.target)
        return {"task": task, "elastic_net": self.config.elastic_net * penalty}

    def calibrate(self, state: Tensor, batch: Batch) -> None:
        self.bottleneck.calibrate(self.scores(state), batch)

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor:
        return attribute(self.head, self.scores(state, correction))

    def head_weights(self) -> Tensor:
        return self.head.weight.abs().sum(0)
