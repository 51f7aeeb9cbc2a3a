"""Seeded runs of every model, whose losses and metrics are pinned in samples/seeded.json."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

import cbmcore
from cbmcore.base.registry import is_builtin
from cbmcore.built_in import MODELS
from cbmcore.evaluation.evaluator import EvalConfig, Evaluation
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import fit
from cbmcore.training.run import Run

from support import SAMPLES, blobs, model_config

FILE = SAMPLES / "seeded.json"
CASES = {name: {"model.name": name} for name, model in MODELS.entries.items() if is_builtin(model)} | {
    "cbm sequential": {"model.name": "cbm", "train.mode": "sequential", "model.correction": "percentile"},
    "cbm independent, balanced": {"model.name": "cbm", "train.mode": "independent", "train.balance_concepts": True},
    "matryoshka shared head": {"model.name": "matryoshka", "model.shared_head": True, "train.head_lr": 0.05},
    "matryoshka random level": {"model.name": "matryoshka", "model.level_sampling": "random"},
    "scbm global": {"model.name": "scbm", "model.covariance": "global"},
}
EVALUATION = {
    "metrics": "leakage,calibration,stopping_rule",
    "policies": "prefix,random:group,confidence,oracle,prefix:error=0.1",
}


def measure(case, table):
    """The loss of each epoch, and each part's metrics and curves on the test split."""
    config = model_config(CASES[case]["model.name"], table) | CASES[case] | {"train.epochs": 6}
    run = Run(RunConfig.parse(config), cbmcore.load("table", table))
    values = {"training": {f"epoch {epoch.number}": epoch.losses["loss"] for epoch in fit(run)}}
    evaluation = Evaluation(run, repeats=2)
    for part in EvalConfig(**EVALUATION).parts():
        values[part] = {}
        for name, columns in evaluation.blocks(part, "test"):
            if name == "metrics":
                rows = zip(columns["metric"], columns["level"], columns["value"], strict=True)
                values[part] |= {f"{metric} at {level}": value for metric, level, value in rows}
            elif name == "interventions":
                values[part][f"{columns['policy']} curve, {columns['head']} head"] = np.mean(columns["accuracy"])
    return {part: {name: round(float(value), 6) for name, value in own.items()} for part, own in values.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        blobs().to_csv(table := Path(folder) / "table.csv", index=False)
        FILE.write_text(json.dumps({case: measure(case, table) for case in CASES}, indent=1) + "\n")
