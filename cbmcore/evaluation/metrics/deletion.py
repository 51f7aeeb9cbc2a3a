"""The part `deletion`: whether each concept's maps show where the model really looks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.images.pixels import pixel_chunks
from cbmcore.evaluation.concept_maps import LEAST_RATIO, map_concepts
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.runtime.progress import PULSE
from cbmcore.store.rows import Rows
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

_IMAGES = 20


def _deletion(seen: Observed, _: Context) -> Iterator[Measurement | Rows]:
    network = seen.network.eval()
    blueprint = network.blueprint
    preprocessing = blueprint.preprocessing
    assert preprocessing
    device = seen.state.device
    frozen = blueprint.build_frozen().to(device).eval() if blueprint.backbone.frozen else None

    def encode(images: Tensor) -> Tensor:
        inputs = network.standardise(frozen(preprocessing(images))[0]) if frozen else images
        return network.model.encode(network.features(inputs)[0])

    inputs = seen.dataset.inputs.take(np.sort(np.random.default_rng(0).permutation(seen.rows)[:_IMAGES]))
    assert isinstance(inputs, ImageArray | ImageFiles)
    results = []
    for pixels in np.concatenate(list(pixel_chunks(inputs, preprocessing))):
        PULSE.beat()
        results.append(map_concepts(seen.model, encode, torch.from_numpy(pixels).to(device), range(len(seen.order))))
    top_effect = torch.stack([result.top_effect for result in results]).mean(0)
    random_effect = torch.stack([result.random_effect for result in results]).mean(0)
    ratios = (top_effect / random_effect).cpu().numpy()

    yield Measurement("deletion", len(seen.order), float(np.median(ratios)))
    yield Measurement("concepts_with_a_place", len(seen.order), float(np.mean(ratios >= LEAST_RATIO)))
    place = {"split": seen.split, "by": "concept", "item": "", "metric": "deletion", "samples": len(results)}
    names = [concept.name for concept in blueprint.concepts]
    yield Rows("breakdowns", place | {"name": names, "value": ratios.astype(float)})


_NEEDS = (Need.CONCEPTS, Need.ONE_IMAGE)
_SPECS = (
    MetricSpec("deletion", "deletion", "number", needs=_NEEDS, is_objective=False),
    MetricSpec("concepts_with_a_place", "deletion", "fraction", needs=_NEEDS, is_objective=False),
)
DELETION = Part("deletion", _deletion, _SPECS, _NEEDS)
