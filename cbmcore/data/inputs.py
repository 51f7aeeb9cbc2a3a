"""What a model looks at: vectors, texts, image files or an array of images. Pixels are read only when needed."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from cbmcore.base.arrays import Array
from cbmcore.base.cache import cached_json, digest, file_stamp
from cbmcore.base.errors import UserError, some
from cbmcore.base.progress import progress
from cbmcore.data.decoding import Decoding, Depth, decode, depth_of

Fit = Literal["crop", "stretch", "pad"]


class Region(NamedTuple):
    """A box within an image file."""

    path: Path
    box: tuple[int, int, int, int]
    """Left, top, right and bottom, in pixels."""

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, eq=False)
class Vectors:
    """A dataset's inputs, as rows of numbers."""

    values: Array
    """[N, F], with NaN where a value is missing."""
    names: tuple[str, ...] = ()
    """The table's column for each, or `COLUMN=VALUE` for one that is 1 where a column has that value."""
    decimal: str = "auto"
    """The decimal mark of that table, as `data.decimal`."""

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array) -> Self:
        return replace(self, values=self.values[rows])

    @cached_property
    def gaps(self) -> tuple[int, ...]:
        """The columns with a missing value."""
        return tuple(np.flatnonzero(np.isnan(self.values).any(0)).tolist())

    @cached_property
    def fingerprint(self) -> str:
        return digest(np.asarray(self.values, np.float32))

    @cached_property
    def contents(self) -> list[str]:
        """A key of each row."""
        values = np.asarray(self.values, np.float32) + 0  # Adding 0 makes -0.0 the same as 0.0.
        return [key_of(row.tobytes()) for row in np.where(np.isnan(values), np.float32("nan"), values)]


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
        return [key_of(f"{self.key} {row}".encode()) for row in self.rows]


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
        """Every image is decoded once, and again only if a file changes."""
        paths = self.paths()
        settings = replace(self.decoding, window=None)
        stamp = digest([file_stamp(path) for path in paths], astuple(settings))
        stored = cached_json(f"checked/{stamp}.json", lambda: _check(paths, settings))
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
        return digest(self.contents, *filter(None, [{name: value for name, value in settings.items() if value}]))


@dataclass(frozen=True, eq=False)
class Texts:
    """A dataset's inputs, as texts."""

    values: Array
    """[N] strings."""
    column: str = "text"

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array) -> Self:
        return replace(self, values=np.asarray(self.values, object)[rows])

    @cached_property
    def fingerprint(self) -> str:
        return digest("texts", list(self.values))

    @cached_property
    def contents(self) -> list[str]:
        """A key of each text."""
        return [key_of(text.encode()) for text in self.values]


Inputs = Vectors | ImageArray | ImageFiles | Texts


def kind_of(inputs: Inputs) -> str:
    return "features" if isinstance(inputs, Vectors) else "text" if isinstance(inputs, Texts) else "images"


def names_of(inputs: Inputs) -> tuple[str, ...]:
    """The columns that features or texts came from."""
    return inputs.names if isinstance(inputs, Vectors) else (inputs.column,) if isinstance(inputs, Texts) else ()


def key_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def hashes_of(inputs: Inputs) -> Array:
    """[N] 48 bits of each input's key."""
    return np.array([int(key[:12], 16) for key in inputs.contents], np.int64)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def open_image(sample: Path | Region, decoding: Decoding, key: str | None = None) -> Image.Image:
    """Decode an image, or a box of one. If its file's `key` is given, the bytes must still have it, since what is
    computed from them is cached under that key."""
    path = sample.path if isinstance(sample, Region) else sample
    data = _read(path)
    if key and key_of(data) != key:
        raise UserError(f"{path} has changed since the data was loaded. Run the command again.")
    image = decode(path, data, decoding)
    if not isinstance(sample, Region):
        return image
    left, top, right, bottom = sample.box
    if left >= image.width or top >= image.height:
        raise UserError(f"{path}: the box {list(sample.box)} lies outside its {image.width} x {image.height} pixels.")
    return image.crop((max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)))


def _check(paths: list[Path], decoding: Decoding) -> list[tuple[str, Depth]]:
    problems: list[str] = []

    def check(path: Path) -> tuple[str, Depth]:
        try:
            data = _read(path)
            return key_of(data), depth_of(path, data, decoding)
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
