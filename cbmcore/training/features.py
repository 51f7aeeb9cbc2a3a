"""What a network reads, computed once for all runs: decoded pixels, tokens, or a frozen backbone's features."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cbmcore.config.digests import digest
from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.images.pixels import CLEAN, Noise, cached_pixels, pixel_chunks
from cbmcore.data.inputs import InputPart, Inputs, SeveralInputs, Vectors
from cbmcore.data.texts.inputs import Texts
from cbmcore.data.texts.tokens import PADDING, trimmed
from cbmcore.models.encoders.backbones import Backbone
from cbmcore.models.encoders.inner_layers import OUTPUT
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.device import autocast, best_device
from cbmcore.runtime.keyed_rows import JoinedRows, KeyedRows
from cbmcore.runtime.progress import PULSE, progress
from cbmcore.training.inference import frozen_trace

_TEXTS_SORTED_AT_ONCE = 1024
_TEXTS_A_BATCH = 32
_LEAST_IN_A_SHARD = 64
_MOST_SHARDS = 128
_LEAST_FOR_A_TRACE = 200


def network_inputs(inputs: Inputs, pipeline: Pipeline, noise: Noise = CLEAN) -> Array | JoinedRows:
    """Return one row for each sample: its features, its tokens or its pixels."""
    if isinstance(inputs, SeveralInputs):
        return JoinedRows([_features_of_part(*pair) for pair in zip(inputs.parts, pipeline.parts, strict=True)])
    if isinstance(inputs, Vectors):
        return inputs.values.astype("float32", copy=False)
    if pipeline.backbone.frozen:
        return Extraction(inputs, pipeline, noise).features()
    if isinstance(inputs, Texts):
        return pipeline.tokeniser().cached(inputs)
    assert pipeline.preprocessing
    return cached_pixels(inputs, pipeline.preprocessing, noise)


def _features_of_part(part: InputPart, pipeline: Pipeline) -> Array | JoinedRows:
    """Return one row for each case, which is NaN where the case lacks this part."""
    if part.is_present.all():
        return network_inputs(part.given, pipeline)
    if not part.is_present.any():
        return np.full((len(part.is_present), pipeline.build(load_weights=False).width), np.nan, np.float32)
    given = network_inputs(part.given, pipeline)
    features = np.full((len(part.is_present), given.shape[1]), np.nan, np.float32)
    features[part.is_present] = given[:]
    return features


@dataclass(frozen=True, eq=False)
class Extraction:
    """The extraction of a frozen backbone's features.

    Each sample's are cached under its content, so that it is encoded once whichever dataset it is in. Each layer has a
    cache of its own, so that any choice of layers can be read from them. The work goes by shards of rows, so that it
    resumes, and so that nodes can share it.
    """

    inputs: ImageArray | ImageFiles | Texts
    pipeline: Pipeline
    noise: Noise = CLEAN

    @cached_property
    def key(self) -> str:
        """The same for extractions that differ only in their layers."""
        return digest(self.inputs.fingerprint, self.pipeline.with_layers([OUTPUT]).key(), self.noise.share)

    def _cache_of(self, layer: str) -> KeyedRows:
        return KeyedRows(f"features/{self.pipeline.with_layers([layer]).key()}")

    @cached_property
    def _caches(self) -> dict[str, KeyedRows]:
        return {layer: self._cache_of(layer) for layer in self.pipeline.layers}

    def _locked(self) -> AbstractContextManager[object]:
        """Lock all of this backbone's layers, by the cache of its output."""
        return self._cache_of(OUTPUT).locked()

    @cached_property
    def _sample_keys(self) -> list[str]:
        if not self.noise.share:
            return self.inputs.contents
        return [digest(content, self.noise.share, row) for row, content in enumerate(self.inputs.contents)]

    @property
    def starts(self) -> range:
        """The first row of each shard. One large file of images can only be read from its start, and is one shard."""
        least = {Texts: _TEXTS_SORTED_AT_ONCE, ImageFiles: _LEAST_IN_A_SHARD}.get(type(self.inputs), len(self.inputs))
        return range(0, len(self.inputs), least * math.ceil(len(self.inputs) / least / _MOST_SHARDS))

    def _is_missing(self, keys: list[str]) -> Array:
        """Return [layers, N] whether a layer's cache lacks a sample."""
        return ~np.stack([cache.has(keys) for cache in self._caches.values()])

    def missing_shards(self) -> list[int]:
        is_missing = self._is_missing(self._sample_keys)
        return [start for start in self.starts if is_missing[:, start : start + self.starts.step].any()]

    def shard(self, start: int, given: dict[str, Array] | None = None) -> dict[str, Array]:
        """Return a shard's features by layer. Those that a cache lacks are taken from `given`, or else computed."""
        keys = self._sample_keys[start : start + self.starts.step]
        with self._locked():
            is_missing = self._is_missing(keys)
            rows = np.flatnonzero(is_missing.any(0))
            if len(rows):
                features = {layer: given[layer][rows] for layer in given} if given else self._by_layer(start + rows)
                for (layer, cache), is_lacking in zip(self._caches.items(), is_missing[:, rows], strict=True):
                    if is_lacking.any():
                        cache.add([keys[row] for row in rows[is_lacking]], features[layer][is_lacking])
            return {layer: cache.rows(keys)[:] for layer, cache in self._caches.items()}

    def features(self) -> JoinedRows:
        with self._locked():
            missing = self.missing_shards()
            for start in progress(missing, f"Extracting {self.pipeline.backbone.name} features", len(missing)):
                self.shard(start)
            for cache in self._caches.values():
                cache.merge()
            return JoinedRows([cache.rows(self._sample_keys) for cache in self._caches.values()])

    @cached_property
    def _network(self) -> Backbone:
        return self.pipeline.build().to(best_device()).eval()

    def _by_layer(self, rows: Array) -> dict[str, Array]:
        ends = np.cumsum(self._network.layer_widths)
        return dict(zip(self.pipeline.layers, np.hsplit(self._computed(rows), ends[:-1]), strict=True))

    def _computed(self, rows: Array) -> Array:
        return self._of_texts(rows) if isinstance(self.inputs, Texts) else np.concatenate(list(self._of_images(rows)))

    @torch.no_grad()
    def _of_images(self, rows: Array) -> Iterator[Array]:
        device = best_device()
        preprocessing = self.pipeline.preprocessing
        assert preprocessing
        assert not isinstance(self.inputs, Texts)
        for pixels in self.noise.on(pixel_chunks(self.inputs.take(rows), preprocessing), rows.tolist()):
            PULSE.beat()
            # On a CPU, small batches keep the activations in cache: ResNet-50 is a third faster.
            for batch in torch.from_numpy(pixels).to(device).split(8 if device.type == "cpu" else 64):
                with autocast(device, self.pipeline.precision):
                    features = self._image_network(preprocessing(batch))[0]
                yield features.float().cpu().numpy()

    @cached_property
    def _image_network(self) -> Callable[[Tensor], tuple[Tensor, ...]]:
        preprocessing = self.pipeline.preprocessing
        assert preprocessing
        assert not isinstance(self.inputs, Texts)
        missing = self._is_missing(self._sample_keys).any(0).sum()
        if best_device().type != "cpu" or self.pipeline.precision != "fp32" or missing < _LEAST_FOR_A_TRACE:
            return self._network
        (pixels,) = pixel_chunks(self.inputs.take(np.arange(2)), preprocessing)
        return frozen_trace(self._network, preprocessing(torch.from_numpy(pixels)))

    @torch.no_grad()
    def _of_texts(self, rows: Array) -> Array:
        assert isinstance(self.inputs, Texts)
        device = best_device()
        ids = self.pipeline.tokeniser()(list(self.inputs.take(rows).values))
        features = np.empty((len(ids), self._network.width), np.float32)
        by_length = np.argsort((ids != PADDING).sum(1), kind="stable")  # Texts of one length need little padding.
        for batch in np.split(by_length, range(_TEXTS_A_BATCH, len(ids), _TEXTS_A_BATCH)):
            PULSE.beat()
            with autocast(device, self.pipeline.precision):
                encoded = self._network(torch.from_numpy(trimmed(ids[batch])).to(device))[0]
            features[batch] = encoded.float().cpu().numpy()
        return features


def in_fewest_passes(extractions: Iterable[Extraction]) -> dict[str, Extraction]:
    """Join the extractions that differ only in their layers, and return them by key."""
    joined: dict[str, Extraction] = {}
    for extraction in extractions:
        layers = [*extraction.pipeline.layers, *joined.get(extraction.key, extraction).pipeline.layers]
        joined[extraction.key] = replace(extraction, pipeline=extraction.pipeline.with_layers(layers))
    return joined
