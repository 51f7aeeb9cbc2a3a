"""What a network reads, computed once for all runs: decoded pixels, tokens, or a frozen backbone's features."""

import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cbmcore.base.arrays import Array
from cbmcore.base.cache import cache_root, cached_rows, digest
from cbmcore.base.device import autocast, best_device
from cbmcore.base.progress import PULSE, progress
from cbmcore.data.images import CLEAN, Noise, cached_pixels, pixel_chunks
from cbmcore.data.inputs import ImageArray, ImageFiles, Inputs, Texts, Vectors
from cbmcore.data.tokens import PADDING, trimmed
from cbmcore.models.parts.backbones import Backbone, BackboneConfig, preprocessing_for, tokeniser_for
from cbmcore.training.inference import frozen_trace

_TEXTS_SORTED_AT_ONCE, _TEXTS_A_BATCH = 1024, 32
_LEAST_IN_A_SHARD, _MOST_SHARDS, _LEAST_FOR_A_TRACE = 64, 128, 200


def network_inputs(inputs: Inputs, backbone: BackboneConfig, precision: str, noise: Noise = CLEAN) -> Array:
    """One row a sample."""
    if isinstance(inputs, Vectors):
        return inputs.values.astype("float32", copy=False)
    if backbone.frozen:
        return Extraction(inputs, backbone, precision, noise).features()
    if isinstance(inputs, Texts):
        return tokeniser_for(backbone, inputs).cached(inputs)
    return cached_pixels(inputs, preprocessing_for(backbone, inputs), noise)


@dataclass(frozen=True, eq=False)
class Extraction:
    """A frozen backbone's features. They are cached in shards first, so that an interrupted extraction resumes, and
    so that the nodes of a cluster can share the work."""

    inputs: ImageArray | ImageFiles | Texts
    backbone: BackboneConfig
    precision: str
    noise: Noise = CLEAN

    @cached_property
    def key(self) -> str:
        inputs, backbone = self.inputs, self.backbone
        if isinstance(inputs, Texts):
            return digest(inputs.fingerprint, backbone.identity(), self.precision)
        more = (*self.noise.key(), *(backbone.frozen_keys() or ()))
        preprocessing = preprocessing_for(backbone, inputs)
        return digest(inputs.fingerprint, backbone.identity(), preprocessing.key(), self.precision, *more)

    @property
    def starts(self) -> range:
        """The first row of each shard. One large file of images can only be read from its start, and is one shard."""
        least = {Texts: _TEXTS_SORTED_AT_ONCE, ImageFiles: _LEAST_IN_A_SHARD}.get(type(self.inputs), len(self.inputs))
        return range(0, len(self.inputs), least * math.ceil(len(self.inputs) / least / _MOST_SHARDS))

    def _shard_name(self, start: int) -> str:
        return f"features/{self.key}.shards/{start}.npy"

    @property
    def is_cached(self) -> bool:
        return (cache_root() / f"features/{self.key}.npy").exists()

    def missing_shards(self) -> list[int]:
        starts = () if self.is_cached else self.starts
        return [start for start in starts if not (cache_root() / self._shard_name(start)).exists()]

    def shard(self, start: int, given: Array | None = None) -> Array:
        """From the cache, or else as `given` by another node, or else computed."""
        rows = np.arange(start, min(start + self.starts.step, len(self.inputs)))
        if self.is_cached:
            return self.features()[rows]
        return cached_rows(
            self._shard_name(start), len(rows), lambda: self._computed(rows) if given is None else [given]
        )

    def features(self) -> Array:
        def shards() -> Iterator[Array]:
            return map(self.shard, progress(self.starts, f"Extracting {self.backbone.name} features", len(self.starts)))

        features = cached_rows(f"features/{self.key}.npy", len(self.inputs), shards)
        shutil.rmtree((cache_root() / self._shard_name(0)).parent, ignore_errors=True)
        return features

    @cached_property
    def _network(self) -> Backbone:
        return Backbone.for_inputs(self.backbone, self.inputs).to(best_device()).eval()

    def _computed(self, rows: Array) -> Iterator[Array]:
        return self._of_texts(rows) if isinstance(self.inputs, Texts) else self._of_images(rows)

    @torch.no_grad()
    def _of_images(self, rows: Array) -> Iterator[Array]:
        assert not isinstance(self.inputs, Texts)
        device, preprocessing = best_device(), preprocessing_for(self.backbone, self.inputs)
        chunks = self.noise.on(pixel_chunks(self.inputs.take(rows), preprocessing), int(rows[0]))
        for pixels in chunks:
            PULSE.beat()
            # On a CPU, small batches keep the activations in cache: ResNet-50 is a third faster.
            for batch in torch.from_numpy(pixels).to(device).split(8 if device.type == "cpu" else 64):
                with autocast(device, self.precision):
                    features = self._image_network(preprocessing(batch))[0]
                yield features.float().cpu().numpy()

    @cached_property
    def _image_network(self) -> Callable[[Tensor], tuple[Tensor, ...]]:
        assert not isinstance(self.inputs, Texts)
        if best_device().type != "cpu" or self.precision != "fp32" or len(self.inputs) < _LEAST_FOR_A_TRACE:
            return self._network
        preprocessing = preprocessing_for(self.backbone, self.inputs)
        (pixels,) = pixel_chunks(self.inputs.take(np.arange(2)), preprocessing)
        return frozen_trace(self._network, preprocessing(torch.from_numpy(pixels)))

    @torch.no_grad()
    def _of_texts(self, rows: Array) -> Iterator[Array]:
        assert isinstance(self.inputs, Texts)
        device, ids = best_device(), tokeniser_for(self.backbone, self.inputs).cached(self.inputs)[rows]
        features = np.empty((len(ids), self._network.width), np.float32)
        by_length = np.argsort((ids != PADDING).sum(1), kind="stable")  # Texts of one length need little padding.
        for own in np.split(by_length, range(_TEXTS_A_BATCH, len(ids), _TEXTS_A_BATCH)):
            PULSE.beat()
            with autocast(device, self.precision):
                features[own] = self._network(torch.from_numpy(trimmed(ids[own])).to(device))[0].float().cpu().numpy()
        yield features
