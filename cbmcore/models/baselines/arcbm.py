"""The autoregressive CBM (Havasi et al., 2022): p_j = σ(MLP_j([f, c_1 .. c_{j−1}])).

A correction clamps its bits, and each sample is weighted by the probability that it gives to the clamped bits,
from its own earlier concepts. That is how a correction also informs the concepts before it.
"""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import Uniform
from cbmcore.config.train import TrainConfig
from cbmcore.models.baselines.sampled import CLAMP, SCBM_TRAINING, SampledConfig, SampledModel
from cbmcore.models.protocol import Batch, Correction, Phase, Problem, Step, register_model

_PARTICLES_IN_CACHE = 2048
"""How many particles a CPU redraws at a time."""


class ArcbmConfig(SampledConfig):
    """The keys of `arcbm`."""

    concept_hidden: PositiveInt = 50
    """Width of each concept's MLP."""
    warm_up: float = Field(0.25, ge=0)
    """Extra first epochs with the backbone frozen, as a share of `train.epochs`."""


class Particles(NamedTuple):
    """M sampled concept vectors for each of B images."""

    weights: Tensor
    """[B, M] importance weights, which sum to 1 for each image."""
    logits: Tensor
    """[B, M, D] each concept's logit, given the particle's earlier concepts."""
    classes: Tensor
    """[B, M, C] the head's class probabilities."""


@register_model("arcbm")
class Arcbm(SampledModel):
    """The autoregressive CBM, whose concepts are trained before its head. Its state is the features."""

    Config = ArcbmConfig
    about = About(
        "Each concept is predicted from the features and the concepts before it, so a correction informs the others.",
        r"p_j = \sigma(\mathrm{MLP}_j(f, c_1, \ldots, c_{j-1}))",
        "Havasi et al. (2022), Addressing Leakage in Concept Bottleneck Models",
        "Each importance weight comes from the sample that it weights. A concept's code is its marginal logit.",
    )
    authors: ClassVar = SCBM_TRAINING | {"train.epochs": 200, "train.head_epochs": 100}
    search: ClassVar = {"model.dropout": Uniform(0, 0.6)}
    representation_version = 2
    earlier: Tensor
    """[D, D, 1] 1 where the concept of the column comes before that of the row."""
    has_unknown = False

    def __init__(self, config: ArcbmConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        width = self.columns.width
        hidden = config.concept_hidden
        self.encoder, features = config.hidden_layer(problem.features)
        self.from_features = nn.Linear(features, width * hidden)
        self.from_concepts = nn.Parameter(torch.empty(width, width, hidden).uniform_(-1, 1) / features**0.5)
        self.read_out = nn.Parameter(torch.empty(width, hidden).uniform_(-1, 1) / hidden**0.5)
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("earlier", torch.ones(width, width).tril(-1)[..., None], persistent=False)
        self.rows_at_once *= 4

    def phases(self, train: TrainConfig) -> list[Phase]:
        return [
            Phase("warm_up", round(self.config.warm_up * train.epochs), "features"),
            Phase("concepts", train.epochs),
            Phase("independent", train.head_epochs or train.epochs, "state"),
        ]

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def conditional_logits(self, state: Tensor, concepts: Tensor) -> Tensor:
        """[B, D] each concept's logit given the earlier ones in `concepts`."""
        context = torch.einsum("bi,jih->bjh", concepts, self.from_concepts * self.earlier)  # [B, D, hidden]
        hidden = F.leaky_relu(self.from_features(state).view_as(context) + context)
        return (hidden * self.read_out).sum(2) + self.bias

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        concepts = batch.concepts
        if self.has_unknown:  # An unknown concept is no evidence of absence: it gets the model's own guess.
            with torch.no_grad():
                concepts = torch.where(batch.known, concepts, self.conditional_logits(state, concepts).sigmoid())
        if step.phase == "independent":
            return {"task": self.task_loss(self.head(concepts), batch.target)}
        loss = self.columns.loss(self.conditional_logits(state, concepts), batch.concepts, batch.known)
        return {"concept": self.config.concept_weight * loss}

    def prepare(self, train: Batch, features: object) -> None:
        self.has_unknown = not train.known.all()
        self.bias.data.copy_(self.columns.prior_logits(train.concepts, train.known))

    def _redraw(self, image_terms: Tensor, image: Tensor, thresholds: Tensor, bits: Tensor, start: int) -> Tensor:
        """Redraw the `bits` [P, D] of P particles in place, from concept `start` on, and return those logits.

        `image_terms` [D, B, hidden] is what each image adds to each MLP, and `image` [P] is each particle's image.
        """
        logits = torch.empty_like(thresholds[start:])
        for j in range(start, len(thresholds)):
            hidden = image_terms[j].index_select(0, image)
            hidden.addmm_(bits[:, :j], self.from_concepts[j, :j])
            torch.addmv(self.bias[j], F.leaky_relu_(hidden), self.read_out[j], out=logits[j - start])
            torch.gt(logits[j - start], thresholds[j], out=bits[:, j])
        return logits.T

    @torch.no_grad()
    def _particles(self, state: Tensor, corrections: Iterator[Correction]) -> Iterator[Particles]:
        """The particles under each of a growing series of corrections.

        The noise is fixed, so a particle would be drawn the same again up to its first bit that a new correction
        contradicts. Only the rest is redrawn.
        """
        images = len(state)
        samples, width = self.thresholds.shape
        image_terms = self.from_features(state).view(images, width, -1).transpose(0, 1).contiguous()
        bits = state.new_zeros(images, samples, width)
        logits = state.new_zeros(images, samples, width)
        classes = state.new_empty(images, samples, self.outputs)
        for step, (values, mask) in enumerate(corrections):
            sign = torch.where(mask, 2 * values - 1, 0)
            is_stale, first = (((bits - 0.5).mul_(sign[:, None]) < 0) | (step == 0)).max(2)
            stale = is_stale.nonzero()[first[is_stale].argsort(stable=True)]
            block_size = len(stale) if state.is_cuda else _PARTICLES_IN_CACHE
            blocks = stale.split(block_size) if len(stale) else ()
            for block in blocks:
                image, sample = block.T.contiguous()
                start = int(first[image[0], sample[0]])
                redrawn = bits[image, sample]
                thresholds = (self.thresholds[sample] - CLAMP * sign[image]).T.contiguous()
                logits[image, sample, start:] = self._redraw(image_terms, image, thresholds, redrawn, start)
                bits[image, sample] = redrawn
                classes[image, sample] = self.head(redrawn).softmax(1)

            # ln of the probability that each particle gives to the corrected bits.
            evidence = torch.bmm(F.logsigmoid(logits * sign[:, None]), mask[..., None].to(logits.dtype))
            yield Particles(evidence[..., 0].softmax(1), logits, classes)

    def _outputs(self, state: Tensor, corrections: Iterator[Correction]) -> Iterator[Tensor]:
        for particles in self._particles(state, corrections):
            probabilities = torch.bmm(particles.weights[:, None], particles.classes)[:, 0]
            yield probabilities.clamp(min=1e-30).log()

    def _no_correction(self, state: Tensor) -> Correction:
        zeros = state.new_zeros(len(state), self.columns.width)
        return Correction(zeros, zeros.bool())

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return self.representation(state)[..., 0].sigmoid()

    def concept_logits(self, state: Tensor) -> Tensor:
        """Return each concept's logit given the earlier ones' chances, since sampling has no gradient."""
        return self.conditional_logits(state, self.concept_probabilities(state).detach())

    def representation(self, state: Tensor) -> Tensor:
        """Return each concept's marginal logit. Computed from a probability it would saturate, and hide leakage."""
        logits = next(self._particles(state, iter([self._no_correction(state)]))).logits
        present = F.logsigmoid(logits).logsumexp(1)
        absent = F.logsigmoid(-logits).logsumexp(1)
        return (present - absent)[..., None]

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return next(self._outputs(state, iter([correction or self._no_correction(state)])))

    def predict_along(self, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
        return self._outputs(state, (Correction(values, turn < k) for k in range(count + 1)))
