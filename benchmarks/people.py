"""What real people's answers give each model on birds200, CEBaB and WBCAtt, as test accuracy over three seeds.

Nothing is searched. It needs `CBMSWEEP_TEST_DATA`, and takes about ten minutes once the features are cached.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cbmcore
from cbmcore.evaluation.curves.corrections import mean_curve
from cbmcore.evaluation.curves.interventions import PolicyTuning, Simulation
from cbmcore.evaluation.experts.interview import Trust
from cbmcore.evaluation.experts.simulated import has_recorded_answers
from cbmcore.evaluation.experts.trust import fit_weighing
from cbmcore.evaluation.part import Context
from cbmcore.evaluation.policies.policy import parse_policy
from cbmcore.runtime.arrays import Array
from cbmcore.training.run import Run
from sweeps.protocols import DINO, FROZEN

SEEDS = range(3)
REPEATS = 3
QUESTIONS = (0, 1, 2, 4)
TRAINING = {key: value for key, value in FROZEN.items() if not key.startswith("eval.")}
MODELS: dict[str, dict[str, Any]] = {
    "cbm": {"model.concept_weight": 0.1},
    "matryoshka": {"model.concept_weight": 0.1},
    "minimal": {"model.concept_weight": 0.1},
    "evidence": {"train.lr": 1e-3},
    "probe": {"train.head_lr": 3e-3},
}
SMALL = {"model.dropout": 0.2, "train.weight_decay": 0.05}
TASKS: dict[str, dict[str, Any]] = {
    "birds200/with_people.yaml": DINO | {"data.name": "table", "train.epochs": 30},
    "cebab": SMALL
    | {"data.name": "cebab", "backbone.name": "hf:sentence-transformers/all-MiniLM-L6-v2", "train.epochs": 12},
    "wbcatt": SMALL | {"data.name": "wbcatt", "train.epochs": 18},
}


def _on_recorded_answers(run: Run) -> dict[str, Array]:
    """All curves are of the samples that have such answers."""
    seen = run.observe("test")
    seen = seen.take(has_recorded_answers(seen).nonzero()[:, 0])
    labels = ["interview:second", "interview"]
    if not run.model.no_concepts:
        labels += ["confidence:second", "confidence"]
    curves = {label: mean_curve(seen, parse_policy(label), Context(run.observe, REPEATS)) for label in labels}
    return {label: curve.score.mean(0).numpy() for label, curve in curves.items()}


def on_answer_rates(run: Run) -> dict[str, Array]:
    """With the rates known to the model, withheld from it, and with the class table trusted as a fact."""
    seen = run.observe("test")
    validation = run.observe("val")
    at_the_rates = fit_weighing(validation)
    cautious = fit_weighing(replace(validation, dataset=replace(run.dataset, answer_rates=None)))

    def curve(label: str, weighing: object) -> Array:
        simulation = Simulation(seen, parse_policy(label), PolicyTuning(weighing))
        return torch.cat([simulation.curve().score for _ in range(REPEATS if ":" in label else 1)]).mean(0).numpy()

    curves = {
        "at the rates": curve("interview:rates", at_the_rates),
        "rates withheld": curve("interview:rates", cautious),
        "rates withheld, and the labels as answers": curve("interview", cautious),
    }
    if run.model.no_concepts:
        table = cautious.answer_model.table
        cautious.answer_model.table = torch.where(table > 0.5, 0.99, 0.01)
        curves["the class table trusted, and the labels"] = curve("interview", replace(cautious, trust=Trust(1, 0)))
    return curves


def summary(curves: list[Array]) -> str:
    mean = 100 * np.mean(curves, 0)
    points = ", ".join(f"{mean[k]:.1f} after {k}" for k in (*QUESTIONS, len(mean) - 1))
    return f"{points}; the worst loss is {mean[0] - mean.min():.1f}"


def run(scratch: Path) -> Iterator[str]:
    root = os.environ.get("CBMSWEEP_TEST_DATA")
    if not root:
        yield "skipped, since CBMSWEEP_TEST_DATA names no folder with birds200/, cebab/ and wbcatt/"
        return
    for data, task in TASKS.items():
        for name, keys in MODELS.items():
            curves = defaultdict(list)
            for seed in SEEDS:
                trained = cbmcore.train(TRAINING | task | keys | {"model.name": name}, Path(root, data), seed)
                measure = on_answer_rates if trained.dataset.recorded_answers is None else _on_recorded_answers
                for label, curve in measure(trained).items():
                    curves[label].append(curve)
            for label, of_seeds in curves.items():
                yield f"{data}, {name}, {label}: {summary(of_seeds)}"
