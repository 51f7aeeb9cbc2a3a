"""The papers' models: a soft or minimal bottleneck, read by a flat or nested head.

L = Σ_d λ_d · task(head_d(z)) + concept_weight · Σ_j concept_j(z_j) + ib_weight · 0.2 · Σ_j (μ_j − prototype_j)²
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from cbmcore.base.about import KOH, MATRYOSHKA, MINIMAL, About
from cbmcore.base.ranges import Choice, LogUniform, Range, Uniform, Value
from cbmcore.base.section import Formerly, Mark
from cbmcore.models.parts.bottlenecks import Bottleneck, LogitCorrection, Logits, Minimal, Probabilities
from cbmcore.models.parts.columns import Columns
from cbmcore.models.parts.heads import SeparateHeads, SharedHead, attribute, linear_weights, perceptron
from cbmcore.models.parts.nesting import parse_level_weights, parse_nesting
from cbmcore.models.parts.summed import Summed, SummingModel
from cbmcore.models.protocol import Batch, ConceptModel, Correction, ModelConfig, Problem, Step, register_model


class EncoderConfig(ModelConfig):
    """The keys of a model with layers between the features and its concepts."""

    encoder_hidden: NonNegativeInt = 0
    """Width of a ReLU layer between the features and the bottleneck; 0 for none."""

    def encoder(self, features: int, width: int) -> nn.Sequential:
        return nn.Sequential(nn.Dropout(self.dropout), *perceptron(features, self.encoder_hidden, width))

    def hidden_layer(self, features: int) -> tuple[nn.Sequential, int]:
        """The encoder without its last layer, and the width of what it gives."""
        layers = [nn.Linear(features, self.encoder_hidden), nn.ReLU()] if self.encoder_hidden else []
        return nn.Sequential(nn.Dropout(self.dropout), *layers), self.encoder_hidden or features


class LayersConfig(EncoderConfig):
    """The keys of a model whose encoder and head may each have a hidden layer."""

    head_hidden: NonNegativeInt = 0
    """Width of a ReLU layer in each task head; 0 for a linear head."""


class BottleneckConfig(LayersConfig):
    """The keys that the soft and the minimal bottleneck share."""

    training_corrections: Annotated[float, Formerly(0.0)] = Field(0.5, ge=0, le=1)
    """The share of training samples whose heads see corrections: of all concepts for half of those samples, and of a
    random share for the others. With 0, as in the papers, a head learns to read what the codes hold beside their
    concepts, which a correction then erases."""

    def for_independent_training(self) -> Self:
        """That head is trained on true concepts alone."""
        return self.model_copy(update={"training_corrections": 0.0})


class SoftConfig(BottleneckConfig):
    """The keys of `cbm`, whose head reads logits or probabilities."""

    concept_weight: float = Field(1.0, ge=0)
    """Weight of the concept loss, which is summed over concepts (Matryoshka α, Minimal β)."""
    categorical: Literal["one_vs_rest", "softmax"] = "one_vs_rest"
    """How a categorical concept is predicted."""
    head_input: Literal["logits", "probabilities"] = "logits"
    """What the head reads. Independent training always uses probabilities."""
    correction: Annotated[LogitCorrection, Formerly("mean"), Mark.SAME_STEP] = "fixed"
    """What a correction writes to a logit: a `fixed` ±5, its training `mean` given the true value, or its 5th or 95th
    `percentile`. Corrections in training always write ±5."""

    def for_independent_training(self) -> Self:
        correction = "mean" if self.correction == "fixed" else self.correction  # It has no effect on probabilities.
        changes = {"head_input": "probabilities", "correction": correction}
        return super().for_independent_training().model_copy(update=changes)

    def bottleneck(self, columns: Columns) -> Bottleneck:
        if self.head_input == "probabilities":
            return Probabilities(self.categorical == "softmax")
        return Logits(columns.width, self.correction)


class MinimalConfig(BottleneckConfig):
    """The keys of `minimal`, whose codes are noisy and are pulled to prototypes."""

    concept_weight: float = Field(1.0, ge=0)
    categorical: Literal["one_vs_rest", "softmax"] = "softmax"
    ib_weight: float = Field(0.5, ge=0)
    """Weight of the information-bottleneck loss (Minimal γ)."""
    prototype_scale: float = Field(3.0, gt=0)
    """Size of the prototypes (Minimal λ)."""

    def bottleneck(self, columns: Columns) -> Bottleneck:
        return Minimal(columns, self.prototype_scale, self.ib_weight, self.categorical == "softmax")


class NestedConfig(ModelConfig):
    """The keys of a model with a head for each of several prefixes."""

    nesting: str = "auto"
    """How many concepts each head reads, of K in all: `8-16-32-112`, `8-16-K`, `geometric:FIRST:RATIO`, or `auto`,
    which doubles up to K."""
    level_weights: Annotated[str, Mark.SAME_STEP] = "uniform"
    """Weights of the heads' losses: `uniform`, `power:P` for size^P scaled to a mean of 1, or a list, as `2-1-1`."""
    shared_head: bool = False
    """Use one head for all levels, which can then read any number of concepts: the paper's efficient form."""
    level_sampling: Literal["all", "random"] = "all"
    """Train every level in each step, or one at random."""

    def levels(self, concepts: int) -> tuple[int, ...]:
        levels = parse_nesting(self.nesting, concepts)
        parse_level_weights(self.level_weights, levels)
        return levels


class MatryoshkaConfig(NestedConfig, SoftConfig):
    """The keys of the soft bottleneck with nested heads."""


class MinimalMatryoshkaConfig(NestedConfig, MinimalConfig):
    """The keys of the minimal bottleneck with nested heads."""


class BottleneckModel(ConceptModel, SummingModel):
    """An encoder, a bottleneck and one or more heads. Its config chooses among the papers' models."""

    modes = ("joint", "sequential", "independent")
    takes_continuous = frozenset({"concepts", "target"})

    def __init__(self, config: SoftConfig | MinimalConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        nested = config if isinstance(config, NestedConfig) else NestedConfig()
        self.level_weights = parse_level_weights(nested.level_weights, self.levels)
        self.one_level_a_step = nested.level_sampling == "random"
        self.any_level = nested.shared_head
        self.softmax = config.categorical == "softmax"
        self.encoder = config.encoder(problem.features, self.columns.width)
        self.bottleneck = config.bottleneck(self.columns)
        self.noise = self.bottleneck.noise
        self.widths = [self.columns.offsets[level] for level in self.levels]
        heads = SharedHead if nested.shared_head else SeparateHeads
        self.head: SharedHead | SeparateHeads = heads(self.widths, config.head_hidden, self.outputs)
        if config.training_corrections and not config.head_hidden:
            # The codes can then no longer bend to fit a random head, and a small dataset has too few steps to undo it.
            for parameter in self.head.parameters():
                nn.init.zeros_(parameter)

    def prepare(self, train: Batch, features: object) -> None:
        self.encoder[-1].get_parameter("bias").data.copy_(self.bottleneck.start(train, self.columns))

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def concept_probabilities(self, state: Tensor) -> Tensor:
        return self.columns.probabilities(self.bottleneck.logits(state), self.softmax)

    def _head_input(self, state: Tensor, correction: Correction | None) -> Tensor:
        codes = self.bottleneck.read(state, self.columns)
        if correction is None:
            return codes
        return torch.where(correction.mask, self.bottleneck.write(correction.values, self.columns), codes)

    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        return self.head(self._head_input(state, correction), self.columns.offsets[level or -1])

    def summed(self, state: Tensor, correction: Correction | None) -> Summed:
        return Summed.through(self.head.full(), self._head_input(state, correction)[:, None])

    def matched_sums(self, state: Tensor, correction: Correction) -> Iterator[tuple[range, Summed, Summed]]:
        before, after = (self._head_input(state, given)[:, None] for given in (None, correction))
        if isinstance(self.head, SharedHead):  # A column that it doesn't read yet counts as 0.
            read = before * (self.columns.owner < self.levels[0])
            now, then = (Summed.through(self.head.full(), codes) for codes in (read, after))
            yield range(self.levels[-1] + 1), now, then
            return
        for (below, level), width in zip(pairwise((-1, *self.levels)), self.widths, strict=True):
            now, then = (Summed.through(self.head.of_width(width), codes[..., :width]) for codes in (before, after))
            yield range(below + 1, level + 1), now, then

    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        noise = self.noise * torch.randn_like(state) if self.noise else None
        z = state if noise is None else state + noise
        terms = {}
        if step.phase in ("joint", "concepts"):
            concept = self.columns.loss(self.bottleneck.logits(z), batch.concepts, batch.known, self.softmax)
            terms = {"concept": self.config.concept_weight * concept}
            terms |= self.bottleneck.penalties(state, batch, self.columns)
        if step.phase == "concepts":
            return terms
        if step.phase == "independent":  # Where the truth is unknown, the head is given the prediction.
            values = self._head_input(state, Correction(batch.concepts, batch.known))
            values = values if noise is None else values + noise
        else:
            values = self._training_input(z, batch)
        heads = list(zip(self.widths, self.level_weights, strict=True))
        if self.one_level_a_step:
            width, weight = heads[int(step.draw * len(heads))]
            heads = [(width, weight * len(heads))]  # In expectation, this is the sum over all levels.
        first, *rest = (weight * self.task_loss(self.head(values, width), batch.target) for width, weight in heads)
        return terms | {"task": sum(rest, first)}

    def _training_input(self, z: Tensor, batch: Batch) -> Tensor:
        """What the heads are trained on: the codes, with some corrected, so that the heads learn to trust those."""
        codes = self.bottleneck.read(z, self.columns)
        rate = self.config.training_corrections
        if not rate:
            return codes
        draws = torch.rand(len(z), 1 + len(self.problem.concepts), device=z.device)
        share = 2 - 2 * draws[:, :1] / rate  # Uniform from 0 to 2 for that share of the samples, else negative.
        chosen = (draws[:, 1:] < share)[:, self.columns.owner] & batch.known
        return torch.where(chosen, self.bottleneck.write_in_training(batch.concepts, self.columns), codes)

    def calibrate(self, state: Tensor, batch: Batch) -> None:
        self.bottleneck.calibrate(state, batch)

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor:
        return attribute(
            lambda values: self.head(values, self.columns.offsets[level]), self._head_input(state, correction)
        )

    def head_weights(self) -> Tensor | None:
        if self.config.head_hidden:
            return None
        return linear_weights(
            lambda values: self.head(values, self.widths[-1]), self.widths[-1], self.columns.mean.device
        )


_CONCEPTS: dict[str, Range] = {"model.concept_weight": LogUniform(0.05, 3)}
_LEVELS: dict[str, Range] = {"model.level_weights": Choice("uniform", "power:-0.5", "power:0.5")}
_BOTTLENECK: dict[str, Range] = {"model.ib_weight": LogUniform(0.05, 3), "model.prototype_scale": Uniform(2, 5)}

AS_PUBLISHED: dict[str, Value] = {"model.training_corrections": 0.0, "model.correction": "mean"}
"""The papers' models see no corrections in training."""

# Koh et al. train for up to 1,000 epochs, and stop after 100 without a gain. The fixed 300 are ours.
KOH_TRAINING: dict[str, Value] = {
    "train.optimizer": "sgd", "train.lr": 1e-3, "train.weight_decay": 4e-4, "train.batch_size": 64,
    "train.epochs": 300, "train.schedule": "constant", "train.augment": "crop", "backbone.aux_weight": 0.4,
}  # fmt: skip
# Their concept network has a mean over the 112 concepts where we have a sum, and their head is trained apart.
_KOH_TWO_STAGES: dict[str, Value] = {
    "model.concept_weight": 1 / 112, "train.lr": 0.01, "train.head_lr": 1e-3, "train.weight_decay": 4e-5,
}  # fmt: skip


@register_model("cbm")
class Cbm(BottleneckModel):
    """The CBM of Koh et al. (2020).

    They divide the joint loss by 1 + 112 · 0.01, which the rate and the decay absorb here.
    """

    Config = SoftConfig
    about = About(
        "The plain CBM. An encoder gives a logit for each concept, and the head reads those or their probabilities.",
        r"L = \mathrm{CE}(h(z), y) + \alpha \sum_j \mathrm{BCE}(z_j, c_j)",
        KOH,
        """The head starts at zero and also sees corrections in training, and a correction writes ±5.
        `model.training_corrections=0` with `model.correction=percentile` gives Koh's model. Each concept's bias starts
        at its training prior, since from zero a rare one takes thousands of steps. Images get each backbone's own
        preprocessing.""",
    )
    authors: ClassVar = (
        KOH_TRAINING
        | AS_PUBLISHED
        | {
            "model.concept_weight": 0.01,
            "train.lr": 1e-3 / 2.12,
            "train.weight_decay": 4e-4 * 2.12,
            "train.balance_concepts": True,
            "train.balance_scope": "both",
        }
    )
    authors_by_mode: ClassVar = {
        "sequential": _KOH_TWO_STAGES | {"train.head_epochs": 1000},
        "independent": _KOH_TWO_STAGES | {"train.head_epochs": 500},
    }
    search: ClassVar = _CONCEPTS


@register_model("matryoshka")
class Matryoshka(BottleneckModel):
    """The Matryoshka CBM of Chen et al. The paper gives no training settings, so it gets Koh's."""

    Config = MatryoshkaConfig
    about = About(
        """A CBM with a head for each level d, which reads only the first d concepts. Concepts are ordered by mRMR:
        relevant to the label, and not redundant. `model.shared_head` gives the paper's efficient form.""",
        r"L = \sum_d \lambda_d \, \mathrm{CE}(h_d(z_{1:d}), y) + \alpha \sum_j \mathrm{BCE}(z_j, c_j)",
        MATRYOSHKA,
        """The heads also see corrections in training. Without that, on 200 classes, a small head learns to read what
        the logits hold beside their concepts, and corrections make it worse. `model.training_corrections=0` with
        `model.correction=mean` gives the paper's model. The paper has no training settings, so it gets Koh's. With one
        random level a step, we multiply that level's loss by the number of levels, so that the task loss keeps its
        expectation.""",
    )
    authors: ClassVar = Cbm.authors
    authors_by_mode: ClassVar = Cbm.authors_by_mode
    search: ClassVar = _CONCEPTS | _LEVELS


@register_model("minimal")
class MinimalCbm(BottleneckModel):
    """The Minimal CBM of Almudévar et al."""

    Config = MinimalConfig
    about = About(
        """A CBM whose codes are noisy in training, and are pulled to a prototype of the true value. That leaves
        them little room to carry anything else. A correction writes the prototype.""",
        r"L = \mathrm{CE}(h(\mu + \epsilon), y) + \beta L_c + 0.2 \gamma \sum_j (\mu_j - \lambda (2 c_j - 1))^2",
        MINIMAL,
        """The 0.2 is in the authors' code and not in their paper; with it, their tabulated γ means the same here.
        Our concept head is affine with a positive slope, since their three ReLU units can all die. The head also
        sees corrections in training, unless `model.training_corrections=0`.""",
    )
    authors: ClassVar = {
        "model.concept_weight": 0.1, "model.ib_weight": 0.1, "model.encoder_hidden": 1024, "model.head_hidden": 256,
        "train.optimizer": "sgd", "train.lr": 2e-2, "train.weight_decay": 4e-5, "train.batch_size": 128,
        "train.epochs": 250, "train.schedule": "step", "train.step_epochs": 100, "train.balance_concepts": True,
        "train.augment": "crop", "model.training_corrections": 0.0,
    }  # fmt: skip
    search: ClassVar = _CONCEPTS | _BOTTLENECK


@register_model("minimal_matryoshka")
class MinimalMatryoshka(BottleneckModel):
    """The Minimal CBM's bottleneck, with the Matryoshka CBM's heads."""

    Config = MinimalMatryoshkaConfig
    about = About(
        "Ours: the Minimal bottleneck, read by nested heads.",
        r"L = \sum_d \lambda_d \, \mathrm{CE}(h_d(z_{1:d}), y) + \beta L_c + \gamma L_{\text{prototypes}}",
    )
    authors: ClassVar = MinimalCbm.authors
    search: ClassVar = _CONCEPTS | _BOTTLENECK | _LEVELS
