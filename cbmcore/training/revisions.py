"""The table of fixes that changed what some runs train: when each applies, why, and what it does to earlier runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from cbmcore.data.clip import lacks_quick_gelu
from cbmcore.data.dataset import ENOUGH_KNOWN, Dataset
from cbmcore.data.inputs import ImageFiles, Texts, Vectors
from cbmcore.data.ordering import is_reordered_by_gaps
from cbmcore.models.baselines.hard import Hard
from cbmcore.models.baselines.intcem import IntCem
from cbmcore.models.baselines.phrases import PhrasesConfig
from cbmcore.models.cbm import BottleneckConfig
from cbmcore.models.parts import hub_encoders
from cbmcore.models.parts.pipeline import preprocessing_for
from cbmcore.training.config import RunConfig


@dataclass(frozen=True)
class Revision:
    """One fix to training that only some configs or datasets feel."""

    reason: str
    applies: Callable[[RunConfig, Dataset], bool]
    tag: str = ""
    """It is hashed into the run id, so that earlier runs leave the study and are trained again."""
    changes_data: bool = False
    """Whether the data's fingerprint changes, which has the same effect. A revision with neither raises the training
    version: earlier runs stay, marked as outdated."""


def _has_other_preprocessing(config: RunConfig, dataset: Dataset) -> bool:
    backbone = config.backbone
    inputs = dataset.inputs
    if backbone.family not in ("timm", "hub") or isinstance(inputs, Vectors | Texts):
        return False
    preprocessing = preprocessing_for(backbone, inputs)
    if preprocessing.size[0] != preprocessing.size[1] or preprocessing.resized[0] != preprocessing.resized[1]:
        return True
    if backbone.family == "hub":
        return hub_encoders.pixel_scale(backbone.name) != 1
    return isinstance(inputs, ImageFiles) and (
        preprocessing.fit != "crop" or preprocessing.resized < preprocessing.size
    )


def _is_sentence_transformer(config: RunConfig, dataset: Dataset) -> bool:
    reads_text = config.backbone.family == "hub" and isinstance(dataset.inputs, Texts)
    return reads_text and hub_encoders.is_sentence_transformer(config.backbone.name)


def _needs_quick_gelu(config: RunConfig, dataset: Dataset) -> bool:
    model = config.model
    return isinstance(model, PhrasesConfig) and not model.similarities and lacks_quick_gelu(model.clip)


@lru_cache(maxsize=8)
def _has_features_on_other_scales(dataset: Dataset) -> bool:
    """Whether some feature varies by its own scale and not by that of all features, or the other way round."""
    if not isinstance(dataset.inputs, Vectors) or dataset.inputs.values.size == 0:
        return False
    values = np.asarray(dataset.inputs.values, np.float32)[dataset.rows("train")]
    std = values.std(0, dtype=float, ddof=1)
    mean = values.mean(0, dtype=float)
    return bool(((std > 1e-6 * std.mean()) != (std > 1e-7 * np.abs(mean))).any())


def _has_few_labels(config: RunConfig, dataset: Dataset) -> bool:
    return dataset.least_known_on_train < ENOUGH_KNOWN and not config.model_type.no_concepts


def _has_deep_or_paged_images(config: RunConfig, dataset: Dataset) -> bool:
    return isinstance(dataset.inputs, ImageFiles) and any(
        depth.extent or depth.has_pages or depth.was_misread for depth in dataset.inputs.depths
    )


def _was_packed_without_proof(config: RunConfig, dataset: Dataset) -> bool:
    is_own = bool(config.model.extra_loss) or not config.model_type.__module__.startswith("cbmcore.")
    is_short_intcem = config.model_type is IntCem and config.concept_count(dataset) <= 2
    return bool(config.backbone.frozen) and (is_own or is_short_intcem)


# Entries with a tag are never removed or reordered. A change that every config of a model feels raises that model's
# `training_version` instead.
REVISIONS = (
    Revision(
        "one random level a step has the task loss of all levels, in expectation",
        lambda config, _: getattr(config.model, "level_sampling", "all") == "random",
    ),
    Revision(
        "imbalance weights don't shift the logits, and reach SCBM",
        lambda config, _: config.train.balance_concepts and not config.model_type.no_concepts,
    ),
    Revision(
        "each feature column is standardised by its own scale",
        lambda _, dataset: _has_features_on_other_scales(dataset),
        "own scale",
    ),
    Revision(
        "constant and rarely known concepts come last in the order",
        lambda config, dataset: (
            config.model.order in ("mrmr", "relevance") and is_reordered_by_gaps(dataset, config.model.order)
        ),
        "gaps",
    ),
    Revision("images are prepared as the backbone's makers do it", _has_other_preprocessing, "preprocessing"),
    Revision("the text encoder runs all its modules, and its prompt", _is_sentence_transformer, "sentence modules"),
    Revision("CLIP has the activation that its weights were trained with", _needs_quick_gelu, "quick gelu"),
    Revision(
        "half of the corrections in training are of all concepts",
        lambda config, _: isinstance(config.model, BottleneckConfig) and config.model.training_corrections > 0,
        "whole corrections",
    ),
    Revision(
        "the hard CBM's head is trained on true concepts",
        lambda config, _: issubclass(config.model_type, Hard),
        "true bits",
    ),
    Revision("concepts with few labels keep their weight in the loss", _has_few_labels, "few labels"),
    Revision(
        "identical inputs and near copies stay in one split", lambda _, dataset: dataset.has_copies, changes_data=True
    ),
    Revision("a model whose training a pack may change is trained alone", _was_packed_without_proof),
    Revision("deep pixels and all pages of an image are read", _has_deep_or_paged_images, changes_data=True),
)


def training_version(config: RunConfig, dataset: Dataset) -> int:
    """Runs of different training versions are never averaged."""
    untagged = [revision for revision in REVISIONS if not revision.tag and not revision.changes_data]
    return config.model_type.training_version + sum(revision.applies(config, dataset) for revision in untagged)


def revision_tags(config: RunConfig, dataset: Dataset) -> tuple[str, ...]:
    """Tags of the fixes that change this config's results on this dataset. They are hashed into the run id."""
    return tuple(revision.tag for revision in REVISIONS if revision.tag and revision.applies(config, dataset))
