"""Using an exported model: predictions, their concepts, and an expert's corrections."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from cbmcore.base.arrays import Array
from cbmcore.base.device import best_device
from cbmcore.base.errors import UserError, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.inputs import open_image
from cbmcore.data.tokens import trimmed
from cbmcore.data.words import first_match, fold, truth_value
from cbmcore.evaluation.correcting.situation import Situation
from cbmcore.exporting.asking import next_concept, situation_of
from cbmcore.exporting.deployed import Deployed
from cbmcore.exporting.exporter import Export
from cbmcore.exporting.prediction import ConceptReading, Explanation, Prediction
from cbmcore.models.protocol import Correction

Sample = str | PathLike[str] | Sequence[float] | Array
_BATCH = 16


@dataclass(frozen=True)
class Encoded:
    """A sample that has passed the backbone. It stands for that sample in any method, which is then fast."""

    state: Tensor
    is_unfamiliar: bool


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
        self.deployed = Deployed(export, self._device)
        self._model, blueprint = self.deployed.network.model, self.deployed.blueprint
        self._tokeniser = blueprint.pipeline.tokeniser(export.tokeniser) if blueprint.reads == "text" else None
        self.reads = blueprint.reads
        """`images`, `text` or `features`."""
        rule = self.description["stopping_rule"]
        self._stages = [_Stage(**stage) for stage in rule["stages"]] if rule else []
        self._interview = self.description["interview"]
        self.concept_names = tuple(concept.name for concept in blueprint.concepts)
        self.no_corrections = self._model.no_concepts
        """If it takes no corrections, why."""
        self.seen_hashes = export.tensors["seen"].numpy() if "seen" in export.tensors else None
        """Of the inputs that it was trained or tuned on."""

    def predict(self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None) -> Prediction:
        """With a whole prefix of concepts corrected, the head matched to it answers; otherwise the largest does.

        Args:
            sample: An image file, a text or a feature vector, as the model was trained on.
            corrections: An expert's values, by concept name.
        """
        return self._predict([self.encode(sample)], [self._given(corrections or {})])[0]

    def encode(self, sample: Sample | Encoded) -> Encoded:
        """Pass a sample through the backbone once, to try many corrections on it.

        Args:
            sample: As in `predict`.
        """
        return sample if isinstance(sample, Encoded) else self.encode_prepared([self.prepare(sample)])[0]

    @torch.no_grad()
    def explain(self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None) -> Explanation:
        """The concepts for and against the answer, and the one further correction that would most change it.

        Args:
            sample: As in `predict`.
            corrections: As in `predict`.
        """
        encoded, corrections = self.encode(sample), dict(corrections or {})
        prediction, values = self.predict(encoded, corrections), self._given(corrections)[None]
        situation = situation_of(self._model, encoded.state[None], values)
        pivot = {} if self.no_corrections else self._pivot(situation, prediction)
        for_it = [concept for concept in prediction.by_influence() if (concept.contribution or 0) > 0]
        against = [concept for concept in prediction.by_influence() if (concept.contribution or 0) < 0]
        return Explanation(prediction, for_it, against, pivot, self.predict(encoded, corrections | pivot))

    def _pivot(self, situation: Situation, prediction: Prediction) -> dict[str, bool | str | float]:
        """A continuous concept is tried two standard deviations either side of its mean."""
        model, columns = self._model, self._model.columns
        firsts, sizes = columns.offsets[:-1], [max(concept.width, 2) for concept in columns.concepts]
        best: tuple[float, dict[str, bool | str | float]] = (-math.inf, {})
        for value in range(max(sizes)):
            tried = torch.where(columns.continuous, columns.mean + (4 * value - 2) * columns.std, value)[firsts]
            is_open = situation.values[0].isnan() & (tried.new_tensor(sizes) > value)
            outputs = situation.outputs_if_each(torch.where(is_open, tried, torch.nan)[None])[0]
            if model.is_classifier:
                changes = -outputs.log_softmax(1)[:, model.problem.target.values.index(str(prediction.guess))]
            else:
                changes = (outputs - situation.output())[:, 0].abs()
            change, j = changes.masked_fill(~is_open, -math.inf).max(0)
            if change > best[0]:
                best = change.item(), {columns.concepts[j].name: _value_of(columns.concepts[j], tried[j].item())}
        return best[1]

    @torch.no_grad()
    def next_question(
        self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None, skipped: Collection[str] = ()
    ) -> str | None:
        """The concept to ask for next, by the model's best policy on validation. None once it is sure enough.

        Args:
            sample: As in `predict`.
            corrections: The answers so far.
            skipped: The concepts that the expert couldn't tell.
        """
        encoded, values = self.encode(sample), self._given(corrections or {})[None]
        is_asked = ~values.isnan() | values.new_tensor([name in skipped for name in self.concept_names]).bool()
        situation = situation_of(self._model, encoded.state[None], values)
        if self.no_corrections or is_asked.all() or self.is_sure(encoded, corrections):
            return None
        return self.concept_names[
            next_concept(self._interview["policy"] if self._interview else "prefix", situation, is_asked)
        ]

    @torch.no_grad()
    def is_sure(self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None) -> bool:
        """Whether the stopping rule is met, and the answer's probability is at least the rule's target accuracy.

        Args:
            sample: As in `predict`.
            corrections: The answers so far.
        """
        encoded, rule = self.encode(sample), self.description["stopping_rule"]
        prediction = self.predict(encoded, corrections)
        if not rule or prediction.probability is None or prediction.probability < rule["target_accuracy"]:
            return False
        if not self._interview:
            return not prediction.check_next
        output = situation_of(self._model, encoded.state[None], self._given(corrections or {})[None]).output()
        return output.softmax(1).max().item() >= self._interview["confidence"]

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
                    loaded.append(self.prepare(sample))
                    given.append(values)
                except UserError as error:
                    errors[position] = error
            predictions = iter(self._predict(self.encode_prepared(loaded), given) if loaded else [])
            for position, (sample, _) in enumerate(batch):
                yield sample, errors[position] if position in errors else next(predictions)

    def prepare(self, sample: Sample) -> Array:
        """A sample as `model.onnx` takes it: its pixels, its token ids or its features.

        Args:
            sample: As in `predict`.
        """
        blueprint = self.deployed.blueprint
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
        if corrections and self.no_corrections:
            raise UserError(f"This model takes no corrections: {self.no_corrections}.")
        position = {fold(name): j for j, name in enumerate(self.concept_names)}
        values = torch.full((len(self.concept_names),), math.nan)
        for name, value in corrections.items():
            if fold(name) not in position:
                raise unknown("concept", name, self.concept_names)
            j = position[fold(name)]
            values[j] = _parse(self._model.problem.concepts[j], str(value))
        return values.to(self._device)

    @torch.no_grad()
    def encode_prepared(self, prepared: list[Array]) -> list[Encoded]:
        inputs = torch.from_numpy(trimmed(np.stack(prepared)) if self.reads == "text" else np.stack(prepared))
        states, is_unfamiliar = self.deployed.encode(inputs.to(self._device))
        return list(map(Encoded, states, is_unfamiliar.tolist()))

    def _progress(self, is_corrected: list[bool]) -> _Progress:
        top = self._model.levels[-1]
        if self.no_corrections:
            return _Progress(top, math.inf, ())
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
    def _predict(self, encoded: list[Encoded], given: list[Tensor]) -> list[Prediction]:
        state, values = torch.stack([sample.state for sample in encoded]), torch.stack(given)
        masks = [tuple(mask) for mask in (~values.isnan()).tolist()]
        predictions: dict[int, Prediction] = {}
        for mask in set(masks):  # Which concepts are corrected decides which head answers.
            rows = [row for row, other in enumerate(masks) if other == mask]
            predictions |= dict(zip(rows, self._answers(state[rows], values[rows], list(mask)), strict=True))
        doubted: dict[str, Any] = {"label": None, "probability": None, "unfamiliar": True}
        return [
            replace(predictions[i], **doubted) if e.is_unfamiliar else predictions[i] for i, e in enumerate(encoded)
        ]

    def _answers(self, state: Tensor, values: Tensor, is_corrected: list[bool]) -> Iterator[Prediction]:
        model, progress = self._model, self._progress(is_corrected)
        correction, level = Correction(*model.columns.encode(values)), progress.level
        outputs = model.predict(state, correction, level)
        if not model.is_classifier:
            readings = self._readings(state, correction, level, is_corrected, torch.ones_like(outputs))
            for number, concepts in zip(self.deployed.numbers(outputs)[:, 0].tolist(), readings, strict=True):
                yield Prediction(number, None, level, concepts, progress.pending, guess=number)
            return

        labels, (confidence, likeliest) = self.deployed.labels(outputs), outputs.softmax(1).max(1)
        # Of two classes, what speaks for the likelier one speaks against the other.
        readings = self._readings(
            state, correction, level, is_corrected, torch.where(labels == likeliest, 1, -1)[:, None]
        )
        threshold, pending = progress.threshold, [progress.pending] * len(state)
        if model.offers("answer_chances") and not all(is_corrected):
            asked = next_concept("information", situation_of(model, state, values), ~values.isnan())
            threshold, pending = self._interview["confidence"], [(self.concept_names[j],) for j in asked]
        is_sure, names = (confidence >= threshold) & (labels == likeliest), model.problem.target.values
        for row, (chances, concepts) in enumerate(
            zip(self.deployed.probabilities(outputs, level), readings, strict=True)
        ):
            label, of_classes = names[labels[row]], dict(zip(names, chances.tolist(), strict=True))
            check_next = () if is_sure[row] else pending[row]
            yield Prediction(
                label, of_classes[label], level, concepts, check_next, guess=label, probabilities=of_classes
            )

    def _readings(
        self, state: Tensor, correction: Correction, level: int, is_corrected: list[bool], signs: Tensor
    ) -> Iterator[tuple[ConceptReading, ...]]:
        model, columns = self._model, self._model.columns
        probabilities = model.probabilities_after(state, correction)
        values, confidence = columns.decode(probabilities).tolist(), columns.confidence(probabilities).tolist()
        contributions = None
        if (per_column := model.contributions(state, correction, level)) is not None:
            per_concept = per_column.new_zeros(len(state), len(self.concept_names))
            contributions = per_concept.index_add_(
                1, columns.owner, signs * per_column * self.deployed.network.target_scale[1]
            ).tolist()
        for i in range(len(state)):
            yield tuple(
                ConceptReading(
                    name=concept.name,
                    value=_value_of(concept, values[i][j]),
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


def _value_of(concept: Variable, value: float) -> bool | str | float:
    if concept.kind == "categorical":
        return concept.values[int(value)]
    return bool(value) if concept.kind == "binary" else value
