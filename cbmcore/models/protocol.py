"""What every model offers. Training, metrics and interventions use nothing else.

Shapes: B samples, F features, K concepts in D columns, C classes (1 for a continuous target).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from cbmcore.config.about import About
from cbmcore.config.ranges import Range, Value
from cbmcore.config.registry import Registry
from cbmcore.config.section import Mark, Section
from cbmcore.config.train import TrainConfig
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.statistics.ordering import METHODS
from cbmcore.models.layers.answer_slots import AnswerSlots
from cbmcore.models.layers.batch import Batch as Batch
from cbmcore.models.layers.batch import Correction as Correction
from cbmcore.models.layers.columns import Columns
from cbmcore.runtime.arrays import Array


class ModelConfig(Section):
    """The `model.*` keys that every model has. A subclass adds its own."""

    prefix = "model"
    file_fields: ClassVar[tuple[str, ...]] = ("order",)

    name: str = ""
    """The model."""
    order: Annotated[str, Mark.SAME_STEP] = "mrmr"
    """How the concepts are ordered: `mrmr`, `relevance`, `random`, `weight`, or a file that lists them."""
    top_k: PositiveInt | None = None
    """Use only the first k concepts of the order."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the backbone's features."""
    extra_loss: str = ""
    """The name of a loss term added with `register_loss`."""
    extra_loss_weight: float = 1.0
    """Weight of the `extra_loss` term."""

    def paths(self) -> dict[str, Path]:
        found = super().paths()
        if self.order in METHODS:  # It names a method, even if a file or folder here has the same name.
            found.pop("order", None)
        return found

    def levels(self, concepts: int) -> tuple[int, ...]:
        """The prefix sizes that have a head, ascending."""
        return (concepts,)

    def for_independent_training(self) -> Self:
        """Return the config with the values that `train.mode=independent` implies."""
        return self

    def side_inputs(self, dataset: Dataset) -> Array | None:
        """Per-sample values [N, S] that the model needs beside the features. They are appended to them."""
        return None

    def side_names(self) -> tuple[str, ...]:
        """The names of the side inputs, if they have any."""
        return ()


@dataclass(frozen=True)
class Problem:
    """What a model is told of its dataset when it is built."""

    concepts: tuple[Variable, ...]
    """In the model's order."""
    target: Variable
    features: int
    side_inputs: int = 0


@dataclass(frozen=True)
class Phase:
    """One stage of a model's training, such as the concepts or the head."""

    name: str
    epochs: int
    starts_at: Literal["inputs", "features", "state"] = "inputs"
    """Everything before this point is frozen, and computed once for the phase."""
    split: Literal["train", "val"] = "train"
    """A phase that only calibrates probabilities may use validation."""


class Step(NamedTuple):
    """Where training stands."""

    phase: str
    progress: float
    """From 0 to 1 within the phase."""
    draw: float
    """Uniform in [0, 1), and the same on every worker."""


class ConceptModel(nn.Module, ABC):
    """The base of every model. A subclass must define `encode`, `predict` and `loss_terms`."""

    Config: ClassVar[type[ModelConfig]] = ModelConfig
    about: ClassVar[About | None] = None
    """A built-in model's entry in the reference."""
    authors: ClassVar[dict[str, Value]] = {}
    """The authors' training settings on CUB, where they aren't the defaults of `Config`."""
    authors_by_mode: ClassVar[dict[str, dict[str, Value]]] = {}
    """The authors' settings that differ for a `train.mode`."""
    search: ClassVar[dict[str, Range]] = {}
    """What a study searches when it asks for the model's own ranges."""
    modes: ClassVar[tuple[str, ...]] = ("joint",)
    takes_continuous: ClassVar[frozenset[str]] = frozenset()
    """Which of `concepts` and `target` may be continuous."""
    needs_frozen_backbone: ClassVar[bool] = False
    no_concepts: ClassVar[str] = ""
    """If the model does not predict the dataset's concepts, why. Corrections are then reported as n/a."""
    reads_side_inputs: ClassVar[bool] = False
    """Whether it predicts from its side inputs, in the place of the features."""
    no_onnx: ClassVar[str] = ""
    """If its predictions are known to have no fixed graph, why. Any other model is tried."""
    has_vector_codes: ClassVar[bool] = False
    """Whether `representation` has more than one number a column."""
    training_version: ClassVar[int] = 1
    """A built-in model raises this when its trained weights change. Your own code is tracked by its content."""
    inference_version: ClassVar[int] = 1
    """A built-in model raises this when its predictions from given weights change."""
    representation_version: ClassVar[int] = 1
    """A built-in model raises this when only its `representation` changes."""

    config: Any
    any_level = False
    """Whether `predict` takes every level from 1 to K."""
    noise = 0.0
    """Standard deviation of the noise that training adds to the representation."""
    rows_at_once = 4096
    """How many samples evaluation may pass at a time."""
    class_weight: Tensor | None

    def __init__(self, config: ModelConfig, problem: Problem) -> None:
        super().__init__()
        self.config = config
        self.problem = problem
        self.columns = Columns(problem.concepts)
        self.levels = config.levels(len(problem.concepts))
        self.is_classifier = problem.target.kind != "continuous"
        self.outputs = len(problem.target.values) if self.is_classifier else 1
        self.register_buffer("class_weight", None, persistent=False)

    @abstractmethod
    def encode(self, features: Tensor) -> Tensor:
        """Map features [B, F] to the state [B, any], which is all that the other methods know of a sample."""

    @abstractmethod
    def predict(self, state: Tensor, correction: Correction | None = None, level: int | None = None) -> Tensor:
        """The task output [B, C] of the head at `level` (default: the full one), under a correction."""

    @abstractmethod
    def loss_terms(self, state: Tensor, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Weighted scalars to be summed. Each is a mean over the batch, so that workers can share one."""

    def representation(self, state: Tensor) -> Tensor:
        """Return the concept codes z as [B, D, E], with E numbers per column."""
        return state[..., None]

    def concept_probabilities(self, state: Tensor) -> Tensor:
        """Return each column's probability [B, D], or in a continuous column its standardised value."""
        return self.columns.probabilities(state)

    def concept_logits(self, state: Tensor) -> Tensor:
        """Return each column's log odds [B, D], or its standardised value. Maps follow their gradient, in float64."""
        probabilities = self.concept_probabilities(state)
        return torch.where(self.columns.continuous, probabilities, probabilities.logit(1e-15))

    def predict_along(self, state: Tensor, values: Tensor, turn: Tensor, count: int) -> Iterator[Tensor]:
        """The full head's output for k = 0..count, with the columns whose `turn` [B, D] is below k corrected."""
        return (self.predict(state, Correction(values, turn < k)) for k in range(count + 1))

    def contributions(self, state: Tensor, correction: Correction, level: int) -> Tensor | None:
        """[B, D] how much each column adds to the predicted class, where that has a meaning."""
        return None

    def head_weights(self) -> Tensor | None:
        """[D] Σ_class |W| of the full head, if it is linear in the columns."""
        return None

    def learned_scores(self, state: Tensor, correction: Correction) -> Tensor:
        """[B, K] for the policy `learned`, if the model has learnt which concept to ask for. The highest goes next."""
        raise NotImplementedError

    def answer_chances(self, state: Tensor) -> Tensor:
        """[B, S, C] for the policy `information`: the chance that the expert names each value, given each class.

        A model may offer it if its concepts are independent given the class, so that each answer multiplies the
        classes' probabilities by these chances.
        """
        raise NotImplementedError

    def answer_slots(self) -> AnswerSlots:
        """Return the layout of the S possible answers in `answer_chances`."""
        raise NotImplementedError

    def answer_indices(self, columns: Tensor) -> Tensor:
        """Return which of the S possible answers each concept's value is, from [B, D] to [B, K]."""
        raise NotImplementedError

    def probabilities_after(self, state: Tensor, correction: Correction | None) -> Tensor:
        """[B, D] the concepts' probabilities under a correction. By default only the corrected ones change."""
        return corrected(self.concept_probabilities(state), correction)

    def class_table(self) -> Tensor | None:
        """[C, D] what the model believes of each class's concepts, if it holds such a table."""
        return None

    def side_channel_output(self, state: Tensor, correction: Correction | None, is_open: bool) -> Tensor:
        """Return the full head's output with the side channel open or shut, if the model can run both ways."""
        raise NotImplementedError

    def head_parameters(self) -> Iterable[nn.Parameter]:
        """The parameters that `train.head_lr` applies to. By default, those of the submodule `head`."""
        head = getattr(self, "head", None)
        return head.parameters() if isinstance(head, nn.Module) else ()

    def phases(self, train: TrainConfig) -> list[Phase]:
        if train.mode == "joint":
            return [Phase("joint", train.epochs)]
        return [Phase("concepts", train.epochs), Phase(train.mode, train.head_epochs or train.epochs, "state")]

    def prepare(self, train: Batch, features: Callable[[str], Tensor]) -> None:
        """Called once before training. `features("train")` and `features("val")` compute those on demand."""

    def after_step(self, head_lr: float) -> None:
        """Called after each optimiser step."""

    def calibrate(self, state: Tensor, batch: Batch) -> None:
        """Called with training samples before each evaluation, to set the values that corrections write."""

    def task_loss(self, output: Tensor, target: Tensor) -> Tensor:
        if not self.is_classifier:
            return F.mse_loss(output[:, 0], target)
        if self.class_weight is None:
            return F.cross_entropy(output, target)
        return F.cross_entropy(output, target, self.class_weight, reduction="sum") / len(target)

    @classmethod
    def offers(cls, method: str) -> bool:
        """Whether the model defines this optional method."""
        return getattr(cls, method) is not getattr(ConceptModel, method)

    def head_for(self, k: int) -> int:
        """The matched head for k corrected concepts: the smallest that reads them all."""
        return max(k, self.levels[0]) if self.any_level else next(level for level in self.levels if level >= k)


def corrected(predicted: Tensor, correction: Correction | None) -> Tensor:
    """Return `predicted` [B, D] with the corrected columns replaced by the expert's values."""
    return predicted if correction is None else torch.where(correction.mask, correction.values, predicted)


LossTerm = Callable[[ConceptModel, Tensor, Batch], Tensor]
_RESERVED = (
    "vanilla", "cbm", "hard", "cem", "ecbm", "arcbm", "scbm", "label_free", "sparse",
    "minimal", "matryoshka", "minimal_matryoshka",
)  # fmt: skip
MODELS = Registry[type[ConceptModel]]("model", _RESERVED)
LOSSES = Registry[LossTerm]("loss term")


def register_model(name: str) -> Callable[[type[ConceptModel]], type[ConceptModel]]:
    """Make a `ConceptModel` subclass available as `model.name`.

    Args:
        name: What configs call it.

    Examples:
        >>> @cbmcore.register_model("linear")
        ... class Linear(cbmcore.ConceptModel):
        ...     def __init__(self, config, problem):
        ...         super().__init__(config, problem)
        ...         self.encoder = torch.nn.Linear(problem.features, self.columns.width)
        ...         self.head = torch.nn.Linear(self.columns.width, self.outputs)
        ...
        ...     def encode(self, features):
        ...         return self.encoder(features)
        ...
        ...     def predict(self, state, correction=None, level=None):
        ...         concepts = state.sigmoid()
        ...         if correction is not None:
        ...             concepts = torch.where(correction.mask, correction.values, concepts)
        ...         return self.head(concepts)
        ...
        ...     def loss_terms(self, state, batch, step):
        ...         task = self.task_loss(self.predict(state), batch.target)
        ...         return {"task": task, "concept": self.columns.loss(state, batch.concepts, batch.known)}
        >>> run = cbmcore.train({"data.name": "table", "model.name": "linear"}, "table.csv")
        >>> cbmcore.evaluate(run)["concept_accuracy", 8] > 0.8
        True
    """
    return MODELS.register(name)


def register_loss(name: str) -> Callable[[LossTerm], LossTerm]:
    """Make a loss term available as `model.extra_loss`.

    The function takes the model, its state [B, any] and the `Batch`, and returns a mean over the batch.

    Args:
        name: What configs call it.

    Examples:
        >>> @cbmcore.register_loss("small_logits")
        ... def small_logits(model, state, batch):
        ...     return state.square().mean()
        >>> config = {"data.name": "table", "model.name": "cbm", "model.extra_loss": "small_logits"}
        >>> run = cbmcore.train(config | {"model.extra_loss_weight": 100}, "table.csv")
        >>> bool(run.observe("val").state.abs().mean() < 0.5)
        True
    """
    return LOSSES.register(name)
