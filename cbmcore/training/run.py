"""One config, one dataset and one seed: the network, its data, and what it makes of each split."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.exposure import Exposure
from cbmcore.data.images.pixels import CLEAN, Noise
from cbmcore.data.inputs import Inputs, Vectors, decimal_mark, input_names, parts_of
from cbmcore.data.statistics.ordering import rank_concepts
from cbmcore.data.test_sets import parse_test_sets
from cbmcore.models.encoders.pipeline import Pipeline, check_texts
from cbmcore.models.encoders.small_networks import BUILT_IN
from cbmcore.models.protocol import Batch
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.device import best_device, fine_tuning_precision
from cbmcore.runtime.keyed_rows import JoinedRows
from cbmcore.runtime.progress import PULSE
from cbmcore.training.config import RunConfig
from cbmcore.training.features import Extraction, in_fewest_passes, network_inputs
from cbmcore.training.feed import RESIDENT_BYTES, Feed, MappedRows
from cbmcore.training.network import Blueprint, Network
from cbmcore.training.observed import Observed
from cbmcore.training.operating_threshold import check_validation
from cbmcore.training.parallel import SingleProcess
from cbmcore.training.parent import ParentWeights

CALIBRATION_ROWS = 2048
"""How many training samples set the values that corrections write, between epochs."""


def pipeline_of(config: RunConfig, inputs: Inputs) -> Pipeline:
    """The pipeline with which a new run of this config reads the inputs."""
    precision: str = config.train.precision
    if config.backbone.name in BUILT_IN or isinstance(inputs, Vectors):
        precision = "fp32"
    elif precision == "auto":
        precision = "fp32" if config.backbone.frozen else fine_tuning_precision(best_device())
    return Pipeline.of(config.backbone, inputs, precision)


def prepare_caches(runs: Sequence[tuple[RunConfig, Dataset]]) -> None:
    """Build whatever runs of these configs share on a node, and fetch the weights that they start from."""
    for extraction in extractions(runs).values():
        extraction.features()
    for config, dataset in runs:
        pipeline = pipeline_of(config, dataset.inputs)
        if not config.backbone.frozen:
            pipeline.build()
        network_inputs(dataset.inputs, pipeline)
        for further in _further_sets(config, dataset):
            if further.test_noise:
                _noisy_test_inputs(further, pipeline)
            else:
                network_inputs(further.inputs, pipeline)
        config.model.side_inputs(dataset)


def extractions(runs: Sequence[tuple[RunConfig, Dataset]]) -> dict[str, Extraction]:
    """Return by key the feature extractions that some configs need. One pass gives all the layers that they read."""
    return in_fewest_passes(extraction for run in runs for extraction in _extractions_of(*run))


def _extractions_of(config: RunConfig, dataset: Dataset) -> Iterator[Extraction]:
    if not config.backbone.frozen:
        return
    pipelines = pipeline_of(config, dataset.inputs).each_input
    sources = [(dataset.inputs, CLEAN)]
    for further in _further_sets(config, dataset):
        sources.append((further.inputs.take(further.rows("test")), Noise(further.test_noise)))
    for inputs, noise in sources:
        for part, pipeline in zip(parts_of(inputs), pipelines, strict=True):
            if not isinstance(part.given, Vectors) and len(part.given):
                yield Extraction(part.given, pipeline, noise)


def _further_sets(config: RunConfig, dataset: Dataset) -> list[Dataset]:
    return [further.load(dataset) for further in parse_test_sets(config.data.common("test_sets"))]


def _noisy_test_inputs(dataset: Dataset, pipeline: Pipeline) -> Array | JoinedRows:
    return network_inputs(dataset.inputs.take(dataset.rows("test")), pipeline, Noise(dataset.test_noise))


def _order_of(concepts: tuple[Variable, ...], dataset: Dataset, ranked: Array) -> Array:
    """The dataset's index of each of these concepts. Concepts of one name are taken in their ranked order."""
    places: dict[str, list[int]] = defaultdict(list)
    for j in ranked:
        places[dataset.concepts[j].name].append(j)
    return np.array([places[concept.name].pop(0) for concept in concepts])


class Run:
    """A network with its data. Every statistic (order, scales, weights, correction values) comes from train alone."""

    def __init__(
        self,
        config: RunConfig,
        dataset: Dataset,
        seed: int = 0,
        parallel: SingleProcess | None = None,
        trained: Blueprint | None = None,
        parent: ParentWeights | None = None,
    ) -> None:
        """Build the network, and fit its statistics on train.

        `trained` is the blueprint of weights that are about to be loaded. The run then has their concepts, and reads
        its inputs as they did. `parent` holds the weights that its training starts from.
        """
        config = config.resolve(dataset)
        self.config = config
        self.dataset = dataset
        self.seed = seed
        self.parallel = parallel or SingleProcess()
        self.device = best_device()
        self.ranking = rank_concepts(dataset, config.model.order, seed)

        inputs = dataset.inputs
        if trained:
            self.order = _order_of(trained.concepts, dataset, self.ranking.order)
            pipeline = trained.pipeline.with_backbone(config.backbone)
        else:
            self.order = self.ranking.order[: config.concept_count(dataset)]
            if parent:
                self.order = _order_of(parent.blueprint.concepts, dataset, self.ranking.order)
            pipeline = pipeline_of(config, inputs)
            check_texts(config.backbone, inputs)
            check_validation(dataset)
        self._inputs = network_inputs(inputs, pipeline)
        self._has_vectors = config.backbone.frozen or isinstance(inputs, Vectors)
        self._side = config.model.side_inputs(dataset)
        self._feeds: dict[str, Feed] = {}

        torch.manual_seed(seed)
        blueprint = Blueprint(
            backbone=config.backbone,
            model=config.model,
            concepts=tuple(dataset.concepts[j] for j in self.order),
            target=dataset.target,
            preprocessing=pipeline.preprocessing,
            vector_size=self._inputs.shape[1] if self._has_vectors else 0,
            side_inputs=0 if self._side is None else self._side.shape[1],
            precision=pipeline.precision,
            encoder=pipeline.encoder,
            input_names=input_names(inputs),
            decimal=decimal_mark(inputs),
            gaps=inputs.gaps if isinstance(inputs, Vectors) else self._gaps_of_parts(pipeline),
            parts=pipeline.parts,
            side_names=config.model.side_names(),
            reading=dataset.reading,
            standardised_width=trained.standardised_width if trained else 0,
        )
        if parent:
            blueprint = replace(blueprint, standardised_width=parent.standardised_width(config.backbone))
        self.inherited_exposure = parent.exposure if parent else None
        """What its ancestors were trained and tuned on."""
        self.network = Network(blueprint, load_weights=trained is None).to(self.device)
        self.model = self.network.model
        self._fit_statistics()
        if parent:
            parent.load_into(self.network)
        elif trained is None:
            self.model.prepare(self.feed("train").truth, lambda split: self.infer(split, "features"))

    @property
    def exposure(self) -> Exposure:
        """What has shaped its weights, through its ancestors too."""
        own = Exposure.of(self.dataset)
        return own | self.inherited_exposure if self.inherited_exposure else own

    def on_other_data(self, dataset: Dataset) -> Self:
        """Return the same network with another dataset of its concepts and classes, for this worker alone."""
        other = copy(self)
        other.parallel = SingleProcess()
        other.dataset = dataset
        other._feeds = {}
        if dataset.inputs is not self.dataset.inputs:
            other._inputs = network_inputs(dataset.inputs, self.network.blueprint.pipeline)
            other._side = self.config.model.side_inputs(dataset)
        return other

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)

    def _part_widths(self) -> list[int]:
        assert isinstance(self._inputs, JoinedRows)
        return [part.shape[1] for part in self._inputs.parts]

    def _gaps_of_parts(self, pipeline: Pipeline) -> tuple[int, ...]:
        if not pipeline.parts:
            return ()
        starts = accumulate(self._part_widths(), initial=0)
        return tuple(start + gap for part, start in zip(pipeline.parts, starts, strict=False) for gap in part.gaps)

    def _vector_scales(self, mean: Tensor, std: Tensor) -> Tensor:
        """Return what each feature is divided by.

        Each of a case's inputs gets the same total variance, so that thousands of an image's features don't drown a
        few variables.
        """
        parts = parts_of(self.dataset.inputs)
        widths = self._part_widths() if len(parts) > 1 else [len(std)]
        scales = []
        for part, its_mean, its_std in zip(parts, mean.split(widths), std.split(widths), strict=True):
            # A backbone's features share one scale. A table's columns each have their own unit.
            noise = 1e-7 * its_mean.abs() if isinstance(part.given, Vectors) else 1e-6 * its_std.mean()
            share = len(its_std) * len(parts) / len(std)
            scales.append(torch.where(its_std > noise, its_std * share**0.5, 1))
        return torch.cat(scales)

    def _fit_statistics(self) -> None:
        rows = self.dataset.rows("train")
        train = self.config.train
        concepts = self._tensor(self.dataset.concept_values[rows][:, self.order])
        self.model.columns.fit(concepts, train.balance_concepts, train.balance_scope)
        if self._has_vectors:
            vectors = self._tensor(self._inputs[rows])
            if self.network.blueprint.gaps:
                vectors = torch.where(vectors.isnan(), vectors.nanmean(0).nan_to_num(), vectors)
            std, mean = torch.std_mean(vectors, 0)
            self.network.vector_mean = mean
            self.network.vector_std = self._vector_scales(mean, std)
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

    def share_feeds(self, other: "Run") -> None:
        """Use another run's tensors of the data, if it has the same data and the same order of concepts."""
        if self.dataset is other.dataset and np.array_equal(self.order, other.order):
            self._feeds = other._feeds

    def _inputs_of(self, split: str) -> Tensor | MappedRows:
        cache = self._inputs
        rows = self.dataset.rows(split)
        if split == "test" and self.dataset.test_noise:
            cache = _noisy_test_inputs(self.dataset, self.network.blueprint.pipeline)
            rows = np.arange(len(cache))
        if self._has_vectors:
            vectors = self.network.standardise(self._tensor(cache[rows]))
            return vectors if self._side is None else torch.cat([vectors, self._tensor(self._side[rows])], 1)
        assert isinstance(cache, np.ndarray)
        if self.network.preprocessing and cache.nbytes <= RESIDENT_BYTES:
            return self._tensor(cache[rows])
        return MappedRows(cache, rows, self.device)

    @torch.no_grad()
    def infer(self, split: str, until: Literal["features", "state"] = "state", index: Tensor | None = None) -> Tensor:
        """Compute a split's features or states, without augmentation. The workers share the samples out."""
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

    def features_alone(self, split: str, index: Tensor | None = None, side: bool = False) -> Tensor:
        """The backbone's features, or the side inputs, of a split or of some of its rows, without other workers."""
        alone = copy(self)
        alone.parallel = SingleProcess()
        features, side_inputs = alone.infer(split, "features", index).tensor_split([self.model.problem.features], 1)
        return side_inputs if side else features

    def observe(self, split: str, most: int | None = None, validation: Observed | None = None) -> Observed:
        """Return the model's view of a split, or of a seeded sample of `most` rows, those with concepts first.

        Two classes are decided by a rule that is fitted to `validation`, which is observed here unless it is given.
        """
        seen = self.observe_states(split, most)
        if len(self.dataset.target.values) != 2:
            return seen
        is_validation = split == "val" and len(seen) == len(self.feed(split))
        validation = validation or (seen if is_validation else self.observe_states("val")).as_validation()
        return replace(seen, rule_of=validation.rule_of)

    def observe_states(self, split: str, most: int | None = None) -> Observed:
        """Observe a split without a decision rule, so that each answer is the head's likeliest class."""
        feed = self.feed(split)
        rows = self.dataset.rows(split)
        index = torch.arange(len(feed))
        if most is not None and len(feed) > most:
            index = torch.randperm(len(feed), generator=torch.Generator().manual_seed(0))
            is_unlabelled = ~np.isin(rows, self.dataset.labelled(rows))
            index = index[torch.from_numpy(is_unlabelled)[index].argsort(stable=True)[:most]]
        truth = Batch(*(values[index.to(self.device)] for values in feed.truth))
        state = self.infer(split, index=index)
        return Observed(self.network, self.dataset, self.order, self.seed, split, rows[index.numpy()], state, truth)

    def calibrate(self, most: int | None = None) -> Observed:
        """Set the values that corrections write, from the training set, whose observation is returned."""
        train = self.observe_states("train", most)
        self.model.calibrate(train.state, train.truth)
        return train
