"""One config, one dataset and one seed: the network, its data, and what it makes of each split."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cbmcore.base.arrays import Array
from cbmcore.base.device import best_device, resolve_precision
from cbmcore.base.progress import PULSE
from cbmcore.data.dataset import Dataset
from cbmcore.data.images import Noise
from cbmcore.data.inputs import Inputs, Texts, Vectors
from cbmcore.data.ordering import rank_concepts
from cbmcore.models.parts.backbones import hub_encoder_for, preprocessing_for
from cbmcore.models.parts.small_networks import BUILT_IN
from cbmcore.models.protocol import Batch
from cbmcore.training.config import RunConfig
from cbmcore.training.features import Extraction, network_inputs
from cbmcore.training.feed import RESIDENT_BYTES, Feed, MappedRows
from cbmcore.training.network import Blueprint, Network
from cbmcore.training.observed import Observed
from cbmcore.training.parallel import SingleProcess

CALIBRATION_ROWS = 2048
"""Between epochs, so many training samples set the values that corrections write."""


def precision_of(config: RunConfig, inputs: Inputs) -> str:
    is_small = config.backbone.name in BUILT_IN or isinstance(inputs, Vectors)
    return "fp32" if is_small else resolve_precision(config.train.precision, best_device())


def prepare_caches(config: RunConfig, dataset: Dataset) -> None:
    """Build whatever runs of this config share on a node, and fetch the weights that they start from."""
    precision = precision_of(config, dataset.inputs)
    network_inputs(dataset.inputs, config.backbone, precision)
    if dataset.test_noise:
        _noisy_test_inputs(config, dataset, precision)
    config.model.side_inputs(dataset)


def extractions(config: RunConfig, dataset: Dataset) -> list[Extraction]:
    """Those of its caches that a frozen backbone fills."""
    inputs, precision = dataset.inputs, precision_of(config, dataset.inputs)
    if isinstance(inputs, Vectors) or not config.backbone.frozen:
        return []
    found = [Extraction(inputs, config.backbone, precision)]
    if dataset.test_noise:
        found.append(replace(found[0], inputs=inputs.take(dataset.rows("test")), noise=Noise(dataset.test_noise)))
    return found


def _noisy_test_inputs(config: RunConfig, dataset: Dataset, precision: str) -> Array:
    return network_inputs(
        dataset.inputs.take(dataset.rows("test")), config.backbone, precision, Noise(dataset.test_noise)
    )


class Run:
    """Every statistic here (order, scales, imbalance weights, correction values) comes from train alone."""

    def __init__(
        self,
        config: RunConfig,
        dataset: Dataset,
        seed: int = 0,
        parallel: SingleProcess | None = None,
        fresh: bool = True,
        order: Array | None = None,
    ) -> None:
        """For a network whose own weights are about to be loaded, `fresh=False` skips the pretrained ones, and `order`
        gives the concepts that it was trained with."""
        config = config.resolve(dataset)
        self.config, self.dataset, self.seed = config, dataset, seed
        self.parallel, self.device = parallel or SingleProcess(), best_device()
        self.ranking = rank_concepts(dataset, config.model.order, seed)
        self.order = self.ranking.order[: config.concept_count(dataset)] if order is None else order
        inputs, precision = dataset.inputs, precision_of(config, dataset.inputs)
        self._inputs = network_inputs(inputs, config.backbone, precision)
        self._has_vectors = config.backbone.frozen or isinstance(inputs, Vectors)
        self._side = config.model.side_inputs(dataset)
        self._feeds: dict[str, Feed] = {}

        torch.manual_seed(seed)
        blueprint = Blueprint(
            config.backbone,
            config.model,
            tuple(dataset.concepts[j] for j in self.order),
            dataset.target,
            None if isinstance(inputs, Vectors | Texts) else preprocessing_for(config.backbone, inputs),
            self._inputs.shape[1] if self._has_vectors else 0,
            0 if self._side is None else self._side.shape[1],
            precision,
            hub_encoder_for(config.backbone, inputs),
            inputs.names if isinstance(inputs, Vectors) else (inputs.column,) if isinstance(inputs, Texts) else (),
        )
        self.network = Network(blueprint, fresh).to(self.device)
        self.model = self.network.model
        self._fit_statistics()
        if fresh:
            self.model.prepare(self.feed("train").truth, lambda split: self.infer(split, "features"))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)

    def _fit_statistics(self) -> None:
        rows, train = self.dataset.rows("train"), self.config.train
        concepts = self._tensor(self.dataset.concept_values[rows][:, self.order])
        self.model.columns.fit(concepts, train.balance_concepts, train.balance_scope)
        if self._has_vectors:
            std, mean = torch.std_mean(self._tensor(self._inputs[rows]), 0)
            self.network.vector_mean = mean
            # A backbone's features share one scale. A table's columns each have their own unit.
            noise = 1e-7 * mean.abs() if isinstance(self.dataset.inputs, Vectors) else 1e-6 * std.mean()
            self.network.vector_std = torch.where(std > noise, std, 1)
        labels = self._tensor(self.dataset.labels[rows])
        if not self.model.is_classifier:
            self.network.target_scale = torch.stack([labels.mean(), labels.std().clamp(min=1e-12)])
        elif train.balance_classes:
            counts = labels.bincount(minlength=self.model.outputs)
            self.model.class_weight = len(labels) / (counts.count_nonzero() * counts.clamp(min=1))

    def feed(self, split: str) -> Feed:
        if split not in self._feeds:
            rows = self.dataset.rows(split)
            target = self._tensor(self.dataset.labels[rows])
            if not self.model.is_classifier:
                target = (target - self.network.target_scale[0]) / self.network.target_scale[1]
            concepts = self.model.columns.encode(self._tensor(self.dataset.concept_values[rows][:, self.order]))
            self._feeds[split] = Feed(self._inputs_of(split), Batch(*concepts, target))
        return self._feeds[split]

    def _inputs_of(self, split: str) -> Tensor | MappedRows:
        cache, rows = self._inputs, self.dataset.rows(split)
        if split == "test" and self.dataset.test_noise:
            cache = _noisy_test_inputs(self.config, self.dataset, self.network.blueprint.precision)
            rows = np.arange(len(cache))
        if self._has_vectors:
            vectors = self.network.standardise(self._tensor(cache[rows]))
            return vectors if self._side is None else torch.cat([vectors, self._tensor(self._side[rows])], 1)
        if self.network.preprocessing and cache.nbytes <= RESIDENT_BYTES:
            return self._tensor(cache[rows])
        return MappedRows(cache, rows, self.device)

    @torch.no_grad()
    def infer(self, split: str, until: Literal["features", "state"] = "state", index: Tensor | None = None) -> Tensor:
        """Features or states without augmentation. Workers share the samples, and each is computed once."""
        self.network.eval()
        self.parallel.follow_leader(list(self.network.backbone.buffers()) if self.network.backbone else [])
        feed = self.feed(split)
        index = torch.arange(len(feed)) if index is None else index
        mine = index.tensor_split(self.parallel.size)[self.parallel.rank]
        finish: Callable[[Tensor], Tensor] = self.model.encode if until == "state" else lambda features: features
        train = self.config.train
        size = 4096 if self._has_vectors else max(8, train.batch_size // train.accumulation)
        rows = mine if len(mine) else index[:1]  # A worker with no samples still needs the result's shape.
        parts = []
        for part in rows.split(size):
            PULSE.beat()
            parts.append(finish(self.network.features(feed.select(part)[0])[0]))
        return self.parallel.concatenate(torch.cat(parts)[: len(mine)])

    def features_alone(self, split: str) -> Tensor:
        """The backbone's features, without the other workers."""
        alone = copy(self)
        alone.parallel = SingleProcess()
        return alone.infer(split, "features")

    def observe(self, split: str, most: int | None = None) -> Observed:
        """The model's states on a split, or on a seeded sample of at most so many of its rows."""
        feed = self.feed(split)
        index = torch.arange(len(feed))
        if most is not None and len(feed) > most:
            index = torch.randperm(len(feed), generator=torch.Generator().manual_seed(0))[:most]
        truth = Batch(*(values[index.to(self.device)] for values in feed.truth))
        rows = self.dataset.rows(split)[index.numpy()]
        state = self.infer(split, index=index)
        return Observed(self.network, self.dataset, self.order, self.seed, split, rows, state, truth)

    def calibrate(self, most: int | None = None) -> Observed:
        """Set the values that corrections write, from the training set, whose observation is returned."""
        train = self.observe("train", most)
        self.model.calibrate(train.state, train.truth)
        return train
