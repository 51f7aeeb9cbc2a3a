"""Using an exported model: predictions, their concepts, and an expert's corrections."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from cbmcore.base.arrays import Array
from cbmcore.base.device import autocast, best_device
from cbmcore.base.errors import UserError, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.words import fold, truth_value
from cbmcore.exporting.exporter import Export
from cbmcore.models.parts.backbones import Backbone
from cbmcore.models.protocol import Correction, corrected
from cbmcore.training.config import within
from cbmcore.training.network import Blueprint, Network

Sample = str | PathLike[str] | Sequence[float] | Array
_BATCH = 16


@dataclass(frozen=True)
class ConceptReading:
    name: str
    value: bool | str | float
    confidence: float | None
    """The probability of that value; None for a continuous concept."""
    contribution: float | None
    """What it adds to the predicted class's logit, against the mean class, or to a continuous prediction."""
    corrected: bool


@dataclass(frozen=True)
class Prediction:
    label: str | float
    probability: float | None
    level: int
    """The head that answered."""
    concepts: tuple[ConceptReading, ...]
    check_next: tuple[str, ...]
    """The concepts to check before trusting the answer. Empty once the stopping rule is met."""


@dataclass(frozen=True)
class _Stage:
    """One step of the stopping rule."""

    checked: int
    head: int
    threshold: float


@dataclass(frozen=True)
class _Progress:
    """Where an expert's corrections stand in the stopping rule."""

    level: int
    """The head that answers."""
    threshold: float
    """The confidence at which nothing more needs checking."""
    pending: tuple[str, ...]
    """What is left to check before the next stage."""


class Predictor:
    """An exported model. It needs no network access, no Ray and no pickle.

    Args:
        folder: What `export` wrote.

    Example:
        >>> model = cbmcore.Predictor(cbmcore.export("results/example", "model", budget=4))
        >>> sample = cbmcore.load("table", "table.csv").inputs.values[0]
        >>> len(model.predict(sample).concepts)
        4
        >>> model.predict(sample, {model.concept_names[0]: "yes"}).concepts[0].corrected
        True
    """

    def __init__(self, folder: str | PathLike[str] | Export) -> None:
        self._device = best_device()
        try:
            self._build(folder if isinstance(folder, Export) else Export.read(Path(folder)))
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise UserError(f"{folder} can't be loaded ({error}). Make it with `cbmsweep export`.") from None

    def _build(self, export: Export) -> None:
        self.description = export.description
        blueprint = Blueprint.from_json(self.description)
        self._network = Network(blueprint, load_weights=False).to(self._device).eval()
        self._network.load_state_dict(within(export.tensors, "network"))
        self._frozen = None
        if blueprint.backbone.frozen and blueprint.preprocessing:
            self._frozen = Backbone(blueprint.backbone, blueprint.preprocessing.size, load_weights=False)
            self._frozen.to(self._device).eval().load_state_dict(within(export.tensors, "frozen"))
        rule = self.description["stopping_rule"]
        self._stages = [_Stage(**stage) for stage in rule["stages"]] if rule else []
        self._model = self._network.model
        self.concept_names = tuple(concept.name for concept in blueprint.concepts)

    def predict(self, sample: Sample, corrections: Mapping[str, object] | None = None) -> Prediction:
        """With a whole prefix of concepts corrected, the head matched to it answers; otherwise the largest does.

        Args:
            sample: An image file, or a feature vector if the model was trained on those.
            corrections: An expert's values, by concept name.
        """
        return self._predict([self._load(sample)], self._given(corrections or {}))[0]

    def predict_many(
        self, samples: Iterable[Sample], corrections: Mapping[str, object] | None = None
    ) -> Iterator[tuple[Sample, Prediction | UserError]]:
        """Streams in small batches. A sample that can't be read is paired with its error.

        Args:
            samples: Each as in `predict`.
            corrections: They apply to every sample.
        """
        given, remaining = self._given(corrections or {}), iter(samples)
        while batch := list(islice(remaining, _BATCH)):
            loaded, errors = [], {}
            for position, sample in enumerate(batch):
                try:
                    loaded.append(self._load(sample))
                except UserError as error:
                    errors[position] = error
            predictions = iter(self._predict(loaded, given) if loaded else [])
            for position, sample in enumerate(batch):
                yield sample, errors[position] if position in errors else next(predictions)

    def _load(self, sample: Sample) -> Array:
        blueprint = self._network.blueprint
        if blueprint.preprocessing:
            if not isinstance(sample, str | PathLike):
                raise UserError("This model takes an image file.")
            return blueprint.preprocessing.decode(Path(sample))
        if isinstance(sample, str | PathLike) or np.shape(sample) != (blueprint.vector_size,):
            raise UserError(f"This model takes a vector of {blueprint.vector_size} features, from Python.")
        return np.asarray(sample, np.float32)

    def _given(self, corrections: Mapping[str, object]) -> Tensor:
        """[K] the expert's values, NaN where there is none."""
        position = {fold(name): j for j, name in enumerate(self.concept_names)}
        values = torch.full((len(self.concept_names),), math.nan)
        for name, value in corrections.items():
            if fold(name) not in position:
                raise unknown("concept", name, self.concept_names)
            j = position[fold(name)]
            values[j] = _parse(self._model.problem.concepts[j], str(value))
        return values.to(self._device)

    def _state(self, loaded: list[Array]) -> Tensor:
        network, blueprint = self._network, self._network.blueprint
        inputs = torch.from_numpy(np.stack(loaded)).to(self._device)
        if self._frozen and blueprint.preprocessing:
            with autocast(self._device, blueprint.precision):
                inputs = self._frozen(blueprint.preprocessing(inputs))[0].float()
        if not network.preprocessing:
            inputs = network.standardise(inputs)
        return self._model.encode(network.features(inputs)[0])

    def _progress(self, is_corrected: list[bool]) -> _Progress:
        top = self._model.levels[-1]
        prefix = [*is_corrected, False].index(False)
        next_stop = min((stage.checked for stage in self._stages if stage.checked > prefix), default=top)
        pending = tuple(name for j, name in enumerate(self.concept_names[:next_stop]) if not is_corrected[j])
        reached = [stage for stage in self._stages if stage.checked <= prefix]
        if not reached:
            return _Progress(top, math.inf, pending)
        # A matched head can't see a correction beyond its prefix, so it answers only if there is none.
        stage = reached[-1]
        return _Progress(stage.head if stage.checked == sum(is_corrected) else top, stage.threshold, pending)

    @torch.no_grad()
    def _predict(self, loaded: list[Array], given: Tensor) -> list[Prediction]:
        model, state = self._model, self._state(loaded)
        correction = Correction(*model.columns.encode(given.expand(len(state), -1)))
        is_corrected = (~given.isnan()).tolist()
        progress = self._progress(is_corrected)
        outputs = model.predict(state, correction, progress.level)
        readings = self._readings(state, correction, progress.level, is_corrected)
        mean, scale = self._network.target_scale.tolist()

        predictions = []
        for output, concepts in zip(outputs, readings, strict=True):
            if model.is_classifier:
                label = model.problem.target.values[int(output.argmax())]
                probability = output.softmax(0).max().item()
                check_next = () if probability >= progress.threshold else progress.pending
                predictions.append(Prediction(label, probability, progress.level, concepts, check_next))
            else:
                number = output.item() * scale + mean
                predictions.append(Prediction(number, None, progress.level, concepts, progress.pending))
        return predictions

    def _readings(
        self, state: Tensor, correction: Correction, level: int, is_corrected: list[bool]
    ) -> Iterator[tuple[ConceptReading, ...]]:
        model, columns = self._model, self._model.columns
        probabilities = corrected(model.concept_probabilities(state), correction)
        values, confidence = columns.decode(probabilities).tolist(), columns.confidence(probabilities).tolist()
        contributions = None
        if (per_column := model.contributions(state, correction, level)) is not None:
            per_concept = per_column.new_zeros(len(state), len(self.concept_names))
            contributions = per_concept.index_add_(
                1, columns.owner, per_column * self._network.target_scale[1]
            ).tolist()
        for i in range(len(state)):
            yield tuple(
                ConceptReading(
                    name=concept.name,
                    value=_shown(concept, values[i][j]),
                    confidence=None if concept.kind == "continuous" else confidence[i][j],
                    contribution=None if contributions is None else contributions[i][j],
                    corrected=is_corrected[j],
                )
                for j, concept in enumerate(model.problem.concepts)
            )


def _parse(concept: Variable, text: str) -> float:
    if concept.kind == "categorical":
        values = [fold(value) for value in concept.values]
        if fold(text) not in values:
            raise unknown(f"value of {concept.name}:", text, concept.values)
        return values.index(fold(text))
    if concept.kind == "binary":
        truth = truth_value(text)
        if truth is None:
            raise UserError(f"{concept.name} takes yes or no, not '{text}'.")
        return truth
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise UserError(f"{concept.name} takes a number, not '{text}'.")


def _shown(concept: Variable, value: float) -> bool | str | float:
    if concept.kind == "categorical":
        return concept.values[int(value)]
    return bool(value) if concept.kind == "binary" else value
