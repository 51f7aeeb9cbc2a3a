"""What does a person gain from each model, beside a linear probe? docs/leaderboard.md has the protocol and the results.

    cbmsweep run benchmark --data FOLDER [--arm cebab] [--arm cem]

FOLDER holds birds200/, wbcatt/ and cebab/. `--arm` takes a task or a model, so the work can be done in parts.
`quick` freezes one encoder a task and runs on two cores. `paper` fine-tunes on GPUs, and has never been run.

To enter your own model, put `STUDY = benchmark_of("mine")` in the file that registers it, and run that file.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cbmcore.config.about import BENCHMARK_NOISE
from cbmcore.store.record import ModelKind
from sweeps import Arm, ByPreset, LogUniform, Study, Uniform
from sweeps.protocols import (
    AS_PUBLISHED,
    CLIP,
    DINO,
    LIGHT_BASELINES,
    MINILM,
    PROXIMAL,
    RANDOM_FEATURES,
    TINY_BASELINES,
    TOY_BIRDS,
    Keys,
)

PROTOCOL = "benchmark 3"
"""Raise it with any change here that could move a result. Results of different protocols are never mixed."""
BIRD_PHRASES = Path(__file__).with_name("bird_phrases.txt")
"""Koh's 112 concepts, in their order, as plain phrases."""
SMALL_CLIP = "ViT-B-32-quickgelu/openai"


@dataclass(frozen=True)
class Task:
    """A dataset with its encoder, and who answers the questions about it."""

    keys: Keys
    people: str
    """The suffix of a policy that gives the most real answers that the data has."""
    description: str = ""
    """Its path in `--data`, if it can't be downloaded."""
    phrases: Path | None = None
    """Its concepts as phrases, for the models that learn from CLIP."""


@dataclass(frozen=True)
class Entrant:
    """A row of the leaderboard."""

    kind: ModelKind
    keys: Mapping[str, Any] = field(default_factory=dict)
    """Its own config. Without a `model.name`, the row's name is the model's."""
    handicap: str | ByPreset = ""
    """How the budget holds it back."""
    reads_phrases: bool = False


# `custom` searches the layers. Here all models of a task read the same ones: those that did better on validation.
_FOUR_LAYERS = {"backbone.layers": "quarters", "train.lr": 1e-3}
_BIRDS = {"data.name": "table"} | DINO
_BIRDS_FILE = "birds200/with_people.yaml"
_QUARTER = {"data.keep_groups": 7}
_RESNET = {"backbone.name": "resnet18.a1_in1k"}
_CUB = {"data.name": "cub", "data.votes": "koh", "train.augment": "crop"} | _RESNET

TASKS: dict[str, dict[str, Task]] = {
    "smoke": {"toy birds": Task(TOY_BIRDS | RANDOM_FEATURES, "error=0.1")},
    "quick": {
        "birds200": Task(_BIRDS, "rates", _BIRDS_FILE, BIRD_PHRASES),
        "birds200 quarter": Task(_BIRDS | _QUARTER, "rates", _BIRDS_FILE),
        "wbcatt": Task({"data.name": "wbcatt"} | DINO | _FOUR_LAYERS, "second"),
        "cebab": Task({"data.name": "cebab"} | MINILM | _FOUR_LAYERS, "second"),
    },
    "paper": {
        "cub": Task(_CUB, "rates", phrases=BIRD_PHRASES),
        "cub quarter": Task(_CUB | _QUARTER, "rates"),
        "wbcatt": Task({"data.name": "wbcatt", "train.augment": "flip"} | _RESNET, "second"),
        "cebab": Task({"data.name": "cebab"} | MINILM, "second"),
    },
}

_UNTIL_VALIDATION_STOPS_IMPROVING = {
    "train.epochs": ByPreset(2, 80, 200),
    "train.schedule": "plateau",
    "train.plateau_epochs": ByPreset(2, 2, 5),
    "train.step_factor": 0.2,
    "train.patience": ByPreset(5, 5, 12),
    "train.min_delta": 1e-3,
    "train.keep": "best",
}
_COMMON = _UNTIL_VALIDATION_STOPS_IMPROVING | {
    "model.dropout": 0.2,
    "model.concept_weight": 0.5,
    "model.svm_samples": 1000,
    "train.head_lr": 1e-2,
    "train.weight_decay": 0.05,
    "eval.metrics": "bypass",
    "eval.repeats": 1,
    "eval.details": False,
    "eval.mistakes": False,
    "eval.every": 10,
}
_BASE = ByPreset(
    smoke=TINY_BASELINES | _COMMON,
    quick=LIGHT_BASELINES | _COMMON | {"model.clip": SMALL_CLIP},
    paper=_COMMON | {"backbone.frozen": False, "train.backbone_lr": 1e-4},
)

_RATES = {"train.lr": LogUniform(3e-4, 2e-2), "train.head_lr": LogUniform(1e-3, 1e-1)}
_CONCEPT_WEIGHT = {"model.concept_weight": LogUniform(0.01, 5)}
_DROPOUT = {"model.dropout": Uniform(0, 0.8)}
_SVM = {"model.svm_c": LogUniform(1e-4, 10)}
_OTHER_RANGES: dict[str, Keys] = {
    **dict.fromkeys(("cbm", "matryoshka", "minimal", "minimal_matryoshka", "evidence"), _CONCEPT_WEIGHT),
    **dict.fromkeys(("hard", "arcbm"), _DROPOUT),
    **dict.fromkeys(("pcbm", "pcbm_h"), _SVM),
    "cem": {"model.random_interventions": Uniform(0.1, 0.9)},
    "ecbm": _CONCEPT_WEIGHT | {"model.direct_weight": LogUniform(1, 30)},
    "label_free": {"train.lr": LogUniform(0.01, 3)},
    "probe": {"train.head_lr": LogUniform(1e-4, 3e-2), "train.weight_decay": LogUniform(0.01, 3)},
}
"""Ranges in the place of a model's own, where earlier winners lay near an end. `label_free` needs the rates of SGD."""

# The defaults of `evidence` were chosen on such data. So it gets the linear encoder that the others have, and a weight
# of 1 on corrections.
_UNTUNED: Keys = {"model.encoder_hidden": 0, "model.hidden_dropout": 0, "model.correction_weight": 1}
_FROZEN = {"backbone.frozen": True}
_NARROW = "to fit two cores, it has at most a quarter of its usual 512 units"
_SLOW = "it learns so slowly that the shared rule for stopping ends it early"
_OWN_BOTTLENECKS = ("cbm", "matryoshka", "minimal", "minimal_matryoshka")

ENTRANTS: dict[str, Entrant] = {
    "probe": Entrant(ModelKind.CONTROL),
    "cbm as published": Entrant(ModelKind.BOTTLENECK, {"model.name": "cbm"} | AS_PUBLISHED),
    "matryoshka as published": Entrant(ModelKind.BOTTLENECK, {"model.name": "matryoshka"} | AS_PUBLISHED),
    "minimal as published": Entrant(ModelKind.BOTTLENECK, {"model.name": "minimal", "model.training_corrections": 0}),
    **dict.fromkeys((*_OWN_BOTTLENECKS, "arcbm", "scbm", "probcbm"), Entrant(ModelKind.BOTTLENECK)),
    "hard": Entrant(ModelKind.BOTTLENECK, {"model.samples": ByPreset(4, 100, 100)}),
    "pcbm": Entrant(ModelKind.BOTTLENECK, _FROZEN),
    "evidence shut": Entrant(ModelKind.BOTTLENECK, _UNTUNED | {"model.name": "evidence", "model.side_channel": False}),
    "evidence": Entrant(ModelKind.SIDE_CHANNEL, _UNTUNED),
    **dict.fromkeys(("cem", "intcem", "mixcem", "hybrid"), Entrant(ModelKind.SIDE_CHANNEL)),
    "pcbm_h": Entrant(ModelKind.SIDE_CHANNEL, _FROZEN),
    "ecbm": Entrant(ModelKind.SIDE_CHANNEL, handicap=ByPreset(_NARROW, _NARROW, "")),
    "vanilla": Entrant(ModelKind.UNCORRECTABLE),
    "label_free": Entrant(ModelKind.UNCORRECTABLE, CLIP | PROXIMAL, _SLOW, reads_phrases=True),
    "sparse": Entrant(ModelKind.UNCORRECTABLE, CLIP, _SLOW, reads_phrases=True),
}


def _evaluation(task: Task, entrant: Entrant) -> Keys:
    """Every model is asked by `interview`. The control takes a perfect expert's answers through a counted table."""
    perfect = "counted_random:group" if entrant.kind == ModelKind.CONTROL else "random:group"
    keys: Keys = {"eval.policies": f"interview:{task.people},{perfect}", "eval.under_noise": perfect}
    if task.keys["data.name"] != "cebab" and entrant.kind != ModelKind.UNCORRECTABLE:
        keys["data.test_sets"] = f"noise={BENCHMARK_NOISE}"
    return keys


def _arm(task_name: str, task: Task, name: str, entrant: Entrant) -> Arm:
    config = task.keys | {"model.name": name, **entrant.keys} | _evaluation(task, entrant)
    if entrant.reads_phrases and task.phrases:
        config["model.phrases"] = str(task.phrases)
    ranges = _RATES | _OTHER_RANGES.get(config["model.name"], {})
    return Arm(
        f"{name} on {task_name}",
        config,
        search={key: span for key, span in ranges.items() if key == "train.lr" or key not in config},
        own_search=True,
        needs=("model.phrases", "model.similarities") if entrant.reads_phrases and not task.phrases else (),
        if_suited=True,
        task=task_name,
        data=task.description,
        kind=entrant.kind,
        handicap=entrant.handicap,
    )


def _study(entrants: Mapping[str, Entrant]) -> Study:
    arms = {
        preset: [_arm(*task, *entrant) for task in tasks.items() for entrant in entrants.items()]
        for preset, tasks in TASKS.items()
    }
    return Study(
        question="What does a person gain from each concept bottleneck model, on equal budgets?",
        base=_BASE,
        arms=ByPreset(**arms),
        seeds=ByPreset(1, 4, 5),
        samples=ByPreset(1, 8, 16),
        objective="area_score",
        artefacts=("the leaderboard",),
        protocol=PROTOCOL,
    )


def benchmark_of(model: str, config: Mapping[str, Any] | None = None, *, is_bottleneck: bool = False) -> Study:
    """The benchmark for one model of your own. Its report puts the shipped results of all the others beside it.

    Both learning rates are searched, and so is each range in the model's `search`, on the budget that every model has.

    Args:
        model: The name that you registered it under.
        config: Its own `model.*` keys, where their defaults aren't what you want.
        is_bottleneck: Whether the input reaches the class only through what a correction replaces. Otherwise it is
            ranked among the models with a side channel.

    Examples:
        >>> study = benchmark_of("mine", {"model.width": 32}, is_bottleneck=True)
    """
    kind = ModelKind.BOTTLENECK if is_bottleneck else ModelKind.SIDE_CHANNEL
    return _study({model: Entrant(kind, config or {})})


STUDY = _study(ENTRANTS)

if __name__ == "__main__":
    STUDY.main()
