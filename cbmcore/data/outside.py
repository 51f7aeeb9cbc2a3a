"""Reading new labelled data in a trained model's terms, without the rows that it was trained or tuned on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cbmcore.config.errors import UserError, some
from cbmcore.data.checks.copies import first_copies, same_subjects
from cbmcore.data.checks.image_files import without_missing_images
from cbmcore.data.dataset import TEST, Dataset
from cbmcore.data.images.decoding import Decoding
from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.inputs import input_hashes, input_kind, inputs_of_type, with_views
from cbmcore.data.loading import with_subgroups
from cbmcore.data.ratings import Ratings
from cbmcore.data.recoding import code_of, recoded
from cbmcore.data.source import SOURCES, DataSource
from cbmcore.data.tables.description import SUFFIXES
from cbmcore.data.tables.source import Table
from cbmcore.data.tables.trained import Trained
from cbmcore.data.words import fold, listed
from cbmcore.runtime.arrays import Array

_KEYS_OF_NEW_DATA = {"name", "group", "missing_images", "subgroups", "comparators"}


@dataclass(frozen=True)
class TrainedOn:
    """What a model knows of its own data."""

    trained: Trained
    decimal: str
    decodings: list[Decoding]
    """For each view, of a model of image files."""
    seen_hashes: Array | None
    seen_subjects: Array | None
    subgroups: str = ""


def read_outside_data(model: TrainedOn, path: Path, keys: Mapping[str, Any]) -> Dataset:
    """Read the labelled rows that are new to a model, all as its test split. `keys` are `data.*` keys."""
    dataset = _read(model, path, keys)
    dataset = _without_unknown_classes(model, dataset)
    dataset = _in_the_models_terms(model, dataset)
    dataset = _without_seen_inputs(model, dataset)
    dataset = _without_seen_subjects(model, dataset)
    return replace(dataset, groups=same_subjects(first_copies(dataset.inputs), dataset.groups))


def _read(model: TrainedOn, path: Path, keys: Mapping[str, Any]) -> Dataset:
    """Read new data as the training table was read, unless the keys or a description say otherwise."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a table, its description, or a built-in dataset's folder.")
    given = {key.removeprefix("data."): value for key, value in keys.items()}
    for key in given.keys() & DataSource.model_fields.keys() - _KEYS_OF_NEW_DATA:
        raise UserError(f"data.{key} is for training. A model reads and scores new data as it was trained to.")
    source: DataSource
    if given.get("name", "table") == "table":
        as_trained = {"subgroups": model.subgroups}
        if path.suffix.lower() not in SUFFIXES:
            as_trained |= {"target": model.trained.target.name, "decimal": model.decimal}
        source = Table.parse(as_trained | given)
        dataset = source.read(path, model.trained)
    else:
        source = SOURCES[given["name"]].parse(given)
        dataset = source.read(path)
    if "subgroups" in given:
        dataset = with_subgroups(dataset, listed(source.common("subgroups")))
    if source.common("comparators") and not (dataset.comparators and len(model.trained.target.values) == 2):
        raise UserError("data.comparators names columns of a table, for a model of two classes.")
    return without_missing_images(dataset, source.is_built_in or source.common("missing_images") == "drop")


def _without_unknown_classes(model: TrainedOn, dataset: Dataset) -> Dataset:
    target = model.trained.target
    if not dataset.is_classification or not target.values:
        return dataset
    is_known = np.array([code_of(name, target) is not None for name in dataset.target.values])
    counts = np.bincount(dataset.labels, minlength=len(is_known))
    lacking = some((f"{dataset.target.values[c]} ({counts[c]:,})" for c in np.flatnonzero(counts * ~is_known)), 20)
    if not counts[is_known].any():
        raise UserError(f"The model knows none of these classes: {lacking}. It knows {some(target.values, 20)}.")
    if not lacking:
        return dataset
    note = f"{counts[~is_known].sum():,} of {len(dataset):,} rows are of classes that the model lacks, and are left out"
    return dataset.take(np.flatnonzero(is_known[dataset.labels])).noting(f"{note}: {lacking}.")


def _in_the_models_terms(model: TrainedOn, dataset: Dataset) -> Dataset:
    """Recode a dataset to the model's concepts and classes. A concept that the data lacks is unknown."""
    inputs = dataset.inputs
    if input_kind(inputs) != model.trained.reads or isinstance(inputs, ImageArray):
        raise UserError(
            f"The model reads {model.trained.reads}, and this data has no column of those. Name it with --set."
        )
    if model.decodings:
        views = zip(inputs_of_type(inputs, ImageFiles), model.decodings, strict=True)
        inputs = with_views(inputs, (replace(view, decoding=decoding) for (_, view), decoding in views))
    places = {fold(concept.name): j for j, concept in enumerate(dataset.concepts)}

    def in_its_codes(values: Array) -> Array:
        """From the data's concepts [..., K] to the model's."""
        columns = np.full((*values.shape[:-1], len(model.trained.concepts)), np.nan, np.float32)
        for place, concept in enumerate(model.trained.concepts):
            j = places.get(fold(concept.name))
            if j is not None:
                columns[..., place] = recoded(values[..., j], dataset.concepts[j], concept, "the model")
        return columns

    ratings = dataset.ratings
    converted = replace(
        dataset,
        inputs=inputs,
        concepts=model.trained.concepts,
        concept_values=in_its_codes(dataset.concept_values),
        target=model.trained.target,
        labels=recoded(dataset.labels, dataset.target, model.trained.target, "the model"),
        class_order=model.trained.description.target.categories,
        split=np.full(len(dataset), TEST),
        second_labels=None,
        ratings=ratings and Ratings(in_its_codes(ratings.concepts), np.full_like(ratings.target, np.nan)),
        answer_rates=None,
    )
    lacking = [concept.name for concept in model.trained.concepts if fold(concept.name) not in places]
    if lacking:
        return converted.noting(f"{len(lacking)} concept(s) have no column, and are never corrected: {some(lacking)}.")
    return converted


def _without_seen_inputs(model: TrainedOn, dataset: Dataset) -> Dataset:
    if model.seen_hashes is None:
        raise UserError(
            "This export doesn't know which rows it was trained on, so its scores could be inflated. Run its study "
            "again, which retrains nothing, and export it anew."
        )
    is_seen = np.isin(input_hashes(dataset.inputs), model.seen_hashes).sum(1) > 0
    return _without(dataset, is_seen, "were in its training or validation data")


def _without_seen_subjects(model: TrainedOn, dataset: Dataset) -> Dataset:
    hashes = dataset.subject_hashes
    danger = "A subject that it was trained on would inflate these scores."
    if model.seen_subjects is None:
        return dataset.noting(f"The model doesn't know its subjects, so only identical inputs are left out. {danger}")
    if hashes is None:
        return dataset.noting(f"Subjects can't be checked. {danger} Name their column with --set data.group=COLUMN.")
    is_seen = np.isin(hashes, model.seen_subjects) & (hashes != 0)
    subjects = len(np.unique(hashes[is_seen]))
    return _without(dataset, is_seen, f"are of {subjects:,} subject(s) that it was trained or tuned on")


def _without(dataset: Dataset, is_seen: Array, reason: str) -> Dataset:
    count = f"{is_seen.sum():,} of {len(dataset):,} rows {reason}"
    if (~is_seen).sum() < 2:
        raise UserError(f"{count}. Give it new ones.")
    return dataset.take(np.flatnonzero(~is_seen)).noting(f"{count}, and are left out.") if is_seen.any() else dataset
