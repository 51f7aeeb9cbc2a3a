"""An export's maps of where it sees each concept, as pictures."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageFilter
from torch import Tensor

from cbmcore.config.errors import UserError
from cbmcore.evaluation.concept_maps import LEAST_RATIO, map_concepts
from cbmcore.exporting.deployed import Deployed, Prepared
from cbmcore.models.encoders.joined_encoders import PRESENT, input_key
from cbmcore.runtime.arrays import Array

NO_CLEAR_PLACE = "no clear place"
_SIDE = 512
_OUTLINE = (255, 220, 0)
_LEAST_BRIGHTNESS = 0.45


@dataclass(frozen=True)
class ConceptMap:
    """Where in one image a model sees the value that it predicts for one concept."""

    concept: str
    view: str
    """The image's name, where a case has several inputs."""
    deletion: float
    """How many times as far hiding the map's top tenth moves the concept as hiding a random tenth does."""
    heat: Array | None = field(repr=False)
    """[H, W] from 0 to 1. None if `deletion` is under 3, so that the concept has no clear place."""
    pixels: Array = field(repr=False)
    """[H, W, 3] the image as the model is given it."""

    def png(self, side: int = _SIDE) -> bytes:
        """Draw the image, dimmed except where the concept is seen.

        Args:
            side: The picture's longer side, in pixels.
        """
        if self.heat is None:
            raise UserError(f"{self.concept} has {NO_CLEAR_PLACE}.")
        height, width = self.heat.shape
        size = (round(side * width / max(height, width)), round(side * height / max(height, width)))
        image = np.asarray(Image.fromarray(self.pixels).resize(size, Image.Resampling.BICUBIC))
        heat = np.asarray(Image.fromarray(self.heat).resize(size, Image.Resampling.BILINEAR))
        brightness = _LEAST_BRIGHTNESS + (1 - _LEAST_BRIGHTNESS) * (1.5 * heat).clip(0, 1)
        drawn = (image * brightness[..., None]).astype(np.uint8)
        is_inside = heat > 0.5
        is_deep_inside = np.asarray(Image.fromarray(is_inside.astype(np.uint8)).filter(ImageFilter.MinFilter(5))) > 0
        drawn[is_inside & ~is_deep_inside] = _OUTLINE
        buffer = io.BytesIO()
        Image.fromarray(drawn).save(buffer, "PNG")
        return buffer.getvalue()


def why_no_maps(deployed: Deployed) -> str:
    """Return why an export can't show where it sees a concept, or nothing if it can."""
    if all(part.reads != "images" for part in deployed.blueprint.each_input):
        return "it reads no images"
    return deployed.network.model.no_concepts


def concept_maps(deployed: Deployed, inputs: Prepared, concepts: Sequence[int]) -> Iterator[ConceptMap]:
    """Map some concepts in each view of one sample, which is given as a batch."""
    for place, part in enumerate(deployed.blueprint.each_input):
        if part.reads != "images" or (isinstance(inputs, dict) and not inputs[PRESENT][0, place]):
            continue

        def encode(images: Tensor, key: str = input_key(place)) -> Tensor:
            if isinstance(inputs, Tensor):
                return deployed.encode(images)[0]
            others = {name: tensor.expand(len(images), *tensor.shape[1:]) for name, tensor in inputs.items()}
            return deployed.encode(others | {key: images})[0]

        pixels = (inputs if isinstance(inputs, Tensor) else inputs[input_key(place)])[0]
        found = map_concepts(deployed.network.model, encode, pixels, concepts)
        for concept, heat, ratio in zip(concepts, found.heat.cpu().numpy(), found.ratio.tolist(), strict=True):
            name = deployed.blueprint.concepts[concept].name
            yield ConceptMap(name, part.name, ratio, heat if ratio >= LEAST_RATIO else None, pixels.cpu().numpy())
