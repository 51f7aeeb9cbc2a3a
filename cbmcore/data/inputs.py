"""What a model looks at: vectors, texts, image files or an array of images. Pixels are read only when needed."""

import hashlib
import io
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from cbmcore.base.arrays import Array
from cbmcore.base.cache import cached_json, digest, file_stamp
from cbmcore.base.errors import UserError, some
from cbmcore.base.progress import progress

MAX_PIXELS = 80_000_000


@dataclass(frozen=True, eq=False)
class Vectors:
    """A dataset's inputs, as rows of numbers."""

    values: Array
    """[N, F]"""
    names: tuple[str, ...] = ()
    """The table's column for each, or `COLUMN=VALUE` for one that is 1 where a column has that value."""

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array) -> Self:
        return replace(self, values=self.values[rows])

    @cached_property
    def fingerprint(self) -> str:
        return digest(np.asarray(self.values, np.float32))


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
        return [_key_of(f"{self.key} {row}".encode()) for row in self.rows]


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """A dataset's inputs, as N file names below a folder."""

    root: Path
    names: Array
    """[N] paths below `root`."""

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: Array) -> Self:
        taken = replace(self, names=np.asarray(self.names)[rows])
        if "contents" in vars(self):  # The files are known by the bytes that they had when they were first read.
            vars(taken)["contents"] = [self.contents[row] for row in np.arange(len(self))[rows]]
        return taken

    def paths(self) -> list[Path]:
        return [self.root / name for name in self.names]

    def present(self) -> Array:
        return np.array([path.is_file() for path in self.paths()], bool)

    @cached_property
    def contents(self) -> list[str]:
        """A key of each file's bytes. Every image is decoded once, and again only if a file changes."""
        paths = self.paths()
        stamp = digest([file_stamp(path) for path in paths])
        return cached_json(f"scans/{stamp}.json", lambda: _scan(paths))

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.contents)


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
        return [_key_of(text.encode()) for text in self.values]


Inputs = Vectors | ImageArray | ImageFiles | Texts


def kind_of(inputs: Inputs) -> str:
    return "features" if isinstance(inputs, Vectors) else "text" if isinstance(inputs, Texts) else "images"


def names_of(inputs: Inputs) -> tuple[str, ...]:
    """The columns that features or texts came from."""
    return inputs.names if isinstance(inputs, Vectors) else (inputs.column,) if isinstance(inputs, Texts) else ()


def _key_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def open_image(path: Path) -> Image.Image:
    return _decoded(path, _read(path))


def open_unchanged(path: Path, key: str) -> Image.Image:
    """Open an image whose bytes must still have this key, since what is computed from it is cached under the key."""
    if _key_of(data := _read(path)) != key:
        raise UserError(f"{path} has changed since the data was loaded. Run the command again.")
    return _decoded(path, data)


def _decoded(path: Path, data: bytes, roughly: bool = False) -> Image.Image:
    """An upright RGB image. Transparent parts are shown on white, and 16-bit grey is scaled, not clipped.

    `roughly` decodes a JPEG at an eighth of its size, which still reads every byte.
    """
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as file:
            if file.width * file.height > MAX_PIXELS:
                raise OSError(f"{file.width} x {file.height} is over the limit of {MAX_PIXELS:,} pixels")
            if file.mode in ("I", "F"):
                raise OSError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
            if roughly:
                file.draft(None, (1, 1))
            image = ImageOps.exif_transpose(file)
    except Image.UnidentifiedImageError:
        raise UserError(f"{path}: it is no image of a known format") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: {error}") from None
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _scan(paths: list[Path]) -> list[str]:
    problems: list[str] = []

    def check(path: Path) -> str:
        try:
            _decoded(path, data := _read(path), roughly=True)
        except UserError as error:
            problems.append(str(error))
            return ""
        return _key_of(data)

    with ThreadPoolExecutor() as pool:
        keys = list(progress(pool.map(check, paths), "Checking images", len(paths)))
    if problems:
        raise UserError(f"Replace or remove {len(problems)} unreadable image(s): {some(sorted(problems), 20)}")
    return keys
