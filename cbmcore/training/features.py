"""What a network reads, computed once for all runs: decoded pixels, tokens, or a frozen backbone's features."""

from collections.abc import Iterator

import numpy as np
import torch

from cbmcore.base.arrays import Array
from cbmcore.base.cache import cached_rows, digest
from cbmcore.base.device import autocast, best_device
from cbmcore.base.progress import progress
from cbmcore.data.images import CLEAN, Noise, cached_pixels, pixel_chunks
from cbmcore.data.inputs import ImageArray, ImageFiles, Inputs, Texts, Vectors
from cbmcore.data.tokens import PADDING, trimmed
from cbmcore.models.parts.backbones import Backbone, BackboneConfig, preprocessing_for, tokeniser_for

_TEXTS_SORTED_AT_ONCE, _TEXTS_A_BATCH = 1024, 32


def network_inputs(inputs: Inputs, backbone: BackboneConfig, precision: str, noise: Noise = CLEAN) -> Array:
    """One row a sample."""
    if isinstance(inputs, Vectors):
        return inputs.values.astype("float32", copy=False)
    if isinstance(inputs, Texts):
        if not backbone.frozen:
            return tokeniser_for(backbone, inputs).cached(inputs)
        key = digest(inputs.fingerprint, backbone.identity(), precision)
        return cached_rows(f"features/{key}.npy", len(inputs), lambda: _text_features(inputs, backbone, precision))
    preprocessing = preprocessing_for(backbone, inputs)
    if not backbone.frozen:
        return cached_pixels(inputs, preprocessing, noise)
    more = (*noise.key(), *(backbone.frozen_keys() or ()))
    key = digest(inputs.fingerprint, backbone.identity(), preprocessing.key(), precision, *more)
    return cached_rows(f"features/{key}.npy", len(inputs), lambda: _image_features(inputs, backbone, precision, noise))


@torch.no_grad()
def _image_features(
    inputs: ImageArray | ImageFiles, backbone: BackboneConfig, precision: str, noise: Noise
) -> Iterator[Array]:
    device, preprocessing = best_device(), preprocessing_for(backbone, inputs)
    network = Backbone.for_inputs(backbone, inputs).to(device).eval()
    for pixels in noise.on(pixel_chunks(inputs, preprocessing, f"Extracting {backbone.name} features")):
        # On a CPU, small batches keep the activations in cache: ResNet-50 is a third faster.
        for batch in torch.from_numpy(pixels).to(device).split(8 if device.type == "cpu" else 64):
            with autocast(device, precision):
                features = network(preprocessing(batch))[0]
            yield features.float().cpu().numpy()


@torch.no_grad()
def _text_features(inputs: Texts, backbone: BackboneConfig, precision: str) -> Iterator[Array]:
    device, tokens = best_device(), tokeniser_for(backbone, inputs).cached(inputs)
    network = Backbone.for_inputs(backbone, inputs).to(device).eval()
    starts = range(0, len(tokens), _TEXTS_SORTED_AT_ONCE)
    for start in progress(starts, f"Extracting {backbone.name} features", len(starts)):
        ids = tokens[start : start + _TEXTS_SORTED_AT_ONCE]
        features = np.empty((len(ids), network.width), np.float32)
        by_length = np.argsort((ids != PADDING).sum(1), kind="stable")  # Texts of one length need little padding.
        for rows in np.split(by_length, range(_TEXTS_A_BATCH, len(ids), _TEXTS_A_BATCH)):
            with autocast(device, precision):
                features[rows] = network(torch.from_numpy(trimmed(ids[rows])).to(device))[0].float().cpu().numpy()
        yield features
