"""Seeded runs of every model. samples/seeded.json pins their losses and metrics, each with its version.

After a change that is meant to alter a value, raise that training's or part's version and run
`PYTHONPATH=tests python tests/seeded.py`. It refuses to pin a new value under an old version.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import cbmcore
from cbmcore.built_in import MODELS
from cbmcore.config.registry import is_builtin
from cbmcore.evaluation.evaluator import EvalConfig, Evaluation
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import fit
from cbmcore.training.run import Run
from cbmcore.training.versions import training_version
from sweeps.protocols import AS_PUBLISHED

from support import SAMPLES, blobs, model_config

FILE = SAMPLES / "seeded.json"
CASES = {name: {"model.name": name} for name, model in MODELS.entries.items() if is_builtin(model)} | {
    "cbm sequential": {"model.name": "cbm", "train.mode": "sequential", "model.correction": "percentile"},
    "cbm independent, balanced": {"model.name": "cbm", "train.mode": "independent", "train.balance_concepts": True},
    "matryoshka shared head": {"model.name": "matryoshka", "model.shared_head": True, "train.head_lr": 0.05},
    "matryoshka random level": {"model.name": "matryoshka", "model.level_sampling": "random"},
    "evidence": {"model.name": "evidence", "model.side_probe": False},
    "evidence with a probe": {"model.name": "evidence"},
    "ecbm": {"model.name": "ecbm", "model.class_inference": "descent"},
    "ecbm with exact classes": {"model.name": "ecbm"},
    "scbm global": {"model.name": "scbm", "model.covariance": "global"},
}
# The papers' four models are pinned as they were published, and two of them with their default corrections too.
for case, keys in CASES.items():
    known = MODELS[keys["model.name"]].Config.dotted_keys()
    if "model.training_corrections" in known:
        CASES[case] = {key: value for key, value in AS_PUBLISHED.items() if key in known} | keys
CASES |= {f"{name} with corrections": {"model.name": name} for name in ("matryoshka", "minimal")}
# With seed 0, rounding alone moves these two: IntCEM then has a first gradient of 8e-9, which Adam makes a whole step.
# A case must keep its values when its initial weights are changed in their last digit, as another CPU would do.
SEEDS = {"intcem": 1, "sparse": 1}
EVALUATION = {
    "metrics": "leakage,calibration,stopping_rule,latent_density",
    "policies": "prefix,random:group,confidence,oracle,prefix:error=0.1,interview",
}


def measure(case, table):
    """The loss of each epoch, and each part's metrics and curves on the test split."""
    config = model_config(CASES[case]["model.name"], table) | CASES[case] | {"train.epochs": 6}
    run = Run(RunConfig.parse(config), cbmcore.load("table", table), SEEDS.get(case, 0))
    losses = {f"epoch {epoch.number}": epoch.losses["loss"] for epoch in fit(run)}
    found = {"training": (training_version(run.config, run.dataset), losses)}
    evaluation = Evaluation(run)
    for part in EvalConfig(**EVALUATION).parts():
        result = evaluation.measure(part, "test", repeats=2)
        values = {f"{m.metric} at {m.level}": m.value for m in result.measurements}
        for name, columns in result.other_rows:
            if name == "interventions":
                values[f"{columns['policy']} curve, {columns['head']} head"] = np.mean(columns["accuracy"])
            elif name == "pictures":
                values[f"{columns['series']} x"] = np.mean(columns["x"])
            elif name == "concept_predictions":
                values["mean concept probability"] = np.mean(columns["predicted"])
        found[part.name] = part.version_for(type(run.model)), values
    return {
        part: {"version": version} | {name: round(float(value), 6) for name, value in values.items()}
        for part, (version, values) in found.items()
    }


def close_to(pinned, part):
    return pytest.approx(pinned, rel=2e-3, abs=0 if part == "training" else 0.015)


def changed_under_one_version(pinned, measured):
    """The parts whose values differ although neither their own version nor the training's does."""
    if pinned["training"]["version"] != measured["training"]["version"]:
        return []
    return [
        part
        for part, values in pinned.items()
        if values["version"] == measured[part]["version"]
        and {name: measured[part].get(name) for name in values} != close_to(values, part)
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "table.csv"
        blobs().to_csv(table, index=False)
        new = {case: measure(case, table) for case in CASES}
    for case, old in json.loads(FILE.read_text()).items():
        parts = changed_under_one_version(old, new[case])
        if parts:
            sys.exit(f"{case}: raise the version of {', '.join(parts)}, whose values have changed.")
    FILE.write_text(json.dumps(new, indent=1) + "\n")
