"""What the plain, Matryoshka and Minimal CBMs share: an encoder, a bottleneck, and flat or nested heads.

L = Σ_d λ_d · task(head_d(z)) + concept_weight · Σ_j concept_j(z_j) + the bottleneck's own penalty
"""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from cbmcore.config.ranges import LogUniform, Range, Value
from cbmcore.config.section import Formerly, Mark
from cbmcore.models.layers.bottlenecks import Bottleneck
from cbmcore.models.layers.columns import Columns
from cbmcore.models.layers.heads import SeparateHeads, SharedHead, attribute, linear_weights, perceptron
from cbmcore.models.layers.nesting import parse_level_weights, parse_nesting
from cbmcore.models.layers.summed import Summed, SummingModel
from cbmcore.models.protocol import Batch, ConceptModel, Correction, ModelConfig, Problem, Step


class EncoderConfig(ModelConfig):
    """The keys of a model with layers between the features and its concepts."""

    encoder_hidden: NonNegativeInt = 0
    """Width of a ReLU layer between the features and the bottleneck; 0 for none."""

    def encoder(self, features: int, width: int) -> nn.Sequential:
        return nn.Sequential(nn.Dropout(self.dropout), *perceptron(features, self.encoder_hidden, width))

    def hidden_layer(self, features: int) -> tuple[nn.Sequential, int]:
        """Build the encoder without its last layer, and return it with its output's width."""
        layers = [nn.Linear(features, self.encoder_hidden), nn.ReLU()] if self.encoder_hidden else []
        return nn.Sequential(nn.Dropout(self.dropout), *layers), self.encoder_hidden or features


class LayersConfig(EncoderConfig):
    """The keys of a model whose encoder and head may each have a hidden layer."""

    head_hidden: NonNegativeInt = 0
    """Width of a ReLU layer in each task head; 0 for a linear head."""


class BottleneckConfig(LayersConfig):
    """The keys that the soft and the minimal bottleneck share."""

    concept_weight: float = Field(1.0, ge=0)
    """Weight of the concept loss, which is summed over concepts (Matryoshka α, Minimal β)."""
    categorical: Literal["one_vs_rest", "softmax"] = "one_vs_rest"
    """How a categorical concept is predicted."""
    training_corrections: Annotated[float, Formerly(0.0)] = Field(0.5, ge=0, le=1)
    """The share of training samples whose heads see corrections: of all concepts for half of those samples, and of a
    random share for the others. With 0, as in the papers, a head learns to use leaked information,
    which a correction then erases."""

    def for_independent_training(self) -> Self:
        """Turn off corrections in training, since an independent head is trained on true concepts alone."""
        return self.model_copy(update={"training_corrections": 0.0})

    @abstractmethod
    def bottleneck(self, columns: Columns) -> Bottleneck:
        """Build the layer that turns the encoder's output into concept codes."""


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


class BottleneckModel(ConceptModel, SummingModel):
    """An encoder, a bottleneck and one or more heads. Its config chooses among the papers' models."""

    modes = ("joint", "sequential", "independent")
    takes_continuous = frozenset({"concepts", "target"})

    def __init__(self, config: BottleneckConfig, problem: Problem) -> None:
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
        """Return the codes with some concepts corrected at random, so that the heads learn to trust corrections."""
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


CONCEPT_WEIGHT_RANGE: dict[str, Range] = {"model.concept_weight": LogUniform(0.05, 3)}
AS_PUBLISHED: dict[str, Value] = {"model.training_corrections": 0.0, "model.correction": "mean"}
"""The papers' models see no corrections in training."""
