"""Scoring an export on new labelled data. Nothing is fitted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, some
from cbmcore.base.progress import progress
from cbmcore.built_in import SOURCES
from cbmcore.data.copies import first_copies, same_subjects
from cbmcore.data.dataset import TEST, Dataset
from cbmcore.data.image_checks import present
from cbmcore.data.inputs import ImageArray, ImageFiles, hashes_of, kind_of
from cbmcore.data.ratings import Ratings
from cbmcore.data.recoding import recoded
from cbmcore.data.source import DataSource
from cbmcore.data.table.description import SUFFIXES
from cbmcore.data.table.source import Table
from cbmcore.data.words import fold
from cbmcore.evaluation.experts.simulated import in_the_models_order
from cbmcore.evaluation.measurement import Measurement
from cbmcore.evaluation.metrics.imbalance import IMBALANCE
from cbmcore.evaluation.metrics.operating_point import binary_measurements, margins
from cbmcore.evaluation.metrics.task import LEVELS
from cbmcore.evaluation.part import Context
from cbmcore.exporting.cases import trained_of
from cbmcore.exporting.model_card import AS_FACTS
from cbmcore.exporting.predictor import Predictor, Sample
from cbmcore.models.parts.batch import Batch
from cbmcore.training.config import within
from cbmcore.training.observed import Observed

_BATCH = 32
_KEYS_OF_NEW_DATA = {"name", "group", "missing_images"}


@dataclass(frozen=True)
class EffectOfAnswers:
    """Whether each sample is right before and after its answers [N], or NaN where it has none."""

    before: Array
    after: Array
    """The mean over its raters, each answering alone."""


@dataclass(frozen=True)
class OutsideScores:
    """An export's metrics on new data."""

    dataset: Dataset
    """The rows that were scored, in the model's own terms."""
    measurements: dict[str, Measurement]
    unfamiliar: int
    """How many of those rows it would refuse. They are scored all the same, by its guess."""
    answers: EffectOfAnswers | None
    """None if the data has no answers, or the model takes none."""


def observe_outside_data(model: Predictor, path: Path, keys: Mapping[str, Any]) -> tuple[Observed, int]:
    """Encode the labelled rows that the model wasn't trained or tuned on. Also count the unfamiliar ones."""
    dataset = _unseen(model, _in_the_models_terms(model, _read(model, path, keys)))
    inputs, network = dataset.inputs, model.deployed.network
    assert not isinstance(inputs, ImageArray)
    samples: list[Sample] = list(inputs.samples() if isinstance(inputs, ImageFiles) else inputs.values)
    if cut := sum(map(model.is_cut, samples)):
        dataset = dataset.noting(f"{cut:,} of {len(samples):,} texts are too long for the encoder, and are cut.")
    starts = range(0, len(samples), _BATCH)
    batches = (
        list(map(model.prepare, samples[start : start + _BATCH])) for start in progress(starts, "Encoding", len(starts))
    )
    encoded = [sample for batch in batches for sample in model.encode_prepared(batch)]

    state = torch.stack([sample.state for sample in encoded])
    concepts, target = (
        torch.from_numpy(values).to(state.device) for values in (dataset.concept_values, dataset.labels)
    )
    if not dataset.is_classification:
        target = (target - network.target_scale[0]) / network.target_scale[1]
    order, truth = np.arange(len(dataset.concepts)), Batch(*network.model.columns.encode(concepts), target)
    seen = Observed(network, dataset, order, 0, "test", np.arange(len(dataset)), state, truth)
    return seen, sum(sample.is_unfamiliar for sample in encoded)


def peoples_answers(dataset: Dataset) -> Array:
    """Return [N, R, K] each rater's own answers. Without raters, the concept columns are one person's."""
    return dataset.ratings.concepts if dataset.ratings else dataset.concept_values[:, None]


def score_export(model: Predictor, path: Path, keys: Mapping[str, Any]) -> OutsideScores:
    seen, unfamiliar = observe_outside_data(model, path, keys)
    dataset, order, target = seen.dataset, seen.order, seen.truth.target
    found = [item for part in (LEVELS, IMBALANCE) for item in part.compute(seen, Context(lambda split: seen))]
    if point := model.description["operating_point"]:
        positive = dataset.target.values.index(point["positive"])
        found += binary_measurements(
            margins(seen.output(), positive), target == positive, point["log_odds"], len(order)
        )
    at_the_top = {
        m.metric: m for m in found if isinstance(m, Measurement) and m.level == len(order) and not np.isnan(m.value)
    }
    if model.description["answers"]:
        at_the_top = {name: measurement for name, measurement in at_the_top.items() if name not in AS_FACTS}
    return OutsideScores(dataset, at_the_top, unfamiliar, _effect_of_answers(model, seen))


def _effect_of_answers(model: Predictor, seen: Observed) -> EffectOfAnswers | None:
    if model.no_corrections or not seen.model.is_classifier or not seen.truth.known.any():
        return None
    deployed, answers = model.deployed, in_the_models_order(seen, peoples_answers(seen.dataset))

    def is_right(of_one_person: Tensor) -> Tensor:
        return (deployed.labels(seen.map(deployed.answering.output, of_one_person)) == seen.truth.target).double()

    has_answers = ~answers.isnan().all(2)
    by_person = torch.stack(list(map(is_right, answers.unbind(1))), 1)
    after = torch.where(has_answers, by_person, torch.nan).nanmean(1)
    before = torch.where(after.isnan(), torch.nan, is_right(torch.full_like(answers[:, 0], torch.nan)))
    return EffectOfAnswers(before.cpu().numpy(), after.cpu().numpy())


def _read(model: Predictor, path: Path, keys: Mapping[str, Any]) -> Dataset:
    """A table is read as the training table was, unless the keys or a description say otherwise."""
    name = keys.get("data.name", "table")
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a table, its description, or a built-in dataset's folder.")
    for key in within(keys, "data").keys() & DataSource.model_fields.keys() - _KEYS_OF_NEW_DATA:
        raise UserError(f"data.{key} is for training. A model reads and scores new data as it was trained to.")
    if name != "table":
        source = SOURCES[name].parse(within(keys, "data"))
        return present(source.read(path), source.is_built_in or source.common("missing_images") == "drop")
    blueprint = model.deployed.blueprint
    as_trained = (
        {} if path.suffix.lower() in SUFFIXES else {"target": blueprint.target.name, "decimal": blueprint.decimal}
    )
    table = Table.parse(as_trained | within(keys, "data"))
    return present(table.read(path, trained_of(model)), table.missing_images == "drop")


def _in_the_models_terms(model: Predictor, dataset: Dataset) -> Dataset:
    """With its features, concepts and classes, in its order. A concept that the data lacks is unknown."""
    blueprint, inputs = model.deployed.blueprint, dataset.inputs
    if kind_of(inputs) != model.reads or isinstance(inputs, ImageArray):
        raise UserError(f"The model reads {model.reads}, and this data has no column of those. Name it with --set.")
    if isinstance(inputs, ImageFiles) and blueprint.preprocessing:
        inputs = replace(inputs, decoding=blueprint.preprocessing.decoding)
    places = {fold(concept.name): j for j, concept in enumerate(dataset.concepts)}

    def in_its_codes(values: Array) -> Array:
        """From the data's concepts [..., K] to the model's."""
        columns = np.full((*values.shape[:-1], len(blueprint.concepts)), np.nan, np.float32)
        for place, concept in enumerate(blueprint.concepts):
            if (j := places.get(fold(concept.name))) is not None:
                columns[..., place] = recoded(values[..., j], dataset.concepts[j], concept, "the model")
        return columns

    ratings = dataset.ratings
    converted = replace(
        dataset,
        inputs=inputs,
        concepts=blueprint.concepts,
        concept_values=in_its_codes(dataset.concept_values),
        target=blueprint.target,
        labels=recoded(dataset.labels, dataset.target, blueprint.target, "the model"),
        split=np.full(len(dataset), TEST),
        second_labels=None,
        ratings=ratings and Ratings(in_its_codes(ratings.concepts), np.full_like(ratings.target, np.nan)),
        answer_rates=None,
    )
    lacking = [concept.name for concept in blueprint.concepts if fold(concept.name) not in places]
    if lacking:
        return converted.noting(f"{len(lacking)} concept(s) have no column, and are never corrected: {some(lacking)}.")
    return converted


def _unseen(model: Predictor, dataset: Dataset) -> Dataset:
    if model.seen_hashes is None:
        raise UserError(
            "This export doesn't know which rows it was trained on, so its scores could be inflated. Run its study "
            "again, which retrains nothing, and export it anew."
        )
    is_seen = np.isin(hashes_of(dataset.inputs), model.seen_hashes)
    if (~is_seen).sum() < 2:
        raise UserError(
            f"The model was trained or tuned on {is_seen.sum():,} of the {len(dataset):,} rows. Give it new ones."
        )
    note = f"{is_seen.sum():,} of {len(dataset):,} rows were in its training or validation data, and are left out."
    unseen = dataset.take(np.flatnonzero(~is_seen)).noting(*[note] * bool(is_seen.any()))
    return replace(unseen, groups=same_subjects(first_copies(unseen.inputs), unseen.groups))
