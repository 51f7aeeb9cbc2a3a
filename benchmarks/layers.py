"""What an encoder's inner layers give on validation, and what reading them costs.

Each model has `custom`'s settings and one seed, and nothing is searched. The scores need `CBMSWEEP_TEST_DATA`, and take
about five minutes once the features are cached.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import cbmcore
from benchmarks.harness.measuring import medians
from cbmcore.models.encoders.backbones import Backbone, BackboneConfig
from cbmcore.training.config import RunConfig
from cbmcore.training.run import prepare_caches
from sweeps.custom import DINO

CUSTOM: dict[str, Any] = {
    "backbone.for_images": DINO,
    "model.categorical": "softmax",
    "model.dropout": 0.2,
    "train.epochs": 20,
    "train.batch_size": 64,
    "train.lr": 1e-3,
    "train.head_lr": 2e-2,
    "train.weight_decay": 0.05,
    "train.balance_classes": True,
}
TASKS = {"wbcatt": "wbcatt", "birds200/with_people.yaml": "table", "cebab": "cebab"}
MODELS: dict[str, dict[str, Any]] = {"cbm": {"model.concept_weight": 0.3}, "evidence": {}}


def validation_scores(root: Path, data: str) -> Iterator[str]:
    task = CUSTOM | {"data.name": TASKS[data]}
    dataset = cbmcore.load(TASKS[data], root / data)
    every_layer = RunConfig.parse(task | {"model.name": "cbm", "backbone.layers": "quarters,output"})
    prepare_caches([(every_layer.resolve(dataset), dataset)])
    for name, keys in MODELS.items():
        for layers in ("output", "quarters"):
            config = task | keys | {"model.name": name, "backbone.layers": layers}
            if name == "evidence":
                del config["model.categorical"]
            scores = cbmcore.evaluate(cbmcore.train(config, root / data), split="val", metrics=["accuracy"])
            accuracy, f1 = (scores[metric, len(dataset.concepts)] for metric in ("accuracy", "concept_macro_f1"))
            yield f"{data}, {name}, {layers}: accuracy {accuracy:.1%}, concept macro F1 {f1:.1%}"


@torch.no_grad()
def extraction_times() -> Iterator[str]:
    choices = ("output", "3,6,9,12,output", "6")
    images = torch.randn(8, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    configs = [BackboneConfig(name=DINO.partition("@")[0], pretrained=False, layers=layers) for layers in choices]
    times = medians([partial(Backbone(config, (224, 224)).eval(), images) for config in configs], 9)
    for layers, time in zip(choices, times, strict=True):
        yield f"DINOv2-small, layers {layers}: {len(images) / time:.1f} images/s, {time / times[0]:.0%} of the time"


def run(scratch: Path) -> Iterator[str]:
    yield from extraction_times()
    root = os.environ.get("CBMSWEEP_TEST_DATA")
    for data in TASKS if root else ():
        yield from validation_scores(Path(root or ""), data)
