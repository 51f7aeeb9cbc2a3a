"""Reading new labelled data in an export's own terms, without what the model was trained or tuned on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.dataset import Dataset
from cbmcore.data.inputs import samples_of
from cbmcore.data.outside import TrainedOn, read_outside_data
from cbmcore.exporting.cases import trained_of
from cbmcore.exporting.predictor import Predictor
from cbmcore.models.layers.batch import Batch
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.progress import progress
from cbmcore.training.observed import Observed

_BATCH = 32


def observe_outside_data(model: Predictor, path: Path, keys: Mapping[str, Any]) -> tuple[Observed, Tensor]:
    """Encode the labelled rows that are new to the model. Also return [N] which of them are unfamiliar to it."""
    blueprint = model.deployed.blueprint
    trained_on = TrainedOn(
        trained_of(model),
        blueprint.decimal,
        [part.preprocessing.decoding for part in blueprint.each_input if part.preprocessing],
        model.seen_hashes,
        model.seen_subjects,
        model.description["provenance"].get("config", {}).get("data.subgroups", ""),
    )
    dataset = read_outside_data(trained_on, path, keys)
    deployed = model.deployed
    samples = samples_of(dataset.inputs)
    cut = sum(map(model.is_cut, samples))
    if cut:
        dataset = dataset.noting(f"{cut:,} of {len(samples):,} texts are too long for the encoder, and are cut.")
    starts = range(0, len(samples), _BATCH)
    encoded = []
    for start in progress(starts, "Encoding", len(starts)):
        batch = samples[start : start + _BATCH]
        encoded += model.encode_prepared(list(map(model.prepare, batch)), batch)

    state = torch.stack([sample.state for sample in encoded])
    network = deployed.network
    concepts = torch.from_numpy(dataset.concept_values).to(state.device)
    target = torch.from_numpy(dataset.labels).to(state.device)
    if not dataset.is_classification:
        target = (target - network.target_scale[0]) / network.target_scale[1]
    order = np.arange(len(dataset.concepts))
    truth = Batch(*network.model.columns.encode(concepts), target)
    rule_of = deployed.rules.__getitem__ if deployed.rules else None
    seen = Observed(network, dataset, order, 0, "test", np.arange(len(dataset)), state, truth, rule_of)
    return seen, torch.tensor([sample.is_unfamiliar for sample in encoded], device=state.device)


def peoples_answers(dataset: Dataset) -> Array:
    """Return [N, R, K] each rater's own answers. Without raters, the concept columns are one person's."""
    return dataset.ratings.concepts if dataset.ratings else dataset.concept_values[:, None]
