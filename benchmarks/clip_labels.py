"""Whether CLIP can label the concepts of training images in a person's place, on CUB's first 50 classes.

Each phrase's cosine is averaged over a class's training images. A class has the concept if that mean is above the mean
over classes. Validation and test keep people's labels.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.metrics import roc_auc_score

import cbmcore
from benchmarks.harness import workloads
from cbmcore.data.clip import read_phrases, similarities
from cbmcore.models.encoders.backbones import BackboneConfig
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.training.features import network_inputs
from sweeps.benchmark import BIRD_PHRASES, SMALL_CLIP
from sweeps.protocols import CUB_50

_TRAINING = {"data.name": "arrays", "train.epochs": 36, "train.head_lr": 1e-2}


def run(scratch: Path) -> Iterator[str]:
    folder = workloads.cub_folder()
    if folder is None:
        yield "It needs CUB's photographs, in CBMSWEEP_TEST_DATA."
        return
    task = CUB_50 | {"train.epochs": 36}
    data = cbmcore.load("cub", folder, votes=task["data.votes"], max_classes=task["data.max_classes"])
    features = network_inputs(data.inputs, Pipeline.of(BackboneConfig(name=task["backbone.name"]), data.inputs))[:]
    train = data.rows("train")
    cosines = similarities(data.inputs, read_phrases(BIRD_PHRASES), SMALL_CLIP)
    by_class = np.stack([cosines[train[data.labels[train] == y]].mean(0) for y in range(len(data.target.values))])
    scores = (by_class - by_class.mean(0))[data.labels[train]]
    truth = data.concept_values[train]
    areas = [roc_auc_score(true, score) for true, score in zip(truth.T, scores.T, strict=True) if true.std()]
    yield f"CLIP's class means against people's labels: AUROC {fmean(areas):.2f}"
    for labeller, labels in (("people", truth), ("CLIP", scores > 0)):
        values = data.concept_values.copy()
        values[train] = labels
        labelled = replace(data, inputs=cbmcore.Vectors(np.array(features)), concept_values=values)
        file = scratch / f"{labeller}.npz"
        workloads.save(labelled, file)
        for name in ("cbm", "minimal", "evidence"):
            found = cbmcore.evaluate(cbmcore.train(_TRAINING | {"model.name": name}, file))
            plain, corrected = (found[metric, len(data.concepts)] for metric in ("accuracy", "corrected_accuracy"))
            yield f"{name}, labelled by {labeller}: {plain:.1%} accurate, and {corrected:.1%} with people's corrections"
