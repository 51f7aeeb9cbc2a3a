"""Fine-tuning ResNet-18 from JPEG files, against a plain fp32 DataLoader loop and against the model alone."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import datasets, transforms

from benchmarks.harness.measuring import medians
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.runtime.device import autocast, best_device
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import Trainer
from cbmcore.training.run import Run

BATCH = 32
ROUNDS = 3
IMAGES = 4096 if torch.cuda.is_available() else 128


def photos(folder: Path) -> Dataset:
    """Smooth random images of a CUB photo's usual size."""
    rng = np.random.default_rng(0)
    labels = np.arange(IMAGES) % 8
    names = [f"{label}/{i}.jpg" for i, label in enumerate(labels)]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=(40, 50, 3), dtype=np.uint8)).resize((500, 375)).save(folder / name)
    concepts = tuple(Variable(f"c{j}") for j in range(112))
    return Dataset(
        ImageFiles(folder, np.array(names)),
        concepts,
        rng.random((IMAGES, 112)) < 0.2,
        Variable.numbered("y", 8),
        labels,
        np.zeros(IMAGES),
    )


def tuned(data: Dataset, **changes: Any) -> Run:
    config = {"data.name": "cub", "model.name": "cbm", "backbone.frozen": False, "backbone.pretrained": False}
    return Run(
        RunConfig.parse(config | {"train.batch_size": BATCH, "train.epochs": 99, "train.augment": "crop"} | changes),
        data,
    )


def run(scratch: Path) -> Iterator[str]:
    ours = tuned(photos(scratch))
    device = best_device()
    precision = ours.network.blueprint.precision
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.ColorJitter(32 / 255, saturation=0.5),
        transforms.RandomHorizontalFlip(),
    ]
    folder = datasets.ImageFolder(
        scratch, transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.45, 0.22)])
    )
    loader = torch.utils.data.DataLoader(folder, BATCH, shuffle=True, num_workers=8 if device.type == "cuda" else 0)
    resident = [(images.to(device, memory_format=torch.channels_last), labels.to(device)) for images, labels in loader]

    def loop(batches: Any, precision: str, layout: torch.memory_format) -> Iterator[None]:
        model = timm.create_model("resnet18", num_classes=112).to(device, memory_format=layout)
        optimiser = torch.optim.AdamW(model.parameters(), fused=True)
        while True:
            for images, labels in batches:
                with autocast(device, precision):
                    loss = F.cross_entropy(model(images.to(device)), labels.to(device))
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            yield

    loops: list[Iterator[Any]] = [
        Trainer(ours).epochs(),
        loop(loader, "fp32", torch.contiguous_format),
        loop(resident, precision, torch.channels_last),
    ]
    mine, plain, alone = (IMAGES / time for time in medians([partial(next, side) for side in loops], ROUNDS))
    yield f"cbmsweep in {precision}: {mine:.1f} images/s"
    yield (
        f"a plain fp32 DataLoader loop: {plain:.1f} ({mine / plain:.2f}x); the model alone: {alone:.1f} "
        f"({mine / alone:.0%} of it)"
    )


if __name__ == "__main__":  # `make test-gpu` runs this alone, since `python -m benchmarks` needs every dependency.
    with tempfile.TemporaryDirectory() as folder:
        print("\n".join(run(Path(folder))))
