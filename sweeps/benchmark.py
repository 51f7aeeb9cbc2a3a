"""Every model on five tasks under one protocol. docs/recipes/benchmark.md describes it.

    cbmsweep run benchmark --data FOLDER [--arm cub] [--arm cem]

FOLDER holds cub/, wbcatt/, cebab/ and birds200/. `--arm` takes a task or a model, so the work can be done in parts.
`quick` freezes one encoder a task and runs on two cores. `paper` fine-tunes on GPUs, and has never been run.

To enter your own model, put `STUDY = benchmark_of("mine")` in the file that registers it, and run that file.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cbmcore.config.about import BENCHMARK_NOISE
from sweeps import Arm, ByPreset, LogUniform, Study, Uniform
from sweeps.protocols import AS_PUBLISHED, CLIP, LIGHT_BASELINES, PROXIMAL, TINY_BASELINES, Keys

PROTOCOL = "benchmark 2"
"""Raise it with any change here that could move a result. Results of different protocols are never mixed."""

_CUB = {"data.name": "cub", "data.votes": "koh"}
_CUB_50 = _CUB | {"data.max_classes": 50, "backbone.name": "hf:facebook/dinov2-small", "train.epochs": 36}
_CUB_TUNED = _CUB | {"backbone.name": "resnet18.a1_in1k", "train.epochs": 100, "train.augment": "crop"}
_BIRDS = {"data.name": "table", "backbone.name": "vit_small_patch14_dinov2.lvd142m", "backbone.image_size": 224}
_BIRDS |= {"data.near_copies": False, "data.conflicts": "keep"}  # The split of the shipped results.
_WBCATT = {"data.name": "wbcatt", "backbone.name": "resnet18.a1_in1k"}
_CEBAB = {"data.name": "cebab", "backbone.name": "hf:sentence-transformers/all-MiniLM-L6-v2"}
_TOY = {"data.name": "toy_birds", "data.samples": 480, "data.max_classes": 4, "train.epochs": 2}
_RANDOM_FEATURES = {"backbone.name": "resnet10t", "backbone.pretrained": False, "backbone.image_size": 32}

TASKS: dict[str, dict[str, Keys]] = {
    "smoke": {"toy birds": _TOY | _RANDOM_FEATURES | {"model.top_k": 8}},
    "quick": {
        "cub": _CUB_50,
        "cub quarter": _CUB_50 | {"data.keep_groups": 7},
        "wbcatt": _WBCATT | {"train.epochs": 18},
        "cebab": _CEBAB | {"train.epochs": 12},
        "birds200": _BIRDS | {"train.epochs": 18},
    },
    "paper": {
        "cub": _CUB_TUNED,
        "cub quarter": _CUB_TUNED | {"data.keep_groups": 7},
        "wbcatt": _WBCATT | {"train.epochs": 30, "train.augment": "flip"},
        "cebab": _CEBAB | {"train.epochs": 10},
    },
}
_DESCRIPTIONS = {"birds200": "birds200/dataset.yaml"}
BIRD_PHRASES = Path(__file__).with_name("bird_phrases.txt")
"""Koh's 112 concepts, in their order, as plain phrases."""
SMALL_CLIP = "ViT-B-32-quickgelu/openai"
_PHRASES = {task: {"model.phrases": str(BIRD_PHRASES)} for task in ("cub", "birds200")}

_COMMON = AS_PUBLISHED | {
    "model.dropout": 0.2,
    "model.concept_weight": 0.5,
    "model.svm_samples": 1000,
    "train.head_lr": 1e-2,
    "train.weight_decay": 0.05,
    "eval.metrics": "bypass,best_policy",
    "eval.policies": "random:group",
    "eval.under_noise": "random:group",
    "eval.mistakes": False,
    "eval.every": 6,
}
_BASE = ByPreset(
    smoke=_COMMON | TINY_BASELINES | {"eval.repeats": 1},
    quick=_COMMON | LIGHT_BASELINES | {"model.clip": SMALL_CLIP},
    paper=_COMMON | {"backbone.frozen": False, "train.backbone_lr": 1e-4},
)


_RATE = {"train.lr": LogUniform(1e-4, 3e-2)}
_CONCEPT_WEIGHT = {"model.concept_weight": LogUniform(0.01, 5)}
_DROPOUT = {"model.dropout": Uniform(0, 0.8)}
_SVM = {"model.svm_c": LogUniform(1e-4, 10)}
_WIDER: dict[str, Keys] = {
    **dict.fromkeys(("cbm", "matryoshka", "minimal", "minimal_matryoshka", "evidence"), _CONCEPT_WEIGHT),
    **dict.fromkeys(("hard", "arcbm"), _DROPOUT),
    **dict.fromkeys(("pcbm", "pcbm_h"), _SVM),
    "cem": {"model.random_interventions": Uniform(0.1, 0.9)},
    "ecbm": _CONCEPT_WEIGHT | {"model.direct_weight": LogUniform(1, 30)},
    "label_free": {"train.lr": LogUniform(0.01, 3)},
}
"""Where a winner lay near an end of the model's own range. `label_free` needs the rates of SGD."""

# The defaults of `evidence` were chosen on four of these tasks. So it gets the linear encoder that the others have,
# and starts with a weight of 1 on corrections.
_UNTUNED: Keys = {
    "model.encoder_hidden": 0,
    "model.hidden_dropout": 0,
    "model.correction_weight": 1,
    "model.side_probe": False,
}
_ITS_OWN_KEYS: dict[str, Keys] = {
    **{name: {} for name in ("vanilla", "cbm", "hard", "cem", "ecbm", "arcbm", "scbm", "hybrid")},
    "label_free": CLIP | PROXIMAL,
    "sparse": CLIP,
    **{name: {"backbone.frozen": True} for name in ("pcbm", "pcbm_h")},
    **{name: {} for name in ("probcbm", "intcem", "mixcem", "minimal", "matryoshka", "minimal_matryoshka")},
    "evidence": _UNTUNED,
    "evidence shut": _UNTUNED | {"model.name": "evidence", "model.side_channel": False},
}
_READ_PHRASES = ("label_free", "sparse")


def _arm(task: str, keys: Keys, name: str, config: Mapping[str, Any]) -> Arm:
    reads_phrases = name in _READ_PHRASES
    config = keys | {"model.name": name, **config} | (_PHRASES.get(task, {}) if reads_phrases else {})
    if keys["data.name"] != "cebab" and not reads_phrases:
        config["data.test_sets"] = f"noise={BENCHMARK_NOISE}"
    ranges = _RATE | _WIDER.get(config["model.name"], {})
    return Arm(
        f"{name} on {task}",
        config,
        search={key: span for key, span in ranges.items() if key in _RATE or key not in config},
        own_search=True,
        needs=("model.phrases", "model.similarities") if reads_phrases and task not in _PHRASES else (),
        if_suited=True,
        task=task,
        data=_DESCRIPTIONS.get(task, ""),
        objective="accuracy" if name in ("vanilla", *_READ_PHRASES) else "",  # They can't be corrected.
    )


def _study(configs: Mapping[str, Mapping[str, Any]]) -> Study:
    arms = {
        preset: [_arm(task, keys, name, config) for task, keys in tasks.items() for name, config in configs.items()]
        for preset, tasks in TASKS.items()
    }
    return Study(
        question="Which concept bottleneck model is best, on equal budgets?",
        base=_BASE,
        arms=ByPreset(**arms),
        seeds=ByPreset(1, 4, 5),
        samples=ByPreset(1, 8, 16),
        objective="correction_auc@random:group",
        artefacts=("the leaderboard",),
        protocol=PROTOCOL,
    )


def benchmark_of(model: str, config: Mapping[str, Any] | None = None) -> Study:
    """The benchmark for one model of your own. Its report puts the shipped results of all the others beside it.

    The learning rate is searched, and so is each range in the model's `search`, on the budget that every model has.

    Args:
        model: The name that you registered it under.
        config: Its own `model.*` keys, where their defaults aren't what you want.

    Examples:
        >>> study = benchmark_of("mine", {"model.width": 32})
    """
    return _study({model: config or {}})


STUDY = _study(_ITS_OWN_KEYS)

if __name__ == "__main__":
    STUDY.main()
