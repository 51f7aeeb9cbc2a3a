"""From image files or arrays to the normalised batches that a backbone expects."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cbmcore.base.arrays import Array
from cbmcore.base.cache import cached_rows, digest
from cbmcore.base.progress import progress
from cbmcore.data.inputs import ImageArray, ImageFiles, open_image

T = TypeVar("T")
_CHUNK = 64


@dataclass(frozen=True)
class Preprocessing:
    """An image is decoded once into a square of `stored` pixels; a backbone sees `size` pixels of it."""

    size: int
    stored: int
    crop: bool
    """Whether `size` is the stored square's centre, or the whole square resized."""
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    squash: bool = False
    """Whether an image is stretched to a square, where it would otherwise be cut to one."""

    def key(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if name != "squash" or value}

    def decode(self, path: Path | str) -> Array:
        """uint8 [stored, stored, 3], cut so that its centre crop is exactly torchvision's resize and centre crop."""
        image = open_image(path)
        short = min(image.size)
        width, height = (self.stored if self.squash else int(self.stored * side / short) for side in image.size)
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        inner = self.size if self.crop else self.stored
        left, top = (
            min(max(round((side - inner) / 2) - round((self.stored - inner) / 2), 0), side - self.stored)
            for side in (width, height)
        )
        return np.asarray(image.crop((left, top, left + self.stored, top + self.stored)))

    def __call__(self, pixels: Tensor, augment: str = "none", draws: Tensor | None = None) -> Tensor:
        """uint8 [B, stored, stored, 3] to float [B, 3, size, size], channels last. `draws` is uniform [B, 7]."""
        images = pixels.permute(0, 3, 1, 2)
        if augment == "crop" and draws is not None:
            images = _random_crop(images.float(), self.size, draws)
        elif self.crop:
            start = round((self.stored - self.size) / 2)
            images = images[..., start : start + self.size, start : start + self.size].float()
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


def _random_crop(images: Tensor, size: int, draws: Tensor) -> Tensor:
    """A random resized crop (8 to 100% of the area, aspect 3:4 to 4:3) of a whole batch on its device."""
    area, aspect = 0.08 + 0.92 * draws[:, 0], (4 / 3) ** (2 * draws[:, 1] - 1)
    extent = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centre = (1 - extent) * (2 * draws[:, 2:4] - 1)
    affine = torch.cat([torch.diag_embed(extent), centre[..., None]], 2)
    grid = F.affine_grid(affine, [len(images), 3, size, size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _jitter_and_flip(images: Tensor, draws: Tensor) -> Tensor:
    """Brightness within 32/255, saturation from 0.5 to 1.5, and a flip for half of the images (Koh et al.)."""
    brightness, saturation, flip = draws[:, 4:7].T[..., None, None, None]
    images = (images * (1 + (2 * brightness - 1) * 32 / 255)).clamp_(0, 255)
    grey = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
    images = torch.lerp(grey, images, 0.5 + saturation).clamp_(0, 255)
    return torch.where(flip < 0.5, images.flip(3), images)


def _file_chunks(inputs: ImageFiles, load: Callable[[Path], T]) -> Iterator[list[T]]:
    """The next chunk is decoded while the caller works on this one."""
    paths = inputs.paths()
    with ThreadPoolExecutor() as pool:
        ahead = pool.map(load, paths[:_CHUNK])
        for start in range(_CHUNK, len(paths) + _CHUNK, _CHUNK):
            current, ahead = ahead, pool.map(load, paths[start : start + _CHUNK])
            yield list(current)


def _array_chunks(inputs: ImageArray) -> Iterator[Array]:
    return chain.from_iterable(np.split(block, range(_CHUNK, len(block), _CHUNK)) for block in inputs.read(inputs.rows))


def pixel_chunks(inputs: ImageArray | ImageFiles, preprocessing: Preprocessing) -> Iterator[Array]:
    """The stored squares of all images, a few at a time."""
    if isinstance(inputs, ImageFiles):
        return map(np.stack, _file_chunks(inputs, preprocessing.decode))
    return _array_chunks(inputs)


def pil_chunks(inputs: ImageArray | ImageFiles, task: str) -> Iterable[list[Image.Image]]:
    """All images at their own size, a few at a time."""
    if isinstance(inputs, ImageFiles):
        chunks = _file_chunks(inputs, open_image)
    else:
        chunks = ([Image.fromarray(image) for image in chunk] for chunk in _array_chunks(inputs))
    return progress(chunks, task, math.ceil(len(inputs) / _CHUNK))


@dataclass(frozen=True)
class Noise:
    """Salt and pepper: this share of an image's pixels turn black or white, before the backbone's crop."""

    share: float = 0.0

    def on(self, chunks: Iterable[Array], position: int = 0) -> Iterator[Array]:
        """The draws depend only on an image's position, so a larger share spoils the same pixels and more."""
        for chunk in chunks:
            if self.share:
                rngs = (np.random.default_rng(position + i) for i in range(len(chunk)))
                draws = np.stack([rng.random((2, *chunk.shape[1:3], 1), np.float32) for rng in rngs], 1)
                chunk = np.where(draws[0] < self.share, np.uint8(255) * (draws[1] < 0.5), chunk)
            position += len(chunk)
            yield chunk

    def key(self) -> tuple[float, ...]:
        return (self.share,) if self.share else ()


CLEAN = Noise()


def cached_pixels(inputs: ImageArray | ImageFiles, preprocessing: Preprocessing, noise: Noise = CLEAN) -> Array:
    """uint8 [N, stored, stored, 3], decoded once per node and memory-mapped."""
    layout = [preprocessing.stored, preprocessing.crop and preprocessing.size, preprocessing.interpolation]
    layout += ["squash"] if preprocessing.squash else []
    key = digest(inputs.fingerprint, layout if isinstance(inputs, ImageFiles) else None, *noise.key())

    def chunks() -> Iterator[Array]:
        return noise.on(
            progress(pixel_chunks(inputs, preprocessing), "Decoding images", math.ceil(len(inputs) / _CHUNK))
        )

    return cached_rows(f"pixels/{key}.npy", len(inputs), chunks)
