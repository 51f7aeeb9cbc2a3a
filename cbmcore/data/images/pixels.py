"""Decoding all of a dataset's images, a few at a time, with optional noise and a cache."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from cbmcore.config.digests import digest
from cbmcore.data.images.decoding import Decoding
from cbmcore.data.images.inputs import ImageArray, ImageFiles, Region, open_image
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import cached_rows
from cbmcore.runtime.progress import progress

T = TypeVar("T")
_CHUNK = 64


def _file_chunks(inputs: ImageFiles, decoding: Decoding, convert: Callable[[Image.Image], T]) -> Iterator[list[T]]:
    """Decode image files in chunks. The next chunk is decoded while the caller works on this one."""
    files = list(zip(inputs.samples(), inputs.file_keys, strict=True))

    def load(file: tuple[Path | Region, str]) -> T:
        sample, key = file
        return convert(open_image(sample, decoding, key))

    with ThreadPoolExecutor() as pool:
        ahead = pool.map(load, files[:_CHUNK])
        for start in range(_CHUNK, len(files) + _CHUNK, _CHUNK):
            current = ahead
            ahead = pool.map(load, files[start : start + _CHUNK])
            yield list(current)


def _array_chunks(inputs: ImageArray) -> Iterator[Array]:
    return chain.from_iterable(np.split(block, range(_CHUNK, len(block), _CHUNK)) for block in inputs.read(inputs.rows))


def pixel_chunks(inputs: ImageArray | ImageFiles, preprocessing: Preprocessing) -> Iterator[Array]:
    """Yield all images as resized arrays, a few at a time."""
    if isinstance(inputs, ImageFiles):
        return map(np.stack, _file_chunks(inputs, preprocessing.decoding, preprocessing.decode))
    return _array_chunks(inputs)


def pil_chunks(inputs: ImageArray | ImageFiles, task: str) -> Iterable[list[Image.Image]]:
    """Yield all images at their own size, a few at a time."""
    if isinstance(inputs, ImageFiles):
        chunks = _file_chunks(inputs, inputs.decoding, lambda image: image)
    else:
        chunks = ([Image.fromarray(image) for image in chunk] for chunk in _array_chunks(inputs))
    return progress(chunks, task, math.ceil(len(inputs) / _CHUNK))


@dataclass(frozen=True)
class Noise:
    """Salt and pepper: this share of an image's pixels turn black or white, before the backbone's crop."""

    share: float = 0.0

    def on(self, chunks: Iterable[Array], positions: Iterable[int]) -> Iterator[Array]:
        """Add the noise to each chunk.

        The draws depend only on an image's position, so a larger share adds to a smaller.
        """
        rngs = map(np.random.default_rng, positions)
        for chunk in chunks:
            if self.share:
                draws = np.stack([next(rngs).random((2, *chunk.shape[1:3], 1), np.float32) for _ in chunk], 1)
                chunk = np.where(draws[0] < self.share, np.uint8(255) * (draws[1] < 0.5), chunk)
            yield chunk


CLEAN = Noise()


def cached_pixels(inputs: ImageArray | ImageFiles, preprocessing: Preprocessing, noise: Noise = CLEAN) -> Array:
    """Return all images as uint8 [N, *stored, 3], decoded once per node and memory-mapped."""
    key = digest(inputs.fingerprint, preprocessing.key() if isinstance(inputs, ImageFiles) else None, noise.share)

    def chunks() -> Iterator[Array]:
        decoded = progress(pixel_chunks(inputs, preprocessing), "Decoding images", math.ceil(len(inputs) / _CHUNK))
        return noise.on(decoded, range(len(inputs)))

    return cached_rows(f"pixels/{key}.npy", len(inputs), chunks)
