"""Every model on four tasks under one protocol. docs/recipes/benchmark.md describes it.

    cbmsweep run benchmark --data FOLDER [--arm cub] [--arm cem]

FOLDER holds cub/, wbcatt/ and cebab/. `--arm` takes a task or a model, so the work can be done in parts. `quick`
freezes one encoder a task and runs on two cores. `paper` fine-tunes on GPUs, and has never been run.

To enter your own model, put `STUDY = benchmark_of("mine")` in the file that registers it, and run that file.
"""

from collections.abc import Mapping
from typing import Any

from sweeps import Arm, ByPreset, Choice, LogUniform, Study, Uniform
from sweeps.protocols import AS_PUBLISHED, TINY_BASELINES, Keys

PROTOCOL = "benchmark 1"
"""Raise it with any change here that could move a result. Results of different protocols are never mixed."""

NOISE = 0.1
_CUB = {"data.name": "cub", "data.votes": "koh"}
_CUB_50 = _CUB | {"data.max_classes": 50, "backbone.name": "hf:facebook/dinov2-small", "train.epochs": 36}
_CUB_TUNED = _CUB | {"backbone.name": "resnet18.a1_in1k", "train.epochs": 100, "train.augment": "crop"}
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
    },
    "paper": {
        "cub": _CUB_TUNED,
        "cub quarter": _CUB_TUNED | {"data.keep_groups": 7},
        "wbcatt": _WBCATT | {"train.epochs": 30, "train.augment": "flip"},
        "cebab": _CEBAB | {"train.epochs": 10},
    },
}

# The first policy is the random one. Each model's best of the others is chosen on validation.
_POLICIES = ["random:group", "prefix:group", "confidence:group", "cctp:group", "learned:group"]
_COSTLY_POLICIES = ["validation:group", "ectp:group", "eudtp:group", "coop:group", "confidence:group:realign"]
_COMMON = AS_PUBLISHED | {
    "model.dropout": 0.2,
    "model.concept_weight": 0.5,
    "train.head_lr": 1e-2,
    "train.weight_decay": 0.05,
    "eval.metrics": "ctl",
    "eval.policies": ",".join(_POLICIES),
    "eval.under_noise": _POLICIES[0],
    "eval.validate_policies": True,
    "eval.mistakes": False,
    "eval.every": 6,
}
_BASE = ByPreset(
    smoke=_COMMON | TINY_BASELINES | {"eval.repeats": 1},
    quick=_COMMON | {"model.samples": 25, "model.energy_width": 128, "eval.repeats": 2},
    paper=_COMMON
    | {"backbone.frozen": False, "train.backbone_lr": 1e-4, "eval.policies": ",".join(_POLICIES + _COSTLY_POLICIES)},
)
_RATE = {"train.lr": LogUniform(3e-4, 1e-2)}

_FROZEN: Keys = {"backbone.frozen": True}
_CONFIGS: dict[str, Keys] = {
    **{name: {} for name in ("vanilla", "cbm", "hard", "cem", "ecbm", "arcbm", "scbm", "hybrid")},
    **dict.fromkeys(("label_free", "sparse", "pcbm", "pcbm_h"), _FROZEN),
    **{name: {} for name in ("probcbm", "intcem", "mixcem", "minimal", "matryoshka", "evidence")},
    "minimal_matryoshka": {"model.training_corrections": 0.5, "model.ib_weight": 0.1, "model.level_weights": "power:2"},
}
# We chose these ranges, and the first trial above, on validation. No other model had that help.
_SEARCHES = {
    "minimal_matryoshka": {
        "model.training_corrections": Uniform(0.25, 1),
        "model.ib_weight": LogUniform(0.01, 1),
        "model.level_weights": Choice("power:2", "uniform"),
    }
}
_NEEDS = dict.fromkeys(("label_free", "sparse"), ("model.phrases", "model.similarities"))


def _arm(task: str, keys: Keys, model: str, config: Mapping[str, Any], search: Mapping[str, Any]) -> Arm:
    has_images = keys["data.name"] != "cebab"
    return Arm(
        f"{model} on {task}",
        keys | {"model.name": model, **config},
        grid={"data.test_noise": [NOISE]} if has_images and model not in _NEEDS else {},
        search=_RATE | dict(search),
        own_search=True,
        needs=_NEEDS.get(model, ()),
        if_suited=True,
        task=task,
    )


def _study(configs: Mapping[str, Mapping[str, Any]], searches: Mapping[str, Mapping[str, Any]]) -> Study:
    arms = {
        preset: [
            _arm(task, keys, model, config, searches.get(model, {}))
            for task, keys in tasks.items()
            for model, config in configs.items()
        ]
        for preset, tasks in TASKS.items()
    }
    return Study(
        question="Which concept bottleneck model is best, on equal budgets?",
        base=_BASE,
        arms=ByPreset(**arms),
        seeds=ByPreset(1, 3, 3),
        samples=ByPreset(1, 6, 16),
        objective="full_score",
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
    return _study({model: config or {}}, {})


STUDY = _study(_CONFIGS, _SEARCHES)

if __name__ == "__main__":
    STUDY.main()
