"""From an image file's bytes to 8-bit RGB. Training, the feature cache, `predict` and the report all decode here."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, some

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif", ".jp2", ".pgm", ".ppm",
    ".heic", ".heif", ".dcm", ".dicom", ".ima",
)  # fmt: skip
_OTHER_SUFFIXES = (
    ".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".aae", ".yaml", ".yml", ".xlsx", ".parquet",
    ".db", ".ini", ".log", ".html", ".py", ".ipynb", ".docx",
)  # fmt: skip
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MOST_CHANNELS = 3

Window = tuple[float, float]
"""The pixel values that become black and white."""


@dataclass(frozen=True)
class Decoding:
    """How one dataset's files become 8-bit pixels. A model stores it, so that it always reads as it was trained."""

    window: Window | None = None
    """For pixels of more than 8 bits. None if the training images had none."""
    is_window_given: bool = False
    """Whether the user set it. It then also takes the place of a DICOM file's own."""
    reads_pages: bool = True
    """If not, a TIFF file is its first page."""


class Planes(NamedTuple):
    """An image as the numbers that its file holds, where those aren't plain 8-bit pixels."""

    values: Array
    """[height, width, 1 to 3]"""
    window: Window | None = None
    """The file's own."""
    is_inverted: bool = False


class Depth(NamedTuple):
    """What a dataset must know of each file to choose its window."""

    extent: Window | None = None
    """Its least and greatest value, if it needs a window."""
    has_pages: bool = False


def decode(path: Path, data: bytes, decoding: Decoding) -> Image.Image:
    """An upright RGB image. Transparent parts are shown on white."""
    content = _read(path, data, decoding.reads_pages)
    if isinstance(content, Planes):
        return _as_image(path, content, decoding)
    if content.has_transparency_data:
        content = Image.alpha_composite(Image.new("RGBA", content.size, "white"), content.convert("RGBA"))
    return content.convert("RGB")


def depth_of(path: Path, data: bytes) -> Depth:
    """Also checks that the whole file can be read."""
    content = _read(path, data, reads_pages=True, roughly=True)
    if not isinstance(content, Planes):
        return Depth()
    has_pages = content.values.shape[2] > 1
    if content.window or not (finite := content.values[np.isfinite(content.values)]).size:
        return Depth(None, has_pages)
    return Depth((float(finite.min()), float(finite.max())), has_pages)


def window_of(depths: list[Depth]) -> Window | None:
    """From the darkest to the brightest of these images, but for one in a hundred at each end."""
    if not (extents := [depth.extent for depth in depths if depth.extent]):
        return None
    lows, highs = zip(*extents, strict=True)
    low, high = float(np.quantile(lows, 0.01, method="lower")), float(np.quantile(highs, 0.99, method="higher"))
    return low, high if high > low else low + 1


def _as_image(path: Path, planes: Planes, decoding: Decoding) -> Image.Image:
    window = decoding.window if decoding.is_window_given else planes.window or decoding.window
    if window is None:
        raise UserError(f"{path}: it has deep pixels, and the training images had 8 bits. Convert it as they were")
    low, high = window
    levels = np.nan_to_num(256 * (planes.values.astype(np.float64) - low) / (high - low))
    pixels = levels.clip(0, 255).astype(np.uint8)
    pixels = 255 - pixels if planes.is_inverted else pixels
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels[..., 0]).convert("RGB")
    return Image.fromarray(np.pad(pixels, [(0, 0), (0, 0), (0, _MOST_CHANNELS - pixels.shape[2])]))


def _read(path: Path, data: bytes, reads_pages: bool, roughly: bool = False) -> Image.Image | Planes:
    """`roughly` decodes a JPEG at an eighth of its size, which still reads every byte."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if data[128:132] == b"DICM" or path.suffix.lower() in (".dcm", ".dicom", ".ima"):
                return _dicom(data)
            if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS:
                _library("pillow_heif", "HEIC").register_heif_opener()
            return _with_pillow(data, reads_pages, roughly)
    except Image.UnidentifiedImageError:
        raise UserError(f"{path}: it is no image of a known format") from None
    except (OSError, SyntaxError, ValueError, RuntimeError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())[:300]}") from None


def _library(name: str, needed_for: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise OSError(f"{needed_for} needs an extra. In cbmsweep's folder, run: pip install '.[medical]'") from None


def _check_size(width: int, height: int, channels: int = 1) -> None:
    if width * height > MAX_PIXELS:
        raise OSError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels")
    if channels > _MOST_CHANNELS:
        raise OSError(
            f"it has {channels} pages or channels, and a network reads {_MOST_CHANNELS}. Save the three that matter, "
            "or a projection, or each slice as a file of its own"
        )


def _with_pillow(data: bytes, reads_pages: bool, roughly: bool) -> Image.Image | Planes:
    try:
        file = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        if data[:4] in _TIFF_STARTS:  # Such as one with float or many channels.
            return _samples_of(data, "tiff")
        raise
    with file:
        _check_size(*file.size)
        if reads_pages and _loses_samples(file):
            return _samples_of(data, str(file.format).lower())
        if roughly:
            file.draft(None, (1, 1))
        if reads_pages and file.format == "TIFF" and len(pages := _pages(file)) > 1:
            values = np.dstack([np.asarray(page.convert("L") if page.mode in "1P" else page) for page in pages])
            _check_size(*file.size, values.shape[2])
            return Planes(values, (0, 256) if values.dtype == np.uint8 else None)
        file.seek(file.tell() if file.format == "HEIF" else 0)
        image = ImageOps.exif_transpose(file)
    return Planes(np.asarray(image)[..., None]) if image.mode.startswith(("I", "F")) else image


def _pages(file: Any) -> list[Image.Image]:
    """A smaller page is a preview or a level of a pyramid."""
    size = file.size
    _check_size(file.width, file.height, sum(page.size == size for page in ImageSequence.Iterator(file)))
    return [ImageOps.exif_transpose(page) for page in ImageSequence.Iterator(file) if page.size == size]


def _loses_samples(file: Any) -> bool:
    """Pillow keeps only the top 8 bits of deep colour, and drops a TIFF's further channels."""
    if file.format == "TIFF":
        bits, samples = file.tag_v2.get(258, (1,)), file.tag_v2.get(277, 1)
        return samples > len(file.getbands()) or (samples > 1 and max(bits) > 8)
    return file.format == "PNG" and file.mode in ("RGB", "RGBA", "LA") and ";16" in str(file.tile[0].args)


def _samples_of(data: bytes, kind: str) -> Planes:
    codecs = _library("imagecodecs", "An image with deep colour or unusual channels")
    values = np.atleast_3d(codecs.png_decode(data) if kind == "png" else codecs.tiff_decode(data, index=None))
    if kind == "png" and values.shape[2] in (2, 4):
        values = values[..., :-1]  # Without its alpha.
    if values.ndim > 3:
        _check_size(1, 1, max(int(np.prod(sorted(values.shape)[:-2])), _MOST_CHANNELS + 1))
    values = np.moveaxis(values, 0, 2) if values.shape[0] < min(values.shape[1:]) else values
    _check_size(values.shape[1], values.shape[0], values.shape[2])
    return Planes(values, (0, 256) if values.dtype == np.uint8 else None)


def _dicom(data: bytes) -> Planes:
    pydicom = _library("pydicom", "DICOM")
    try:
        file = pydicom.dcmread(io.BytesIO(data), force=True)
        frames, samples = int(file.get("NumberOfFrames") or 1), file.SamplesPerPixel
        _check_size(file.Columns, file.Rows, frames * samples)
        stored, kind = file.pixel_array, file.PhotometricInterpretation
    except (AttributeError, KeyError, TypeError, pydicom.errors.InvalidDicomError) as error:
        raise OSError(f"it is no DICOM image ({error})") from None
    if kind == "PALETTE COLOR":
        stored = pydicom.pixels.apply_color_lut(stored, file)
        return Planes(stored, (0, 2 ** (8 * stored.itemsize)))
    if samples > 1:
        return Planes(stored, (0, 2**file.BitsStored))
    values = pydicom.pixels.apply_modality_lut(stored, file)
    values = np.moveaxis(values, 0, 2) if frames > 1 else values[..., None]
    window: Window | None = (0, 256) if values.dtype == np.uint8 else None
    if file.get("WindowCenter") is not None and file.get("WindowWidth"):
        centre, width = (float(np.ravel(value)[0]) for value in (file.WindowCenter, file.WindowWidth))
        window = centre - width / 2, centre + width / 2
    return Planes(values, window, is_inverted=kind == "MONOCHROME1")


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "__MACOSX", "@eaDir"))


class ImageSearch:
    """Finds the images below some folders, and counts the other files there by their suffix."""

    def __init__(self) -> None:
        self._others: Counter[str] = Counter()

    def below(self, folder: Path) -> Iterator[Path]:
        for path in (path for path in sorted(folder.iterdir()) if not is_hidden(path)):
            if path.is_dir():
                yield from self.below(path)
            elif path.suffix.lower() in IMAGE_SUFFIXES or _is_dicom(path):
                yield path
            else:
                self._others[path.suffix.lower() or "no suffix"] += 1

    def notes(self) -> list[str]:
        """Say which files were passed over. Raises if some of those may be images."""
        counted = {suffix: f"{count:,} ({suffix})" for suffix, count in self._others.most_common()}
        if doubtful := [text for suffix, text in counted.items() if suffix not in _OTHER_SUFFIXES]:
            raise UserError(
                f"The folders hold files that may be images, and that cbmsweep can't read: {some(doubtful, 10)}. "
                "Convert them to PNG or TIFF, or move them away."
            )
        return [f"Files that are no images were passed over: {some(counted.values(), 10)}."] if counted else []


def _is_dicom(path: Path) -> bool:
    """Scanners often write DICOM files without a suffix."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
