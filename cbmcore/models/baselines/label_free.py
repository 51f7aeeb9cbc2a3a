"""The Label-free CBM (Oikarinen et al., 2023): frozen features projected onto CLIP similarities, and a sparse head."""

from collections.abc import Callable
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.errors import UserError
from cbmcore.config.ranges import LogUniform
from cbmcore.models.baselines.phrases import PhraseModel, PhrasesConfig
from cbmcore.models.protocol import Batch, Problem, Step, register_model

_L1_SHARE = 0.99
_PROJECTION_ROWS = 50_000


class LabelFreeConfig(PhrasesConfig):
    """The keys of `label_free`."""

    clip_cutoff: float = 0.25
    """Drop a phrase whose five best training images have a mean cosine of at most this."""
    projection_cutoff: float = 0.45
    """Drop a phrase whose projection has a validation similarity of at most this."""
    projection_steps: PositiveInt = 1000
    """The most Adam steps for the projection."""
    sparsity: float = Field(7e-4, ge=0)
    """Weight of the sparsity penalty."""


@register_model("label_free")
class LabelFree(PhraseModel):
    """The Label-free CBM.

    The head minimises CE + sparsity · (0.99 ‖W‖₁ + 0.005 ‖W‖²) by proximal SGD, where the authors use SAGA.
    """

    Config = LabelFreeConfig
    about = About(
        """Frozen features are projected onto CLIP's similarities to phrases, and a sparse head reads those. It needs
        `model.phrases` or `model.similarities`. Its concepts have no true values, so it can't be corrected.""",
        r"L = \mathrm{CE}(W P f, y) + \lambda (0.99 \|W\|_1 + 0.005 \|W\|_2^2)",
        "Oikarinen et al. (2023), Label-Free Concept Bottleneck Models",
        "The head is fitted by proximal SGD, not SAGA. Phrases are filtered on validation, not on the test split.",
    )
    authors: ClassVar = {
        "model.clip_cutoff": 0.26, "model.sparsity": 2e-4, "train.optimizer": "sgd", "train.momentum": 0.0,
        "train.lr": 0.1, "train.weight_decay": 0.0, "train.batch_size": 256, "train.epochs": 5000,
        "train.schedule": "cosine",
    }  # fmt: skip
    search: ClassVar = {"model.sparsity": LogUniform(5e-5, 5e-3)}
    projection: Tensor
    """[F, phrases], scaled to unit variance on train, and zero for a dropped phrase."""
    centre: Tensor

    def __init__(self, config: LabelFreeConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.register_buffer("projection", torch.zeros(problem.features, problem.side_inputs))
        self.register_buffer("centre", torch.zeros(problem.side_inputs))
        self.head = nn.Linear(problem.side_inputs, self.outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def prepare(self, train: Batch, features: Callable[[str], Tensor]) -> None:
        sizes = [self.problem.features, self.problem.side_inputs]
        (inputs, cosines), (val_inputs, val_cosines) = (features(split).split(sizes, 1) for split in ("train", "val"))
        weights = nn.Parameter(torch.randn_like(self.projection) * 0.01 / sizes[0] ** 0.5)
        optimiser = torch.optim.Adam([weights], 1e-3)
        kept = cosines.topk(min(5, len(cosines)), 0).values.mean(0) > self.config.clip_cutoff
        best = weights.detach().clone()
        best_scores = torch.full_like(self.centre, -1)
        for step in range(self.config.projection_steps):
            rows = torch.randperm(len(inputs))[:_PROJECTION_ROWS] if len(inputs) > _PROJECTION_ROWS else slice(None)
            optimiser.zero_grad()
            (-cubed_cosine(inputs[rows] @ weights, cosines[rows])[kept].mean()).backward()
            optimiser.step()
            if step % 50 == 0 or step == self.config.projection_steps - 1:
                scores = cubed_cosine(val_inputs @ weights.detach(), val_cosines)
                if not scores[kept].mean() > best_scores[kept].mean():
                    break
                best = weights.detach().clone()
                best_scores = scores
        kept &= best_scores > self.config.projection_cutoff
        if not kept.any():
            raise UserError("No phrase passed the filters. Lower model.clip_cutoff or model.projection_cutoff.")
        self.projection = best * kept / (inputs @ best).std(0).clamp(min=1e-12)
        self.centre = (inputs @ self.projection).mean(0)

    def encode(self, features: Tensor) -> Tensor:
        return features[:, : self.problem.features] @ self.projection - self.centre

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        ridge = self.config.sparsity * (1 - _L1_SHARE) / 2 * self.head.weight.square().sum()
        return {"task": self.task_loss(self.head(state), batch.target), "ridge": ridge}

    @torch.no_grad()
    def after_step(self, head_lr: float) -> None:
        self.head.weight.copy_(F.softshrink(self.head.weight, head_lr * self.config.sparsity * _L1_SHARE))


def cubed_cosine(first: Tensor, second: Tensor) -> Tensor:
    """Per column, the cosine across images of the centred and cubed values."""
    first, second = (F.normalize(values - values.mean(0), dim=0) ** 3 for values in (first, second))
    return (F.normalize(first, dim=0) * F.normalize(second, dim=0)).sum(0)
