"""The two kinds of image input: files, and an array. Pixels are read only when they are needed."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from cbmcore.config.digests import bytes_digest, digest, file_stamp
from cbmcore.config.errors import UserError, some
from cbmcore.data.images.decoding import Decoding, Depth, decode, depth_of
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import cached_json
from cbmcore.runtime.progress import progress

Fit = Literal["crop", "stretch", "pad"]


class Region(NamedTuple):
    """A box within an image file."""

    path: Path
    box: tuple[int, int, int, int]
    """Left, top, right and bottom, in pixels."""

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, eq=False)
class ImageArray:
    """Square images of one size, rendered or read from one large file."""

    key: str
    """Identifies the whole source."""
    size: int
    rows: Array
    """[N] ascending positions in the source."""
    read: Callable[[Array], Iterable[Array]]
    """Given such positions, yields their images in order, as uint8 chunks [n, size, size, 3]."""

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Array) -> Self:
        return replace(self, rows=self.rows[rows])

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.key, self.rows)

    @cached_property
    def contents(self) -> list[str]:
        """A key of each image."""
        return [bytes_digest(f"{self.key} {row}".encode()) for row in self.rows]


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """A dataset's inputs, as N file names below a folder."""

    root: Path
    names: Array
    """[N] paths below `root`."""
    _: KW_ONLY
    decoding: Decoding = field(default_factory=Decoding)
    fit: Fit | None = None
    """How each whole image is made to fit the network. None takes the backbone's own crop."""
    boxes: Array | None = None
    """[N, 4] left, top, right and bottom in pixels, if each sample is only that part of its image."""

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: Array) -> Self:
        taken = replace(
            self, names=np.asarray(self.names)[rows], boxes=None if self.boxes is None else self.boxes[rows]
        )
        if "_scan" in vars(self):  # The files are known by the bytes that they had when they were first read.
            vars(taken)["_scan"] = [self._scan[row] for row in np.arange(len(self))[rows]]
        return taken

    def read_with(self, decoding: Decoding, fit: Fit | None) -> Self:
        changed = replace(self, decoding=decoding, fit=fit)
        vars(changed)["_scan"] = self._scan
        return changed

    def paths(self) -> list[Path]:
        return [self.root / name for name in self.names]

    def samples(self) -> list[Path | Region]:
        if self.boxes is None:
            return list(self.paths())
        return [Region(path, tuple(box)) for path, box in zip(self.paths(), self.boxes.tolist(), strict=True)]

    def present(self) -> Array:
        return np.array([path.is_file() for path in self.paths()], bool)

    @cached_property
    def _scan(self) -> list[tuple[str, Depth]]:
        """Each file's hash and range of values. Every image is decoded once, and again only if a file changes."""
        paths = self.paths()
        settings = replace(self.decoding, window=None)
        stamp = digest([file_stamp(path) for path in paths], astuple(settings))
        stored = cached_json(f"checked/{stamp}.json", lambda: _scan_files(paths, settings))
        return TypeAdapter(list[tuple[str, Depth]]).validate_python(stored)

    @property
    def file_keys(self) -> list[str]:
        """A key of each file's bytes."""
        return [key for key, _ in self._scan]

    @cached_property
    def contents(self) -> list[str]:
        """A key of each sample: of its file's bytes, of its box, and of the reader where that has changed."""
        keys = [digest(key, "read by format 4") if depth.was_misread else key for key, depth in self._scan]
        return keys if self.boxes is None else list(map(digest, keys, self.boxes.tolist()))

    @property
    def depths(self) -> list[Depth]:
        return [depth for _, depth in self._scan]

    @cached_property
    def fingerprint(self) -> str:
        settings: dict[str, object] = {
            "fit": self.fit,
            "window": self.decoding.window,
            "given": self.decoding.is_window_given,
        }
        settings |= {"pages": any(depth.has_pages for depth in self.depths), "band": self.decoding.fourth_band}
        changed = {name: value for name, value in settings.items() if value}
        return digest(self.contents, changed) if changed else digest(self.contents)


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def open_image(sample: Path | Region, decoding: Decoding, key: str | None = None) -> Image.Image:
    """Decode an image, or a box of one.

    If its file's `key` is given, the bytes must still have it, since what is computed from them is cached under that
    key.
    """
    path = sample.path if isinstance(sample, Region) else sample
    data = _read_bytes(path)
    if key and bytes_digest(data) != key:
        raise UserError(f"{path} has changed since the data was loaded. Run the command again.")
    image = decode(path, data, decoding)
    if not isinstance(sample, Region):
        return image
    left, top, right, bottom = sample.box
    if left >= image.width or top >= image.height:
        raise UserError(f"{path}: the box {list(sample.box)} lies outside its {image.width} x {image.height} pixels.")
    return image.crop((max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)))


def _scan_files(paths: list[Path], decoding: Decoding) -> list[tuple[str, Depth]]:
    problems: list[str] = []

    def check(path: Path) -> tuple[str, Depth]:
        try:
            data = _read_bytes(path)
            return bytes_digest(data), depth_of(path, data, decoding)
        except UserError as error:
            problems.append(str(error))
            return "", Depth()

    with ThreadPoolExecutor() as pool:
        found = list(progress(pool.map(check, paths), "Checking images", len(paths)))
    if problems:
        raise UserError(
            f"{len(problems)} image(s) can't be read: {some(sorted(problems), 20 if len(problems) <= 20 else 3)}"
        )
    return found
