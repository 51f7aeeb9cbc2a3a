"""The data that both sides of a comparison train on."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import cbmcore
from cbmcore import Dataset, DataSource, Variable, Vectors, register_dataset
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.training.features import network_inputs


def cub_folder() -> Path | None:
    root = os.environ.get("CBMSWEEP_TEST_DATA")
    return Path(root) / "cub" if root else None


def cub_shaped(sizes: tuple[int, int, int] = (4796, 1198, 5794), classes: int = 200, width: int = 112) -> Dataset:
    """Synthetic features with the full CUB's shape."""
    rng = np.random.default_rng(0)
    labels = np.arange(sum(sizes)) % classes
    concepts = (rng.random((classes, width)) < 0.2)[labels]
    features = concepts @ rng.normal(size=(width, 512)) + rng.normal(0, 21, (len(labels), 512))
    variables = tuple(Variable(f"c{j}") for j in range(width))
    return Dataset(
        Vectors(features.astype("f4")),
        variables,
        concepts,
        Variable.numbered("y", classes),
        labels,
        np.repeat([0, 1, 2], sizes),
    )


def cub_features() -> tuple[Dataset, str]:
    """Real ResNet-18 features of the CUB copy under `CBMSWEEP_TEST_DATA`, or else a synthetic stand-in."""
    folder = cub_folder()
    if folder is None:
        return cub_shaped((1200, 300, 1400), 50), "synthetic features"
    data = cbmcore.load("cub", folder)
    features = network_inputs(data.inputs, Pipeline.of(BackboneConfig(name="resnet18.a1_in1k"), data.inputs))[:]
    return replace(data, inputs=Vectors(np.array(features))), f"{len(data):,} CUB images' features"


def save(data: Dataset, file: Path) -> None:
    assert isinstance(data.inputs, Vectors)
    np.savez(file, features=data.inputs.values, concepts=data.concept_values, labels=data.labels, split=data.split)


@register_dataset("arrays")
class Arrays(DataSource):
    """What `save` wrote."""

    def read(self, path: Path | None) -> Dataset:
        arrays = np.load(str(path))
        concepts = tuple(Variable(f"c{j}") for j in range(arrays["concepts"].shape[1]))
        target = Variable.numbered("y", arrays["labels"].max() + 1)
        return Dataset(
            Vectors(arrays["features"]), concepts, arrays["concepts"], target, arrays["labels"], arrays["split"]
        )


def save_as_table(data: Dataset, file: Path) -> None:
    """As a user's own table, which every release reads."""
    assert isinstance(data.inputs, Vectors)
    columns: dict[str, object] = {"label": data.labels, "split": np.array(["train", "val", "test"])[data.split]}
    for j, concept in enumerate(data.concepts):
        columns[f"{concept.group or j // 4}::c{j}"] = data.concept_values[:, j].astype(int)
    columns |= {f"feature:{j}": column for j, column in enumerate(data.inputs.values.T)}
    pd.DataFrame(columns).astype({"label": str}).assign(label=lambda frame: "c" + frame.label).to_parquet(file)
