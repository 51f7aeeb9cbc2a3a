"""What a network reads, computed once for all runs: decoded pixels, tokens, or a frozen backbone's features."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cbmcore.config.digests import digest
from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.images.pixels import CLEAN, Noise, cached_pixels, pixel_chunks
from cbmcore.data.inputs import Inputs, Vectors
from cbmcore.data.texts.inputs import Texts
from cbmcore.data.texts.tokens import PADDING, trimmed
from cbmcore.models.encoders.backbones import Backbone
from cbmcore.models.encoders.pipeline import Pipeline
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.device import autocast, best_device
from cbmcore.runtime.keyed_rows import KeyedRows, ScatteredRows
from cbmcore.runtime.progress import PULSE, progress
from cbmcore.training.inference import frozen_trace

_TEXTS_SORTED_AT_ONCE = 1024
_TEXTS_A_BATCH = 32
_LEAST_IN_A_SHARD = 64
_MOST_SHARDS = 128
_LEAST_FOR_A_TRACE = 200


def network_inputs(inputs: Inputs, pipeline: Pipeline, noise: Noise = CLEAN) -> Array | ScatteredRows:
    """Return one row for each sample: its features, its tokens or its pixels."""
    if isinstance(inputs, Vectors):
        return inputs.values.astype("float32", copy=False)
    if pipeline.backbone.frozen:
        return Extraction(inputs, pipeline, noise).features()
    if isinstance(inputs, Texts):
        return pipeline.tokeniser().cached(inputs)
    assert pipeline.preprocessing
    return cached_pixels(inputs, pipeline.preprocessing, noise)


@dataclass(frozen=True, eq=False)
class Extraction:
    """The extraction of a frozen backbone's features.

    Each sample's are cached under its content, so that it is encoded once whichever dataset it is in. The work goes
    by shards of rows, so that it resumes, and so that nodes can share it.
    """

    inputs: ImageArray | ImageFiles | Texts
    pipeline: Pipeline
    noise: Noise = CLEAN

    @cached_property
    def key(self) -> str:
        return digest(self.inputs.fingerprint, self.pipeline.key(), self.noise.share)

    @cached_property
    def _cache(self) -> KeyedRows:
        return KeyedRows(f"features/{self.pipeline.key()}")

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

    def missing_shards(self) -> list[int]:
        is_cached = self._cache.has(self._sample_keys)
        return [start for start in self.starts if not is_cached[start : start + self.starts.step].all()]

    def shard(self, start: int, given: Array | None = None) -> Array:
        """Return a shard's features. Those that the cache lacks are taken from `given`, or else computed."""
        keys = self._sample_keys[start : start + self.starts.step]
        with self._cache.locked():
            missing = np.flatnonzero(~self._cache.has(keys))
            if len(missing):
                features = self._computed(start + missing) if given is None else given[missing]
                self._cache.add([keys[place] for place in missing], features)
            return self._cache.rows(keys)[:]

    def features(self) -> ScatteredRows:
        with self._cache.locked():
            missing = self.missing_shards()
            for start in progress(missing, f"Extracting {self.pipeline.backbone.name} features", len(missing)):
                self.shard(start)
            self._cache.merge()
            return self._cache.rows(self._sample_keys)

    @cached_property
    def _network(self) -> Backbone:
        return self.pipeline.build().to(best_device()).eval()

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
        missing = (~self._cache.has(self._sample_keys)).sum()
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
