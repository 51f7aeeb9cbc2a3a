"""A frozen backbone's features, computed once for all runs."""

from collections.abc import Iterator
from dataclasses import asdict

import torch

from cbmcore.base.arrays import Array
from cbmcore.base.cache import cached_rows, digest
from cbmcore.base.device import autocast, best_device
from cbmcore.data.images import cached_pixels, pixel_chunks
from cbmcore.data.inputs import Inputs, Vectors
from cbmcore.models.parts.backbones import Backbone, BackboneConfig, preprocessing_for


def network_inputs(inputs: Inputs, backbone: BackboneConfig, precision: str) -> Array:
    """What training reads, one row a sample: vectors, frozen features or decoded pixels."""
    if isinstance(inputs, Vectors):
        return inputs.values.astype("float32", copy=False)
    preprocessing = preprocessing_for(backbone, inputs)
    if not backbone.frozen:
        return cached_pixels(inputs, preprocessing)

    @torch.no_grad()
    def chunks() -> Iterator[Array]:
        device = best_device()
        network = Backbone(backbone, preprocessing.size).to(device).eval()
        for pixels in pixel_chunks(inputs, preprocessing, f"Extracting {backbone.name} features"):
            # On a CPU, small batches keep the activations in cache: ResNet-50 is a third faster.
            for batch in torch.from_numpy(pixels).to(device).split(8 if device.type == "cpu" else 64):
                with autocast(device, precision):
                    yield network(preprocessing(batch))[0].float().cpu().numpy()

    key = digest(inputs.fingerprint, backbone.identity(), asdict(preprocessing), precision)
    return cached_rows(f"features/{key}.npy", len(inputs), chunks)
