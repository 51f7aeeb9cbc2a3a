"""Using an exported model: predictions, their concepts, and an expert's corrections."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from cbmcore.config.errors import UserError, unknown
from cbmcore.data.dataset import Variable
from cbmcore.data.images.inputs import Region, open_image
from cbmcore.data.recoding import code_of
from cbmcore.data.texts.tokens import trimmed
from cbmcore.data.words import fold
from cbmcore.exporting.deployed import Deployed
from cbmcore.exporting.exporter import Export
from cbmcore.exporting.prediction import ConceptReading, Explanation, Prediction, Threshold
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.device import best_device

Sample = str | PathLike[str] | Region | Sequence[float] | Array
_BATCH = 16


@dataclass(frozen=True)
class Encoded:
    """A sample that has passed the backbone. It stands for that sample in any method, which is then fast."""

    state: Tensor
    is_unfamiliar: bool
    is_cut: bool = False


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
        self._answering = self.deployed.answering
        self.concept_names = tuple(concept.name for concept in blueprint.concepts)
        self.no_corrections = "" if self.description["answers"] else self._model.no_concepts
        """If it takes no corrections, why."""
        self.seen_hashes = export.tensors["seen"].numpy() if "seen" in export.tensors else None
        """Of the inputs that it was trained or tuned on."""
        self.seen_subjects = export.tensors["seen_subjects"].numpy() if "seen_subjects" in export.tensors else None
        """The same of their subjects' names, if they had any."""

    def predict(self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None) -> Prediction:
        """Predict one sample. A person's answers are weighed, unless the model was exported with `trust="full"`.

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
        return sample if isinstance(sample, Encoded) else self._encode_all([sample], [self.prepare(sample)])[0]

    def _encode_all(self, samples: list[Sample], prepared: list[Array]) -> list[Encoded]:
        pairs = zip(samples, self.encode_prepared(prepared), strict=True)
        return [replace(encoded, is_cut=self.is_cut(sample)) for sample, encoded in pairs]

    def is_cut(self, sample: Sample) -> bool:
        """Whether it is a text of which the model reads only the start.

        Args:
            sample: As in `predict`.
        """
        return self._tokeniser is not None and isinstance(sample, str) and self._tokeniser.is_cut(sample)

    @torch.no_grad()
    def explain(self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None) -> Explanation:
        """The concepts for and against the answer, and the one further correction that would most change it.

        Args:
            sample: As in `predict`.
            corrections: As in `predict`.
        """
        encoded = self.encode(sample)
        corrections = dict(corrections or {})
        prediction = self.predict(encoded, corrections)
        pivot = (
            {} if self.no_corrections else self._pivot(encoded.state[None], self._given(corrections)[None], prediction)
        )
        for_it = [concept for concept in prediction.by_influence() if (concept.contribution or 0) > 0]
        against = [concept for concept in prediction.by_influence() if (concept.contribution or 0) < 0]
        return Explanation(prediction, for_it, against, pivot, self.predict(encoded, corrections | pivot))

    def _pivot(self, state: Tensor, answers: Tensor, prediction: Prediction) -> dict[str, bool | str | float]:
        """Find the one answer, other than a concept's present value, that would most change the prediction.

        A continuous concept is tried two standard deviations either side of its mean.
        """
        model = self._model
        columns = self._model.columns
        firsts = columns.offsets[:-1]
        sizes = [max(concept.width, 2) for concept in columns.concepts]
        present = columns.decode(self._answering.concept_probabilities(state, answers))[0]
        best: tuple[float, dict[str, bool | str | float]] = (-math.inf, {})
        for value in range(max(sizes)):
            tried = torch.where(columns.continuous, columns.mean + (4 * value - 2) * columns.std, value)[firsts]
            is_open = answers[0].isnan() & (tried.new_tensor(sizes) > value) & (tried != present)
            outputs = self._answering.outputs_if_each(state, answers, torch.where(is_open, tried, torch.nan)[None])[0]
            if model.is_classifier:
                changes = -outputs.log_softmax(1)[:, model.problem.target.values.index(str(prediction.guess))]
            else:
                changes = (outputs - self._answering.output(state, answers))[:, 0].abs()
            change, j = changes.masked_fill(~is_open, -math.inf).max(0)
            if change > best[0]:
                best = change.item(), {columns.concepts[j].name: _value_of(columns.concepts[j], tried[j].item())}
        return best[1]

    @torch.no_grad()
    def next_question(
        self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None, skipped: Collection[str] = ()
    ) -> str | None:
        """The concept to ask for next. None once it is sure enough, or no question is left that would help.

        Args:
            sample: As in `predict`.
            corrections: The answers so far.
            skipped: The concepts that the expert couldn't tell.
        """
        encoded = self.encode(sample)
        answers = self._given(corrections or {})[None]
        is_asked = ~answers.isnan() | answers.new_tensor([name in skipped for name in self.concept_names]).bool()
        if self.no_corrections or is_asked.all() or self.is_sure(encoded, corrections):
            return None
        asked = self._answering.next_concepts(encoded.state[None], answers, is_asked)
        return None if asked is None else self.concept_names[asked]

    def is_sure(self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None) -> bool:
        """Whether the stopping rule is met, and the answer's probability is at least the rule's target accuracy.

        Args:
            sample: As in `predict`.
            corrections: The answers so far.
        """
        return self.predict(sample, corrections).is_sure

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
            loaded = []
            given = []
            errors = {}
            for position, (sample, corrections) in enumerate(batch):
                try:
                    values = self._given(corrections)
                    loaded.append(self.prepare(sample))
                    given.append(values)
                except UserError as error:
                    errors[position] = error
            readable = [sample for position, (sample, _) in enumerate(batch) if position not in errors]
            predictions = iter(self._predict(self._encode_all(readable, loaded), given) if loaded else [])
            for position, (sample, _) in enumerate(batch):
                yield sample, errors[position] if position in errors else next(predictions)

    def prepare(self, sample: Sample) -> Array:
        """A sample as `model.onnx` takes it: its pixels, its token ids or its features.

        Args:
            sample: As in `predict`.
        """
        blueprint = self.deployed.blueprint
        if blueprint.preprocessing:
            if not isinstance(sample, str | PathLike | Region):
                raise UserError("This model takes an image file.")
            file = sample if isinstance(sample, Region) else Path(sample)
            return blueprint.preprocessing.decode(open_image(file, blueprint.preprocessing.decoding))
        if self._tokeniser:
            if not isinstance(sample, str) or not sample.strip():
                raise UserError("This model takes a text.")
            if self._tokeniser.is_unread(sample):
                raise UserError("Most of this text is in letters that the model's encoder doesn't know.")
            return self._tokeniser([sample], self._tokeniser.max_tokens)[0]
        if isinstance(sample, str | PathLike | Region) or np.shape(sample) != (blueprint.vector_size,):
            raise UserError(f"This model takes a vector of {blueprint.vector_size} features, or a table of them.")
        values = np.asarray(sample, float)
        is_gap = np.isnan(values) & np.isin(np.arange(len(values)), blueprint.gaps)
        bad = np.flatnonzero(~np.isfinite(values) & ~is_gap)
        if bad.size:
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

    @torch.no_grad()
    def _predict(self, encoded: list[Encoded], given: list[Tensor]) -> list[Prediction]:
        state = torch.stack([sample.state for sample in encoded])
        values = torch.stack(given)
        masks = [tuple(mask) for mask in (~values.isnan()).tolist()]
        predictions: dict[int, Prediction] = {}
        for mask in set(masks):  # Which concepts are corrected decides which head answers.
            rows = [row for row, other in enumerate(masks) if other == mask]
            predictions |= dict(zip(rows, self._answers(state[rows], values[rows], list(mask)), strict=True))
        doubted: dict[str, Any] = {"label": None, "probability": None, "unfamiliar": True, "is_sure": False}
        return [
            replace(predictions[row], is_cut=sample.is_cut, **doubted if sample.is_unfamiliar else {})
            for row, sample in enumerate(encoded)
        ]

    def _answers(self, state: Tensor, answers: Tensor, is_answered: list[bool]) -> Iterator[Prediction]:
        level = self._answering.level(is_answered)
        outputs = self._answering.output(state, answers, level)
        decision = self.deployed.decision(outputs, answers, level)
        labels = decision.labels
        chances = decision.probabilities
        rule = self.deployed.rules.get(level)
        advice = self._answering.advice(state, answers, decision)
        readings = self._readings(state, answers, level, labels)
        names = self._model.problem.target.values
        for row, concepts in enumerate(readings):
            check_next = tuple(self.concept_names[j] for j in advice[row].check_next)
            if not self._model.is_classifier:
                number = self.deployed.numbers(outputs[row]).item()
                yield Prediction(number, None, level, concepts, check_next, guess=number)
                continue
            label = names[labels[row]]
            of_classes = dict(zip(names, chances[row].tolist(), strict=True))
            yield Prediction(
                label,
                of_classes[label],
                level,
                concepts,
                check_next,
                guess=label,
                probabilities=of_classes,
                is_sure=advice[row].is_sure,
                threshold=Threshold(names[rule.positive], rule.threshold_risk) if rule else None,
            )

    def _readings(
        self, state: Tensor, answers: Tensor, level: int, labels: Tensor
    ) -> Iterator[tuple[ConceptReading, ...]]:
        columns = self._model.columns
        unit = self.deployed.network.target_scale[1]
        probabilities = self._answering.concept_probabilities(state, answers)
        values = columns.decode(probabilities).tolist()
        confidence = columns.confidence(probabilities).tolist()
        contributions = (unit * self._answering.contributions(state, answers, level, labels)).tolist()
        is_answered = (~answers.isnan()).tolist()
        for i in range(len(state)):
            yield tuple(
                ConceptReading(
                    name=concept.name,
                    value=_value_of(concept, values[i][j]),
                    confidence=None if concept.kind == "continuous" else confidence[i][j],
                    contribution=None if math.isnan(contributions[i][j]) else contributions[i][j],
                    corrected=is_answered[i][j],
                    is_learnt=concept.name not in self.description["not_learnt"],
                )
                for j, concept in enumerate(columns.concepts)
            )


def _parse(concept: Variable, text: str) -> float:
    code = code_of(text, concept)
    if code is not None:
        return code
    if concept.kind == "categorical":
        raise unknown(f"value of {concept.name}:", text, concept.values)
    raise UserError(f"{concept.name} takes {'yes or no' if concept.kind == 'binary' else 'a number'}, not '{text}'.")


def _value_of(concept: Variable, value: float) -> bool | str | float:
    if concept.kind == "categorical":
        return concept.values[int(value)]
    return bool(value) if concept.kind == "binary" else value
