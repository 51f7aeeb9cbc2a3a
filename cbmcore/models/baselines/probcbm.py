"""The probabilistic CBM."""

import math
from collections.abc import Iterable
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import Choice
from cbmcore.config.train import TrainConfig
from cbmcore.models.bottleneck_model import EncoderConfig
from cbmcore.models.layers.heads import attribute
from cbmcore.models.layers.summed import Summed, SummingModel
from cbmcore.models.protocol import Batch, ConceptModel, Correction, Phase, Problem, Step, register_model

_FIRST_LOG_VARIANCE = -4.0
_MOST_LOG_VARIANCE = 10.0
_FIRST_SCALE = 5.0


class ProbCbmConfig(EncoderConfig):
    """The keys of `probcbm`."""

    embedding_size: PositiveInt = 16
    class_embedding_size: PositiveInt = 128
    """Length of each class's anchor."""
    samples: PositiveInt = 50
    kl_weight: float = Field(5e-5, ge=0)
    """Weight of each concept's KL divergence from N(0, I)."""
    anchor_rate: float = Field(0.5, ge=0, le=1)
    """The chance that the head is trained on the true anchors of all concepts, in place of a sample's own."""


@register_model("probcbm")
class ProbCbm(ConceptModel, SummingModel):
    """The probabilistic CBM. The state is [B, 2, D, E], flattened: μ, then ln σ²."""

    Config = ProbCbmConfig
    about = About(
        """Each concept is a Gaussian between two anchors. A second stage classifies by the distance to an anchor for
        each class. Prediction uses the mean, and a correction puts the true anchor in its place.""",
        r"p_j = E_z[\sigma(a (\|z - z_j^-\| - \|z - z_j^+\|))], \quad z \sim N(\mu_j, \sigma_j^2)",
        "Kim et al. (2023), Probabilistic Concept Bottleneck Models",
        """Our features are pooled already, so there is no attention pooling and no batch normalisation. One draw of
        the noise serves a whole batch, the variances start small, and Adam stands in for AdamP.""",
    )
    authors: ClassVar = {
        "train.optimizer": "adam", "train.lr": 1e-2, "train.backbone_lr": 1e-3, "train.weight_decay": 0.0,
        "train.batch_size": 128, "train.epochs": 50, "train.head_epochs": 20, "train.schedule": "cosine",
        "train.clip_norm": 2.0, "train.augment": "crop",
    }  # fmt: skip
    search: ClassVar = {"model.embedding_size": Choice(16, 32), "model.class_embedding_size": Choice(128, 64)}
    has_vector_codes = True
    rows_at_once = 512

    def __init__(self, config: ProbCbmConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        width = self.columns.width
        size = config.embedding_size
        self.encoder = config.encoder(problem.features, width * size).append(nn.ReLU())
        self.maps = nn.Parameter(torch.randn(width, size, 3 * size) / math.sqrt(3 * size))
        self.map_biases = nn.Parameter(torch.zeros(width, 1, 3 * size))
        self.norm = nn.LayerNorm(size)
        self.anchors = nn.Parameter(torch.randn(2, width, size))  # absent, present
        self.concept_scale = nn.Parameter(torch.tensor(_FIRST_SCALE))
        self.head = nn.Linear(width * size, config.class_embedding_size)
        self.class_anchors = nn.Parameter(torch.randn(self.outputs, config.class_embedding_size))
        self.class_scale = nn.Parameter(torch.tensor(_FIRST_SCALE))

    def phases(self, train: TrainConfig) -> list[Phase]:
        head_epochs = train.head_epochs or math.ceil(0.4 * train.epochs)
        return [Phase("concepts", train.epochs), Phase("head", head_epochs, "state")]

    def head_parameters(self) -> Iterable[nn.Parameter]:
        return [*self.head.parameters(), self.class_anchors, self.class_scale]

    def encode(self, features: Tensor) -> Tensor:
        pooled = self.encoder(features).unflatten(1, (self.columns.width, -1)).transpose(0, 1)
        linear, gate, log_variance = torch.baddbmm(self.map_biases, pooled, self.maps).transpose(0, 1).chunk(3, 2)
        mean = F.normalize(self.norm(linear + gate.sigmoid()), dim=2)
        return torch.stack([mean, (log_variance + _FIRST_LOG_VARIANCE).clamp(max=_MOST_LOG_VARIANCE)], 1).flatten(1)

    def _gaussian(self, state: Tensor) -> tuple[Tensor, ...]:
        return state.unflatten(1, (2, self.columns.width, -1)).unbind(1)

    def representation(self, state: Tensor) -> Tensor:
        return self._gaussian(state)[0]

    def concept_probabilities(self, state: Tensor) -> Tensor:
        to_absent, to_present = (self.representation(state) - F.normalize(self.anchors, dim=2)[:, None]).norm(dim=3)
        return (self.concept_scale * (to_absent - to_present)).sigmoid()

    def _codes(self, state: Tensor, correction: Correction | None) -> Tensor:
        mean = self.representation(state)
        if correction is None:
            return mean
        absent, present = F.normalize(self.anchors.detach(), dim=2)
        return torch.where(correction.mask[..., None], torch.lerp(absent, present, correction.values[..., None]), mean)

    def _classify(self, points: Tensor) -> Tensor:
        """[..., class embedding] to [..., C]: −δ times the root-mean-square difference to each class's anchor."""
        anchors = self.class_anchors
        squares = points.square().sum(-1, keepdim=True) - 2 * points @ anchors.T + anchors.square().sum(1)
        return -self.class_scale * (squares / anchors.shape[1]).clamp(min=1e-10).sqrt()

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self._classify(self.head(self._codes(state, correction).flatten(1)))

    def summed(self, state: Tensor, correction: Correction | None) -> Summed:
        weight = self.head.weight.T.unflatten(0, (self.columns.width, -1))
        return Summed(self._codes(state, correction), weight, self.head.bias, self._classify)

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        noise = torch.randn(1, self.config.samples, *self.anchors.shape[1:], device=state.device)[0]  # [M, D, E]
        if step.phase == "head":
            return {"task": self._task_loss(state, batch, noise)}
        mean, log_variance = self._gaussian(state)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(2).mean() / 2
        logits = self.sampled_probabilities(state, noise).logit(1e-6)
        concept = self.columns.loss(logits, batch.concepts, batch.known) / self.columns.width
        return {"concept": concept, "divergence": self.config.kl_weight * divergence}

    def sampled_probabilities(self, state: Tensor, noise: Tensor) -> Tensor:
        """[B, D]. Expanding ‖μ − anchor + σ ε‖² gives matrix products, and no tensor of all samples."""
        mean, log_variance = (moment.transpose(0, 1) for moment in self._gaussian(state))  # [D, B, E]
        noise = noise.permute(1, 2, 0)
        deviation = (log_variance / 2).exp()
        gaps = mean - F.normalize(self.anchors, dim=2)[:, :, None]
        squares = gaps.square().sum(3, keepdim=True) + 2 * (gaps * deviation) @ noise
        to_absent, to_present = (squares + deviation.square() @ noise.square()).clamp(min=1e-10).sqrt()
        return (self.concept_scale * (to_absent - to_present)).sigmoid().mean(2).T

    def _task_loss(self, state: Tensor, batch: Batch, noise: Tensor) -> Tensor:
        mean, log_variance = (moment.flatten(1)[:, None] for moment in self._gaussian(state))
        sampled = self.head(mean + (log_variance / 2).exp() * noise.flatten(1))  # [B, M, class embedding]
        true = self.head(self._codes(state, Correction(batch.concepts, batch.known)).flatten(1))
        is_replaced = torch.rand(*sampled.shape[:2], 1, device=state.device) < self.config.anchor_rate
        logs = self._classify(torch.where(is_replaced, true[:, None], sampled)).log_softmax(2)
        return self.task_loss(logs.logsumexp(1) - math.log(len(noise)), batch.target)

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor:
        codes = self._codes(state, correction)
        return attribute(lambda values: self._classify(self.head(values.flatten(1))), codes).sum(2)
