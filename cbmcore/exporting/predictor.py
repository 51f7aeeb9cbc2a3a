"""Using an exported model: predictions, their concepts, and an expert's corrections."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from cbmcore.config.errors import UserError
from cbmcore.exporting.deployed import Deployed
from cbmcore.exporting.exporter import Export
from cbmcore.exporting.inference import Encoded, most_decisive_answer, predict_batch
from cbmcore.exporting.maps import ConceptMap, concept_maps, why_no_maps
from cbmcore.exporting.prediction import Explanation, Prediction
from cbmcore.exporting.preparation import PreparedSample, Preparer, Sample, as_batch, parse_answers, place_of
from cbmcore.runtime.device import best_device

_BATCH = 16
_MAPPED = 4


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
        blueprint = self.deployed.blueprint
        self.preparer = Preparer(blueprint, export.tokeniser)
        self.reads = blueprint.reads
        """`images`, `text`, `features` or `several`."""
        self.concept_names = tuple(concept.name for concept in blueprint.concepts)
        self.no_corrections = "" if self.description["answers"] else self.deployed.network.model.no_concepts
        """If it takes no corrections, why."""
        self.seen_hashes = export.tensors["seen"].numpy() if "seen" in export.tensors else None
        """The hashes of the inputs that it was trained or tuned on."""
        self.seen_subjects = export.tensors["seen_subjects"].numpy() if "seen_subjects" in export.tensors else None
        """The hashes of their subjects' names, if they had any."""

    def predict(self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None) -> Prediction:
        """Predict one sample. A person's answers are weighed, unless the model was exported with `trust="full"`.

        Args:
            sample: An image file, a text or a feature vector, as the model was trained on. Several
                inputs are a mapping by their columns' names, with any vector under "features".
            corrections: An expert's values, by concept name. A binary one may be "probably yes" or "probably no".
        """
        encoded = self.encode(sample)
        return predict_batch(self.deployed, [encoded], self._parse_answers(corrections or {})[None])[0]

    def encode(self, sample: Sample | Encoded) -> Encoded:
        """Pass a sample through the backbone once, to try many corrections on it.

        Args:
            sample: As in `predict`.
        """
        return sample if isinstance(sample, Encoded) else self.encode_prepared([self.prepare(sample)], [sample])[0]

    def is_cut(self, sample: Sample) -> bool:
        """Return whether a sample is a text of which the model reads only the start.

        Args:
            sample: As in `predict`.
        """
        return self.preparer.is_cut(sample)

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
        decisive = {}
        if not self.no_corrections:
            decisive = most_decisive_answer(self.deployed, encoded, self._parse_answers(corrections)[None], prediction)
        supporting = [concept for concept in prediction.by_influence() if (concept.contribution or 0) > 0]
        opposing = [concept for concept in prediction.by_influence() if (concept.contribution or 0) < 0]
        return Explanation(prediction, supporting, opposing, decisive, self.predict(encoded, corrections | decisive))

    def next_question(
        self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None, skipped: Collection[str] = ()
    ) -> str | None:
        """The concept to ask for next. None for an unfamiliar sample, once it is sure, or if no question would help.

        Args:
            sample: As in `predict`.
            corrections: The answers so far.
            skipped: The concepts that the expert couldn't tell.
        """
        encoded = self.encode(sample)
        prediction = self.predict(encoded, corrections)
        if prediction.is_sure or prediction.unfamiliar:
            return None
        return self.question_after(encoded, corrections or {}, skipped)

    @torch.no_grad()
    def question_after(
        self, sample: Encoded, corrections: Mapping[str, object], skipped: Collection[str]
    ) -> str | None:
        answers = self._parse_answers(corrections)[None]
        is_asked = ~answers.isnan() | answers.new_tensor([name in skipped for name in self.concept_names]).bool()
        if self.no_corrections or is_asked.all():
            return None
        asked = self.deployed.answering.next_concepts(sample.state[None], answers, is_asked)
        return None if asked is None else self.concept_names[asked]

    def is_sure(self, sample: Sample | Encoded, corrections: Mapping[str, object] | None = None) -> bool:
        """Whether the stopping rule is met, and the answer's probability is at least the rule's target accuracy.

        Args:
            sample: As in `predict`.
            corrections: The answers so far.
        """
        return self.predict(sample, corrections).is_sure

    def maps(self, sample: Sample, concepts: Iterable[str] | None = None) -> list[ConceptMap]:
        """Find where in an image the model sees some concepts. A case with several views gets a map of each.

        Each result has the `concept`, its `heat` as an array, and a method `png`. Every map is tested on its own image,
        and its `heat` is None if it fails.

        Args:
            sample: As in `predict`.
            concepts: Their names. Default: the four that bear most on the answer.
        """
        prepared = self.prepare(sample)
        if concepts is None:
            prediction = self.predict(self.encode_prepared([prepared], [sample])[0])
            concepts = [concept.name for concept in prediction.by_influence()[:_MAPPED]]
        return self.maps_of_prepared(prepared, concepts)

    def maps_of_prepared(self, prepared: PreparedSample, concepts: Iterable[str]) -> list[ConceptMap]:
        reason = why_no_maps(self.deployed)
        if reason:
            raise UserError(f"This model has no maps: {reason}.")
        places = [place_of(name, self.deployed.blueprint.concepts) for name in concepts]
        return list(concept_maps(self.deployed, as_batch([prepared], self._device), places)) if places else []

    def predict_many(
        self, samples: Iterable[Sample], corrections: Mapping[str, object] | None = None
    ) -> Iterator[tuple[Sample, Prediction | UserError]]:
        """Predict many samples, in small batches. A sample that can't be read is paired with its error.

        Args:
            samples: Each as in `predict`.
            corrections: They apply to every sample.
        """
        self._parse_answers(corrections or {})  # A mistake in them is no fault of a sample.
        return self.predict_each((sample, corrections or {}) for sample in samples)

    def predict_each(
        self, cases: Iterable[tuple[Sample, Mapping[str, object]]]
    ) -> Iterator[tuple[Sample, Prediction | UserError]]:
        """Predict samples that each come with corrections of their own, as `predict_many` does.

        Args:
            cases: Pairs of a sample and its corrections.
        """
        remaining = iter(cases)
        while True:
            batch = list(islice(remaining, _BATCH))
            if not batch:
                return
            samples = [sample for sample, _ in batch]
            yield from zip(samples, self._predict_or_refuse(batch), strict=True)

    def _predict_or_refuse(self, cases: list[tuple[Sample, Mapping[str, object]]]) -> list[Prediction | UserError]:
        outcomes: dict[int, Prediction | UserError] = {}
        prepared = {}
        answers = {}
        for row, (sample, corrections) in enumerate(cases):
            try:
                answers[row] = self._parse_answers(corrections)
                prepared[row] = self.prepare(sample)
            except UserError as error:
                outcomes[row] = error
        if prepared:
            encoded = self.encode_prepared(list(prepared.values()), [cases[row][0] for row in prepared])
            predictions = predict_batch(self.deployed, encoded, torch.stack([answers[row] for row in prepared]))
            outcomes.update(zip(prepared, predictions, strict=True))
        return [outcomes[row] for row in range(len(cases))]

    def prepare(self, sample: Sample) -> PreparedSample:
        """Return a sample as `model.onnx` takes it: its pixels, its token ids or its features, or several by name.

        Args:
            sample: As in `predict`.
        """
        return self.preparer(sample)

    def _parse_answers(self, corrections: Mapping[str, object]) -> Tensor:
        """Return [K] the person's answers, with NaN where there is none."""
        if corrections and self.no_corrections:
            raise UserError(f"This model takes no corrections: {self.no_corrections}.")
        may_hedge = bool(self.description["answers"])
        return parse_answers(corrections, self.deployed.blueprint.concepts, may_hedge).to(self._device)

    @torch.no_grad()
    def encode_prepared(self, prepared: list[PreparedSample], samples: list[Sample]) -> list[Encoded]:
        states, is_unfamiliar = self.deployed.encode(as_batch(prepared, self._device))
        return list(map(Encoded, states, is_unfamiliar.tolist(), map(self.is_cut, samples)))
