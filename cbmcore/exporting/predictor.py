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
from cbmcore.data.inputs import open_image
from cbmcore.data.tokens import trimmed
from cbmcore.data.words import first_match, fold, truth_value
from cbmcore.evaluation.correcting.information import Interview
from cbmcore.evaluation.correcting.situation import Situation
from cbmcore.evaluation.metrics.operating_point import margins
from cbmcore.exporting.exporter import Export
from cbmcore.models.protocol import Correction
from cbmcore.training.config import within
from cbmcore.training.network import Blueprint, Network

Sample = str | PathLike[str] | Sequence[float] | Array
_BATCH = 16


@dataclass(frozen=True)
class ConceptReading:
    """What a prediction says of one concept."""

    name: str
    value: bool | str | float
    confidence: float | None
    """The probability of that value; None for a continuous concept."""
    contribution: float | None
    """What it adds to the predicted class's logit, against the mean class, or to a continuous prediction."""
    corrected: bool


@dataclass(frozen=True)
class Prediction:
    """What `Predictor.predict` says of one sample."""

    label: str | float
    """The likeliest class, or a number. Of two classes it is the one that the export's operating point gives."""
    probability: float | None
    """Of that class."""
    level: int
    """The head that answered."""
    concepts: tuple[ConceptReading, ...]
    check_next: tuple[str, ...]
    """The concepts to check before trusting the answer. Empty once the stopping rule is met."""

    def by_influence(self) -> list[ConceptReading]:
        """Its concepts, those with the largest contribution either way first."""
        return sorted(self.concepts, key=lambda concept: -abs(concept.contribution or 0))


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

    Examples:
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
        if blueprint.backbone.frozen and blueprint.reads != "features":
            self._frozen = blueprint.pipeline.build(load_weights=False)
            self._frozen.to(self._device).eval().load_state_dict(within(export.tensors, "frozen"))
        self._tokeniser = blueprint.pipeline.tokeniser(export.tokeniser) if blueprint.reads == "text" else None
        self.reads = blueprint.reads
        """`images`, `text` or `features`."""
        rule = self.description["stopping_rule"]
        self._stages = [_Stage(**stage) for stage in rule["stages"]] if rule else []
        self._stopping_confidence = rule.get("confidence") if rule else None
        self._model = self._network.model
        self.concept_names = tuple(concept.name for concept in blueprint.concepts)

    def predict(self, sample: Sample, corrections: Mapping[str, object] | None = None) -> Prediction:
        """With a whole prefix of concepts corrected, the head matched to it answers; otherwise the largest does.

        Args:
            sample: An image file, a text or a feature vector, as the model was trained on.
            corrections: An expert's values, by concept name.
        """
        return self._predict([self._load(sample)], [self._given(corrections or {})])[0]

    def predict_many(
        self, samples: Iterable[Sample], corrections: Mapping[str, object] | None = None
    ) -> Iterator[tuple[Sample, Prediction | UserError]]:
        """Streams in small batches. A sample that can't be read is paired with its error.

        Args:
            samples: Each as in `predict`.
            corrections: They apply to every sample.
        """
        self._given(corrections or {})  # A mistake in them is no fault of a sample.
        return self.predict_each((sample, corrections or {}) for sample in samples)

    def predict_each(
        self, cases: Iterable[tuple[Sample, Mapping[str, object]]]
    ) -> Iterator[tuple[Sample, Prediction | UserError]]:
        """The same, for samples that each come with corrections of their own.

        Args:
            cases: Pairs of a sample and its corrections.
        """
        remaining = iter(cases)
        while batch := list(islice(remaining, _BATCH)):
            loaded, given, errors = [], [], {}
            for position, (sample, corrections) in enumerate(batch):
                try:
                    values = self._given(corrections)
                    loaded.append(self._load(sample))
                    given.append(values)
                except UserError as error:
                    errors[position] = error
            predictions = iter(self._predict(loaded, given) if loaded else [])
            for position, (sample, _) in enumerate(batch):
                yield sample, errors[position] if position in errors else next(predictions)

    def _load(self, sample: Sample) -> Array:
        blueprint = self._network.blueprint
        if blueprint.preprocessing:
            if not isinstance(sample, str | PathLike):
                raise UserError("This model takes an image file.")
            return blueprint.preprocessing.decode(open_image(Path(sample), blueprint.preprocessing.decoding))
        if self._tokeniser:
            if not isinstance(sample, str) or not sample.strip():
                raise UserError("This model takes a text.")
            return self._tokeniser([sample], self._tokeniser.max_tokens)[0]
        if isinstance(sample, str | PathLike) or np.shape(sample) != (blueprint.vector_size,):
            raise UserError(f"This model takes a vector of {blueprint.vector_size} features, or a table of them.")
        values = np.asarray(sample, float)
        is_gap = np.isnan(values) & np.isin(np.arange(len(values)), blueprint.gaps)
        if (bad := np.flatnonzero(~np.isfinite(values) & ~is_gap)).size:
            name = f"'{blueprint.input_names[bad[0]]}'" if blueprint.input_names else f"Feature {bad[0]}"
            is_empty = np.isnan(values[bad[0]])
            raise UserError(
                f"{name} {'is empty, as it never was in training' if is_empty else 'is no plain number or known word'}."
            )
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
        inputs = torch.from_numpy(trimmed(np.stack(loaded)) if self.reads == "text" else np.stack(loaded))
        inputs = inputs.to(self._device)
        if self._frozen:
            with autocast(self._device, blueprint.precision):
                inputs = self._frozen(blueprint.preprocessing(inputs) if blueprint.preprocessing else inputs)[0].float()
        if blueprint.vector_size:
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
    def _predict(self, loaded: list[Array], given: list[Tensor]) -> list[Prediction]:
        state, values = self._state(loaded), torch.stack(given)
        masks = [tuple(mask) for mask in (~values.isnan()).tolist()]
        predictions: dict[int, Prediction] = {}
        for mask in set(masks):  # Which concepts are corrected decides which head answers.
            rows = [row for row, other in enumerate(masks) if other == mask]
            predictions |= dict(zip(rows, self._answers(state[rows], values[rows], list(mask)), strict=True))
        return [predictions[row] for row in range(len(masks))]

    def _answers(self, state: Tensor, values: Tensor, is_corrected: list[bool]) -> list[Prediction]:
        model = self._model
        correction = Correction(*model.columns.encode(values))
        progress = self._progress(is_corrected)
        outputs = model.predict(state, correction, progress.level)
        readings = self._readings(state, correction, progress.level, is_corrected)
        mean, scale = self._network.target_scale.tolist()

        if not model.is_classifier:
            numbers = (outputs[:, 0] * scale + mean).tolist()
            pairs = zip(numbers, readings, strict=True)
            return [Prediction(number, None, progress.level, concepts, progress.pending) for number, concepts in pairs]
        predictions, enough = [], self._stopping_confidence
        questions = [progress.pending] * len(state) if enough is None else self._next_questions(state, values)
        for chances, label, concepts, pending in zip(
            outputs.softmax(1), self._labels(outputs), readings, questions, strict=True
        ):
            is_sure = chances.max() >= (progress.threshold if enough is None else enough) and label == chances.argmax()
            name, check_next = model.problem.target.values[label], () if is_sure else pending
            predictions.append(Prediction(name, chances[label].item(), progress.level, concepts, check_next))
        return predictions

    def _labels(self, outputs: Tensor) -> list[int]:
        """The likeliest class, or of two classes the one that the operating point gives."""
        if not (point := self.description["operating_point"]):
            return outputs.argmax(1).tolist()
        positive = self._model.problem.target.values.index(point["positive"])
        return torch.where(margins(outputs, positive) > point["log_odds"], positive, 1 - positive).tolist()

    def _next_questions(self, state: Tensor, values: Tensor) -> list[tuple[str, ...]]:
        """For each sample, the concept that the policy `information` would ask for."""
        units, is_told = torch.arange(values.shape[1], device=values.device), ~values.isnan()
        situation = Situation(self._model, state, values, units, torch.Generator())
        best = Interview(situation)(situation, is_told).masked_fill(is_told, -math.inf).argmax(1).tolist()
        return [() if told.all() else (self.concept_names[j],) for j, told in zip(best, is_told, strict=True)]

    def _readings(
        self, state: Tensor, correction: Correction, level: int, is_corrected: list[bool]
    ) -> Iterator[tuple[ConceptReading, ...]]:
        model, columns = self._model, self._model.columns
        probabilities = model.probabilities_after(state, correction)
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
        match = first_match(text, list(concept.values))
        if match is None:
            raise unknown(f"value of {concept.name}:", text, concept.values)
        return concept.values.index(match)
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
