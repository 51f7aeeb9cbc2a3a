"""How the papers' results were made, and where a run departs from that."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from analysis.stats.variants import Variant, describe

Keys = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """The data and the settings with which a paper made its results on one dataset."""

    classes: int
    concepts: int | None
    """None where they vary with the seed."""
    backbone: str
    data: Keys = field(default_factory=dict)
    training: Keys = field(default_factory=dict)


_MINIMAL: Keys = {
    "train.optimizer": "sgd", "train.momentum": 0.9, "train.weight_decay": 4e-5, "train.batch_size": 128,
    "train.schedule": "step", "train.step_factor": 0.1, "train.balance_concepts": True,
    "train.balance_scope": "positives", "train.mode": "joint", "model.dropout": 0, "model.categorical": "one_vs_rest",
    "model.training_corrections": 0,
}  # fmt: skip
_RENDERED: Keys = _MINIMAL | {
    "train.lr": 6e-3, "train.epochs": 50, "train.step_epochs": 20, "train.augment": "none",
    "model.concept_weight": 1, "model.head_hidden": 64, "backbone.normalise": False,
}  # fmt: skip
_CIFAR: Keys = _MINIMAL | {
    "train.optimizer": "adam", "train.lr": 2e-4, "train.epochs": 200, "train.step_epochs": 80, "train.augment": "flip",
    "train.balance_concepts": False, "model.concept_weight": 0.1, "model.head_hidden": 64,
}  # fmt: skip
_PHOTOS: Keys = _MINIMAL | {"train.lr": 2e-2, "model.head_hidden": 256}
_MINIMAL_CUB: Keys = _PHOTOS | {
    "train.epochs": 250, "train.step_epochs": 100, "train.augment": "crop",
    "model.concept_weight": 0.1, "model.encoder_hidden": 1024,
}  # fmt: skip
_OWN_DRAWS: Keys = {"data.resample": True}

RECIPES = {
    ("matryoshka", "cub"): Recipe(200, 112, "inception_v3", {"data.votes": "koh"}),
    ("matryoshka", "lad"): Recipe(230, 256, "inception_v3"),
    ("matryoshka", "celeba"): Recipe(2, 40, "inception_v3"),
    ("minimal", "mpi3d"): Recipe(6, 4, "resnet20", _OWN_DRAWS, _RENDERED),
    ("minimal", "shapes3d"): Recipe(4, 2, "resnet20", _OWN_DRAWS, _RENDERED),
    ("minimal", "cifar10"): Recipe(10, 64, "two_conv", _OWN_DRAWS, _CIFAR),
    ("minimal", "cub"): Recipe(
        200, None, "inception_v3", _OWN_DRAWS | {"data.votes": "koh", "data.keep_groups": 12}, _MINIMAL_CUB
    ),
    ("minimal", "awa2"): Recipe(50, 20, "resnet50", {}, _PHOTOS | {"train.epochs": 120, "train.step_epochs": 50}),
}

# The Matryoshka paper gives no training settings, so its models are held against those of Koh et al.
_KOH: Keys = {
    "train.optimizer": "sgd", "train.momentum": 0.9, "train.batch_size": 64, "train.schedule": "constant",
    "train.augment": "crop", "train.balance_concepts": True, "train.balance_scope": "both", "backbone.aux_weight": 0.4,
    "model.dropout": 0, "model.training_corrections": 0,
}  # fmt: skip
_KOH_JOINT: Keys = {"train.lr": 1e-3 / 2.12, "train.weight_decay": 4e-4 * 2.12, "model.concept_weight": 0.01}
_KOH_STAGES: Keys = {
    "train.lr": 0.01,
    "train.head_lr": 1e-3,
    "train.weight_decay": 4e-5,
    "model.concept_weight": 1 / 112,
}
_ADDED_KEYS: Keys = {"data.resample": False, "train.balance_scope": "positives", "backbone.normalise": True}
_SIMPLIFIED = ("cem", "arcbm", "scbm")


def data_departures(recipe: Recipe, variant: Variant) -> Iterator[str]:
    row = variant.row
    if row["classes"] != recipe.classes:
        yield f"{row['classes']} of {recipe.classes} classes"
    if recipe.concepts not in (None, row["concepts"]):
        yield f"{row['concepts']} concepts, not {recipe.concepts}"
    if any("Partial" in note or "At most" in note for note in json.loads(row["data_notes"])):
        yield "a partial copy of the data"
    yield from _other_values(recipe.data, variant)


def training_departures(paper: str, recipe: Recipe, variant: Variant) -> Iterator[str]:
    """List the departures from a paper's training that a config could remove."""
    backbone = variant.config["backbone.name"].partition(".")[0]
    if backbone != recipe.backbone:
        yield f"{backbone}, not {recipe.backbone}"
    if variant.config["backbone.frozen"]:
        yield "a frozen backbone, with training settings of its own"
    elif paper == "minimal":
        yield from _other_values(recipe.training, variant)
    elif variant.model in ("cbm", "matryoshka"):
        yield from _other_values(
            _KOH | (_KOH_JOINT if variant.config["train.mode"] == "joint" else _KOH_STAGES), variant
        )


def standing_departures(paper: str, dataset: str, variant: Variant) -> Iterator[str]:
    """List the departures from a paper that no config removes."""
    if (paper, dataset) != ("minimal", "cub"):
        yield "validation rows held out of training"
    if not variant.config["backbone.frozen"] and variant.config["train.augment"] == "crop":
        yield "timm's preprocessing, and random crops of each image's centre square"
    if paper == "matryoshka" and not variant.config["backbone.frozen"] and variant.model in ("cbm", "matryoshka"):
        yield f"{variant.config['train.epochs']} epochs, where Koh et al. stop early within 1,000"
    if paper == "minimal" and variant.model in _SIMPLIFIED:
        yield "the baseline as its own authors define it, not the paper's simplified one"
    if paper == "minimal" and variant.model == "minimal":
        yield "an affine concept head, not three ReLU units"


def _other_values(expected: Keys, variant: Variant) -> Iterator[str]:
    """List the keys in which a variant differs from the expected values.

    A model that has no such key can't depart from it. A key that is newer than the run had its default.
    """
    config = _ADDED_KEYS | variant.config
    for key, value in expected.items():
        if key.startswith("model.") and key not in config:
            continue
        ours = config.get(key)
        is_close = isinstance(ours, float) and math.isclose(ours, value, rel_tol=1e-3)
        if ours != value and not is_close:
            yield f"{describe({key: ours}, [key])}, not {describe({key: value}, [key]).partition('=')[2]}"
