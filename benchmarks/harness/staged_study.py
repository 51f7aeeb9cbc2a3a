"""One arm of `mcbm_cub` on a slice of CUB: `paper` searches it with fine-tuning, and `staged` in two stages."""

from dataclasses import replace
from typing import Any

from sweeps import Arm, ByPreset, LogUniform, Study
from sweeps.mcbm_cub import NESTING
from sweeps.protocols import FROZEN, fine_tuned_from

SLICE = {"data.name": "cub", "data.max_classes": 10, "data.max_per_class": 16, "backbone.image_size": 96}
SMALL_BATCHES = {"train.batch_size": 32}
HEAD_RANGES = NESTING | {"model.concept_weight": LogUniform(0.003, 0.3), "train.lr": LogUniform(3e-4, 1e-2)}
FROZEN_ARM = Arm(
    "frozen",
    {"model.name": "minimal_matryoshka"} | SMALL_BATCHES,
    search=HEAD_RANGES,
    own_search=True,
    samples=24,
    winners=3,
)
SECOND_STAGE: Any = fine_tuned_from("frozen", epochs=3, samples=4)
STAGED = replace(SECOND_STAGE, name="staged", config=SECOND_STAGE.config | SMALL_BATCHES)

# The direct search has the ranges of both stages, the second stage's augmentation, and four times its epochs.
FINE_TUNING = {"backbone.frozen": False, "train.augment": "crop", "train.weight_decay": 0.05, "train.epochs": 12}
DIRECT = Arm(
    "direct",
    {"model.name": "minimal_matryoshka", "train.backbone_lr": 1e-4} | SMALL_BATCHES | FINE_TUNING,
    search=HEAD_RANGES | {"train.backbone_lr": LogUniform(1e-5, 1e-3)},
    own_search=True,
    samples=12,
)

STUDY = Study(
    "What does a search in two stages save?",
    ByPreset([DIRECT], [DIRECT], [DIRECT], staged=[FROZEN_ARM, STAGED]),
    FROZEN | SLICE | {"eval.metrics": "", "eval.policies": "", "eval.every": 1000},
    seeds=2,
    objective="correction_score",
)
