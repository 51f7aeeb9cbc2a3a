"""Where in an image a model sees a concept, and the test of whether that is so.

A map is Captum's integrated gradients in one step, from a partly blurred copy of the image to the image, smoothed. Its
test blurs the map's top tenth, and compares the effect with that of hiding a random tenth.

Shapes: images are float [B, H, W, 3], from 0 to 255. K concepts lie in D columns.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cbmcore.models.protocol import ConceptModel

LEAST_RATIO = 3.0
"""How many times as much the top tenth must move a concept as a random tenth does."""
_HIDDEN_SHARE = 0.1
_LEAST_RANDOM_EFFECT = 1 / 30  # Of the logit itself. So a map that barely moves its concept fails.
_SMALL_IMAGE = 100 * 100  # Pixels. Passes of such an image are cheap.
_BASELINE_SHARE = 0.6  # How far the path's start lies from the image towards its blurred copy.
_IMAGES_AT_ONCE = 4
# Standard deviations of a Gaussian blur, as shares of the image's longer side.
_HIDING_BLUR = 1 / 16
_MAP_BLUR = 1 / 32
_EDGE_BLUR = 1 / 48  # A hard edge would itself move every concept.


@dataclass(frozen=True)
class Deletion:
    """The maps of some concepts in one image, with the results of their test."""

    heat: Tensor
    """[concepts, H, W] from 0 to 1."""
    top_effect: Tensor
    """[concepts] how far hiding the top tenth moves the concept away from its predicted value, in logits."""
    random_effect: Tensor
    """[concepts] how far hiding a random tenth moves it either way, on average."""

    @property
    def ratio(self) -> Tensor:
        return self.top_effect / self.random_effect


def map_concepts(
    model: ConceptModel, encode: Callable[[Tensor], Tensor], pixels: Tensor, concepts: Sequence[int]
) -> Deletion:
    """Map and test some of a model's concepts in one image [H, W, 3]. `encode` gives a batch of images' states."""
    from captum.attr import IntegratedGradients  # Not at the top, since it imports matplotlib.

    precise = deepcopy(model).double()  # In float32 a sure concept's probability is 1, which has no gradient.

    def logits(images: Tensor) -> Tensor:
        return precise.concept_logits(encode(images).double()).float()

    image = pixels[None].float()
    blurred = _blurred(image.permute(0, 3, 1, 2), _HIDING_BLUR).permute(0, 2, 3, 1)
    with torch.no_grad():
        state = encode(image)
        before = precise.concept_logits(state.double())[0].float()
        columns, signs = _predicted_columns(model, model.concept_probabilities(state)[0], concepts)

    baseline = image.lerp(blurred, _BASELINE_SHARE)
    heats = []
    for some in columns.split(_IMAGES_AT_ONCE):
        images = image.expand(len(some), -1, -1, -1).clone()
        with torch.enable_grad():
            gradients = IntegratedGradients(logits).attribute(images, baseline, some.tolist(), n_steps=1)
        heats.append(gradients.detach().float().sum(3))
    heat = _blurred(signs[:, None, None, None] * torch.cat(heats)[:, None], _MAP_BLUR)[:, 0]

    # Noise that is smoothed as the maps are gives patches like theirs. Single pixels would be too easy to beat.
    draws = 3 if heat[0].numel() > _SMALL_IMAGE else 16
    generator = torch.Generator().manual_seed(int(pixels.sum()))
    noise = torch.randn(draws, 1, *heat.shape[1:], generator=generator)
    fields = torch.cat([heat, _blurred(noise.to(heat.device), _MAP_BLUR)[:, 0]])
    with torch.no_grad():
        masks = _blurred(_top_share(fields).float()[:, None], _EDGE_BLUR)
        hidden = image + masks.permute(0, 2, 3, 1) * (blurred - image)
        moves = signs * (before - torch.cat(list(map(logits, hidden.split(_IMAGES_AT_ONCE)))))[:, columns]
    heat = heat.clamp(min=0) / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)
    least_effect = _LEAST_RANDOM_EFFECT * before[columns].abs().clamp(min=1)
    return Deletion(heat, moves[: len(columns)].diagonal(), moves[len(columns) :].abs().mean(0).maximum(least_effect))


def _predicted_columns(model: ConceptModel, chances: Tensor, concepts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return each concept's column that holds its predicted value, and −1 where that is no, or below the mean."""
    offsets = model.columns.offsets
    columns = torch.stack([offsets[j] + chances[offsets[j] : offsets[j + 1]].argmax() for j in concepts])
    is_category = model.columns.category[columns] >= 0
    is_high = chances[columns] >= torch.where(model.columns.continuous[columns], 0, 0.5)
    return columns, torch.where(is_category | is_high, 1.0, -1.0)


def _top_share(fields: Tensor) -> Tensor:
    return fields > fields.flatten(1).quantile(1 - _HIDDEN_SHARE, dim=1)[:, None, None]


def _blurred(planes: Tensor, share: float) -> Tensor:
    """Blur [B, C, H, W] by a Gaussian, as a product with one matrix for the rows and one for the columns."""
    deviation = share * max(planes.shape[2:])

    def kernel(size: int) -> Tensor:
        places = torch.arange(size, device=planes.device)
        return F.softmax(-((places[:, None] - places) / deviation).square() / 2, 1)

    return kernel(planes.shape[2]) @ planes @ kernel(planes.shape[3]).T
