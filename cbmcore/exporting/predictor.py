"""Using an exported model: predictions, their concepts, and an expert's corrections."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from cbmcore.base.arrays import Array
from cbmcore.base.device import autocast, best_device
from cbmcore.base.errors import UserError, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.table.column import truth_value
from cbmcore.data.text_table import fold
from cbmcore.exporting.exporter import DESCRIPTION, FORMAT_VERSION, TENSORS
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


class Predictor:
    """An exported model. It needs no network access, no Ray and no pickle."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        folder, self._device = Path(folder), best_device()
        try:
            self.description = json.loads((folder / DESCRIPTION).read_text("utf-8-sig"))
            if self.description["format_version"] > FORMAT_VERSION:
                raise ValueError("it was written by a newer cbmsweep, so upgrade")
            blueprint = Blueprint.from_json(self.description)
            tensors = safetensors.torch.load_file(folder / TENSORS)
            self._network = Network(blueprint, load_weights=False).to(self._device).eval()
            self._network.load_state_dict(within(tensors, "network"))
            self._frozen = None
            if blueprint.backbone.frozen and blueprint.preprocessing:
                self._frozen = Backbone(blueprint.backbone, blueprint.preprocessing.size, load_weights=False)
                self._frozen.to(self._device).eval().load_state_dict(within(tensors, "frozen"))
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise UserError(f"{folder} can't be loaded ({error}). Make it with `cbmsweep export`.") from None
        self._model = self._network.model
        self.concept_names = tuple(concept.name for concept in blueprint.concepts)

    def predict(self, sample: Sample, corrections: Mapping[str, object] | None = None) -> Prediction:
        """For an image file, or a feature vector if the model was trained on those.

        With a whole prefix of concepts corrected, the head matched to it answers; otherwise the largest does.
        """
        return self._predict([self._load(sample)], self._given(corrections or {}))[0]

    def predict_many(
        self, samples: Iterable[Sample], corrections: Mapping[str, object] | None = None
    ) -> Iterator[tuple[Sample, Prediction | UserError]]:
        """Streams in small batches. A sample that can't be read is paired with its error."""
        given, samples = self._given(corrections or {}), iter(samples)
        while batch := list(islice(samples, _BATCH)):
            loaded: list[Array | UserError] = []
            for sample in batch:
                try:
                    loaded.append(self._load(sample))
                except UserError as error:
                    loaded.append(error)
            good = [item for item in loaded if not isinstance(item, UserError)]
            results = iter(self._predict(good, given) if good else [])
            yield from zip(
                batch, (item if isinstance(item, UserError) else next(results) for item in loaded), strict=True
            )

    def _load(self, sample: Sample) -> Array:
        blueprint = self._network.blueprint
        if isinstance(sample, str | PathLike):
            if blueprint.preprocessing:
                return blueprint.preprocessing.decode(Path(sample))
        elif blueprint.preprocessing is None and np.shape(sample) == (blueprint.vector_size,):
            return np.asarray(sample, np.float32)
        wanted = (
            "an image file" if blueprint.preprocessing else f"a vector of {blueprint.vector_size} features, from Python"
        )
        raise UserError(f"This model takes {wanted}.")

    def _given(self, corrections: Mapping[str, object]) -> Tensor:
        """[K] the expert's values, NaN where there is none."""
        position = {fold(name): j for j, name in enumerate(self.concept_names)}
        values = torch.full((len(position),), math.nan)
        for name, value in corrections.items():
            if fold(name) not in position:
                raise unknown("concept", name, self.concept_names)
            values[position[fold(name)]] = _parse(self._model.problem.concepts[position[fold(name)]], str(value))
        return values.to(self._device)

    @torch.no_grad()
    def _predict(self, loaded: list[Array], given: Tensor) -> list[Prediction]:
        network, model, columns = self._network, self._model, self._model.columns
        inputs = torch.from_numpy(np.stack(loaded)).to(self._device)
        if self._frozen and network.blueprint.preprocessing:
            with autocast(self._device, network.blueprint.precision):
                inputs = self._frozen(network.blueprint.preprocessing(inputs))[0].float()
        state = model.encode(network.features(inputs if network.preprocessing else network.standardise(inputs))[0])

        correction = Correction(*columns.encode(given.expand(len(state), -1)))
        fixed = (~given.isnan()).tolist()
        rule = (self.description["stopping_rule"] or {"stages": []})["stages"]
        top, prefix = model.levels[-1], [*fixed, False].index(False)
        stage = next((stage for stage in reversed(rule) if stage["checked"] <= prefix), None)
        # A matched head can't see a correction beyond its prefix, so it answers only if there is none.
        exact = stage is not None and stage["checked"] == sum(fixed)
        level = stage["head"] if stage and exact else top
        until = next((later["checked"] for later in rule if later["checked"] > prefix), top)
        pending = tuple(name for name, done in zip(self.concept_names[:until], fixed, strict=False) if not done)

        output = model.predict(state, correction, level)
        probabilities = corrected(model.concept_probabilities(state), correction)
        values, confidence = columns.decode(probabilities).tolist(), columns.confidence(probabilities).tolist()
        mean, scale = network.target_scale.tolist()
        shares = model.contributions(state, correction, level)
        if shares is not None:
            shares = shares.new_zeros(len(state), top).index_add_(1, columns.owner, shares * scale)

        predictions = []
        for i, row in enumerate(output):
            readings = tuple(
                ConceptReading(
                    concept.name,
                    _shown(concept, values[i][j]),
                    None if concept.kind == "continuous" else confidence[i][j],
                    None if shares is None else shares[i, j].item(),
                    fixed[j],
                )
                for j, concept in enumerate(model.problem.concepts)
            )
            if model.is_classifier:
                probability, label = row.softmax(0).max().item(), model.problem.target.values[int(row.argmax())]
                settled = stage is not None and probability >= stage["threshold"]
                predictions.append(Prediction(label, probability, level, readings, () if settled else pending))
            else:
                predictions.append(Prediction(row.item() * scale + mean, None, level, readings, pending))
        return predictions


def _parse(concept: Variable, text: str) -> float:
    if concept.kind == "categorical":
        if fold(text) not in (values := [fold(value) for value in concept.values]):
            raise unknown(f"value of {concept.name}:", text, concept.values)
        return values.index(fold(text))
    try:
        value = truth_value(text) if concept.kind == "binary" else float(text)
    except ValueError:
        value = None
    if value is None or not math.isfinite(value):
        raise UserError(
            f"{concept.name} takes {'yes or no' if concept.kind == 'binary' else 'a number'}, not '{text}'."
        )
    return value


def _shown(concept: Variable, value: float) -> bool | str | float:
    return (
        concept.values[int(value)]
        if concept.kind == "categorical"
        else bool(value)
        if concept.kind == "binary"
        else value
    )
