"""From image files or arrays to the normalised batches that a backbone expects."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import TypeAdapter
from torch import Tensor

from cbmcore.data.images.decoding import Decoding
from cbmcore.data.images.inputs import Fit
from cbmcore.runtime.arrays import Array

Shape = tuple[int, int]
"""Height and width, in pixels."""


@dataclass(frozen=True)
class Preprocessing:
    """How an image reaches a backbone: it is resized once and stored, and the backbone sees `size` pixels of that."""

    size: Shape
    resized: Shape
    crop: bool
    """Whether the backbone sees the centre of the stored image, or all of it scaled to `size`."""
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fit: Fit = "crop"
    """How an image of another shape fills `resized`: its ends are cut off, it is stretched, or it gets borders."""
    decoding: Decoding = field(default_factory=Decoding)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return TypeAdapter(cls).validate_python(fields)

    def key(self) -> dict[str, Any]:
        """Return the settings that change the pixels, for a cache's key."""
        fields = asdict(self)
        decoding = fields.pop("decoding")
        del decoding["refuses_misread_files"]  # It changes no pixel.
        if not decoding["fourth_band"]:
            del decoding["fourth_band"]
        is_plain = replace(self.decoding, refuses_misread_files=False) == Decoding()
        return fields if is_plain else fields | {"decoding": decoding}

    @property
    def stored(self) -> Shape:
        """The shape of a decoded image."""
        return max(self.resized, self.size) if self.crop else self.resized

    def with_height(self, height: int) -> Self:
        """Scale the preprocessing to a larger or smaller input."""

        def scaled(shape: Shape) -> Shape:
            return round(shape[0] * height / self.size[0]), round(shape[1] * height / self.size[0])

        return replace(self, size=scaled(self.size), resized=scaled(self.resized))

    def decode(self, image: Image.Image) -> Array:
        """Resize an image to uint8 [*stored, 3], placed so that its centre crop is that of torchvision and timm."""
        height, width = self._shape_after_resizing(image.height, image.width)
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        seen = self.size if self.crop else self.stored
        top, left = map(_first_stored_pixel, (height, width), seen, self.stored)
        border = tuple(round(255 * value) for value in self.mean) if self.fit == "pad" else 0
        stored = Image.new("RGB", self.stored[::-1], border)
        stored.paste(image, (-left, -top))
        return np.asarray(stored)

    def _shape_after_resizing(self, height: int, width: int) -> Shape:
        target_height, target_width = self.resized
        if self.fit == "stretch":
            return self.resized
        if self.fit == "pad":
            ratio = max(height / target_height, width / target_width)
            return max(round(height / ratio), 1), max(round(width / ratio), 1)
        if height * target_width < width * target_height:
            return target_height, int(target_height * width / height)
        return int(target_width * height / width), target_width

    def __call__(self, pixels: Tensor, augment: str = "none", draws: Tensor | None = None) -> Tensor:
        """uint8 [B, *stored, 3] to float [B, 3, *size], channels last. `draws` is uniform [B, 7]."""
        images = pixels.permute(0, 3, 1, 2)
        if augment == "crop" and draws is not None:
            images = _random_crop(images.float(), self.size, draws)
        elif self.crop:
            top, left = (round((stored - size) / 2) for stored, size in zip(self.stored, self.size, strict=True))
            images = images[..., top : top + self.size[0], left : left + self.size[1]].float()
        elif self.size != self.stored:
            images = F.interpolate(images.float(), self.size, mode="bilinear", antialias=self.size < self.stored)
        else:
            images = images.float()
        if augment != "none" and draws is not None:
            images = _jitter_and_flip(images, draws)
        mean, std = (
            255 * torch.tensor(v).view(3, 1, 1).to(images.device, non_blocking=True) for v in (self.mean, self.std)
        )
        return ((images - mean) / std).contiguous(memory_format=torch.channels_last)


def _first_stored_pixel(side: int, seen: int, stored: int) -> int:
    """Return where the stored image starts along one axis of the resized one. It is negative in a border."""
    first_seen = round((side - seen) / 2) if side >= seen else -((seen - side) // 2)
    first = first_seen - round((stored - seen) / 2)
    return min(max(first, 0), side - stored) if side >= stored else first


def _random_crop(images: Tensor, size: Shape, draws: Tensor) -> Tensor:
    """Apply a random resized crop (8 to 100% of the area, aspect 3:4 to 4:3) to a whole batch on its device."""
    area = 0.08 + 0.92 * draws[:, 0]
    aspect = (4 / 3) ** (2 * draws[:, 1] - 1)
    extent = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centre = (1 - extent) * (2 * draws[:, 2:4] - 1)
    affine = torch.cat([torch.diag_embed(extent), centre[..., None]], 2)
    grid = F.affine_grid(affine, [len(images), 3, *size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _jitter_and_flip(images: Tensor, draws: Tensor) -> Tensor:
    """Jitter brightness by 32/255 and saturation by a half, and flip half of the images, as Koh et al. do."""
    brightness, saturation, flip = draws[:, 4:7].T[..., None, None, None]
    images = (images * (1 + (2 * brightness - 1) * 32 / 255)).clamp_(0, 255)
    grey = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
    images = torch.lerp(grey, images, 0.5 + saturation).clamp_(0, 255)
    return torch.where(flip < 0.5, images.flip(3), images)
