"""What an export's check for unfamiliar inputs flags, on DINOv2-small's features of birds and of blood cells.

It needs `CBMSWEEP_TEST_DATA`, and takes seconds once the features are cached.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import cbmcore
from cbmcore.exporting.familiarity import MOST_ROWS, Familiarity
from cbmcore.training.config import RunConfig
from cbmcore.training.features import network_inputs
from cbmcore.training.run import pipeline_of
from sweeps.protocols import DINO

TASKS = {"birds200/dataset.yaml": "table", "wbcatt": "wbcatt"}
Splits = dict[str, tuple[Tensor, Tensor]]
"""Each split's features and classes, in a random order."""


def splits_of(root: Path, data: str) -> Splits:
    dataset = cbmcore.load(TASKS[data], root / data)
    config = RunConfig.parse({"data.name": TASKS[data], "model.name": "probe"} | DINO).resolve(dataset)
    features = torch.tensor(network_inputs(dataset.inputs, pipeline_of(config, dataset.inputs))[:])
    splits = {}
    for split in ("train", "val", "test"):
        rows = torch.from_numpy(dataset.rows(split))
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        splits[split] = features[rows], torch.from_numpy(dataset.labels)[rows]
    return splits


def flagged(splits: Splits, classes: int, inputs: Tensor) -> str:
    """Fit the check to the first few classes, on standardised features as a run does, and count what it flags."""
    std, mean = torch.std_mean(splits["train"][0][splits["train"][1] < classes], 0)
    fitted_to = []
    for features, labels in (splits["train"], splits["val"]):
        fitted_to += [((features - mean) / std)[labels < classes][:MOST_ROWS], labels[labels < classes][:MOST_ROWS]]
    is_unfamiliar = Familiarity.fit(*fitted_to).is_unfamiliar((inputs - mean) / std)
    return f"{int(is_unfamiliar.sum()):,} of {len(inputs):,}"


def run(scratch: Path) -> Iterator[str]:
    root = os.environ.get("CBMSWEEP_TEST_DATA")
    found = {data: splits_of(Path(root), data) for data in TASKS} if root else {}
    for (data, own), other in zip(found.items(), reversed(found.values()), strict=True):
        features, labels = own["test"]
        classes = int(labels.max()) + 1
        kept = classes * 4 // 5
        yield (
            f"{data}: flags {flagged(own, classes, features)} of its own test images, "
            f"{flagged(own, classes, other['test'][0])} of the other kind, and "
            f"{flagged(own, kept, features[labels >= kept])} of the last fifth of its classes, if those are held out"
        )
