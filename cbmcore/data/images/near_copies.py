"""Finding images that are one picture, though flipped, turned, brightened, scaled or encoded again.

ImageHash's perceptual hash proposes pairs, and the correlation of their thumbnails confirms them. The hash alone would
join too many images of one kind, such as cells or radiographs.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from cbmcore.config.digests import digest, file_stamp
from cbmcore.config.errors import UserError
from cbmcore.data.images.decoding import rough_view
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import cached_json
from cbmcore.runtime.progress import progress

_SIDE = 16
_HASHED_SIDE = 32
_MOST_DIFFERING_BITS = 14  # Of 64.
_MOST_CANDIDATES = 32
_LEAST_CORRELATION = 0.97
_CLIPPED = 245
_LEAST_CONTRAST = 2  # In grey levels. A flatter image has nothing to be known by.
_PAIRS_AT_ONCE = 2**21
_VERSION = 1


def near_copy_pairs(paths: list[Path]) -> Array:
    """Return [pairs, 2] the positions of files that show the same picture. An unreadable file has no copy."""
    key = digest([file_stamp(path) for path in paths], _VERSION)
    return np.array(cached_json(f"near_copies/{key}.json", lambda: _find_pairs(paths)), np.int64).reshape(-1, 2)


def _turned(pixels: Array) -> list[Array]:
    """The eight ways to turn and flip an image [height, width, ...], starting with none."""
    return [np.rot90(side, turns) for side in (pixels, pixels[:, ::-1]) for turns in range(4)]


def _hashes_and_thumbnail(path: Path) -> tuple[Array, Array]:
    """Return the hash of each of its eight turns [8], and its thumbnail."""
    import imagehash

    try:
        image = rough_view(path, _HASHED_SIDE)
    except UserError:
        return np.zeros(8, np.uint64), np.zeros((_SIDE, _SIDE, 3), np.uint8)
    grey = np.asarray(image.convert("L").resize((_HASHED_SIDE, _HASHED_SIDE), Image.Resampling.LANCZOS))
    bits = np.stack([imagehash.phash(Image.fromarray(turn)).hash.ravel() for turn in _turned(grey)])
    hashes = np.packbits(bits, axis=1).view(np.uint64)[:, 0]
    thumbnail = image.resize((_SIDE, _SIDE), Image.Resampling.BOX)
    return hashes, np.asarray(thumbnail)


def _find_pairs(paths: list[Path]) -> list[tuple[int, int]]:
    with ThreadPoolExecutor() as pool:
        summaries = list(progress(pool.map(_hashes_and_thumbnail, paths), "Looking for near copies", len(paths)))
    usable = np.flatnonzero([thumbnail.std((0, 1)).max() >= _LEAST_CONTRAST for _, thumbnail in summaries])
    hashes = np.array([summaries[row][0] for row in usable]).reshape(-1, 8)
    thumbnails = np.array([summaries[row][1] for row in usable])
    pairs = []
    step = max(_PAIRS_AT_ONCE // max(len(usable), 1), 1)
    for start in range(0, len(usable), step):
        later = hashes[start:]
        distances = np.bitwise_count(later[:step, :1] ^ later[:, 0])
        for turn in range(1, 8):
            np.minimum(distances, np.bitwise_count(later[:step, turn, None] ^ later[:, 0]), out=distances)
        for offset, of_image in enumerate(distances):
            close = np.flatnonzero(of_image[offset + 1 :] <= _MOST_DIFFERING_BITS) + offset + 1
            candidates = start + close[np.argsort(of_image[close], kind="stable")[:_MOST_CANDIDATES]]
            if candidates.size:
                is_copy = _correlations(thumbnails[start + offset], thumbnails[candidates]) >= _LEAST_CORRELATION
                pairs += [(int(usable[start + offset]), int(usable[other])) for other in candidates[is_copy]]
    return pairs


def _correlations(thumbnail: Array, others: Array) -> Array:
    """Return the highest correlation of any turn of a thumbnail with each of the others.

    It leaves out the values that are nearly white in either, since brightening cuts those off.
    """
    turns = np.stack(_turned(thumbnail)).reshape(8, -1, 3)
    others = others.reshape(len(others), 1, -1, 3)
    counts = ((turns < _CLIPPED) & (others < _CLIPPED)).astype(np.float32)

    def centred(images: Array) -> Array:
        means = (images * counts).sum(2, keepdims=True) / np.maximum(counts.sum(2, keepdims=True), 1)
        return ((images - means) * counts).reshape(len(others), 8, -1)

    first = centred(turns)
    second = centred(others)
    correlations = np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second) + 1)
    return np.where(counts.mean((2, 3)) > 0.1, correlations, 0).max(1)
