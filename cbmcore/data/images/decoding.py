"""From an image file's bytes to 8-bit RGB. Training, the feature cache, `predict` and the report all decode here."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cbmcore.config.errors import UserError, some
from cbmcore.data.images.dicom import read_dicom
from cbmcore.data.images.planes import MOST_CHANNELS, Planes, Window, check_size, medical_library
from cbmcore.data.images.tiff import read_tiff
from cbmcore.runtime.arrays import Array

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
_OPAQUE = 250
_LEAST_LEVELS = 8  # An image with fewer different values, such as a mask, has no detail to lose.

FourthBand = Literal["", "alpha", "drop"]


@dataclass(frozen=True)
class Decoding:
    """How one dataset's files become 8-bit pixels. A model stores it, so that it always reads as it was trained."""

    window: Window | None = None
    """For pixels of more than 8 bits. None if the training images had none."""
    is_window_given: bool = False
    """Whether the user set it. It then also takes the place of a DICOM file's own."""
    reads_pages: bool = True
    """If not, a TIFF file is its first page."""
    fourth_band: FourthBand = ""
    """What to do with a fourth band. Unless this says, it is alpha only if it is opaque somewhere."""
    refuses_misread_files: bool = False
    """Set for an export of format 3 or earlier, which was trained on other pixels than such a file now gives."""


class Depth(NamedTuple):
    """A file's size and range of values, from which a dataset chooses and checks its window."""

    extent: Window | None = None
    """Its least and greatest value, if it needs a window."""
    has_pages: bool = False
    detail: Window | None = None
    """The range of its values without the two extremes, if it has deep pixels with any detail."""
    was_misread: bool = False
    size: tuple[int, int] = (0, 0)
    """Width and height."""


def decode(path: Path, data: bytes, decoding: Decoding) -> Image.Image:
    """Decode a file's bytes to an upright RGB image. Transparent parts are shown on white."""
    content, _ = _read(path, data, decoding)
    return _as_image(path, content, decoding) if isinstance(content, Planes) else _on_white(content)


def rough_view(path: Path, side: int) -> Image.Image:
    """Return an RGB image of at least this side, quickly. Deep pixels go through a window of their own."""
    content, _ = _read(path, path.read_bytes(), Decoding(fourth_band="drop"), side)
    if not isinstance(content, Planes):
        return _on_white(content)
    return _as_image(path, content, Decoding(window_of([_depth(content)]) or (0, 1)))


def depth_of(path: Path, data: bytes, decoding: Decoding) -> Depth:
    """Measure a file's size and range of values, which also checks that all of it can be read."""
    content, size = _read(path, data, decoding, least_side=1)
    return (_depth(content) if isinstance(content, Planes) else Depth())._replace(size=size)


def _depth(planes: Planes) -> Depth:
    depth = Depth(has_pages=planes.values.shape[2] > 1, was_misread=planes.was_misread)
    finite = planes.values[np.isfinite(planes.values)]
    if not finite.size:
        return depth
    levels = np.unique(finite[:: finite.size // 10_000 + 1])
    if len(levels) >= _LEAST_LEVELS:
        depth = depth._replace(detail=(float(levels[1]), float(levels[-2])))
    return depth if planes.window else depth._replace(extent=(float(finite.min()), float(finite.max())))


def window_of(depths: list[Depth]) -> Window | None:
    """Return a window from the darkest to the brightest of these images, less one in a hundred at each end."""
    extents = [depth.extent for depth in depths if depth.extent]
    if not extents:
        return None
    lows, highs = zip(*extents, strict=True)
    low = float(np.quantile(lows, 0.01, method="lower"))
    high = float(np.quantile(highs, 0.99, method="higher"))
    return low, high if high > low else low + 1


def comes_out_blank(depth: Depth, decoding: Decoding) -> bool:
    """Whether the dataset's window leaves fewer than two grey levels of an image's detail."""
    if not (depth.detail and decoding.window and (depth.extent or decoding.is_window_given)):
        return False
    low, high = decoding.window
    darkest, brightest = np.clip(depth.detail, low, high)
    return bool(256 * (brightest - darkest) < 2 * (high - low))


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _as_image(path: Path, planes: Planes, decoding: Decoding) -> Image.Image:
    if planes.was_misread and decoding.refuses_misread_files:
        raise UserError(f"{path}: the release that made this model misread such files. Train the model again")
    window = decoding.window if decoding.is_window_given else planes.window or decoding.window
    if window is None:
        raise UserError(f"{path}: it has deep pixels, and the training images had 8 bits. Convert it as they were")
    low, high = window
    levels = 256 * (planes.values.astype(np.float64) - low) / (high - low)
    pixels = np.nan_to_num(levels).clip(0, 255).astype(np.uint8)
    if planes.is_inverted:
        pixels = np.where(np.isnan(levels), pixels, 255 - pixels)
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels[..., 0]).convert("RGB")
    return Image.fromarray(np.pad(pixels, [(0, 0), (0, 0), (0, MOST_CHANNELS - pixels.shape[2])]))


def _read(
    path: Path, data: bytes, decoding: Decoding, least_side: int | None = None
) -> tuple[Image.Image | Planes, tuple[int, int]]:
    """Return the content, and its whole width and height. With `least_side`, a JPEG file is decoded at a fraction of
    its size, which still reads every byte."""
    try:
        with warnings.catch_warnings(action="ignore"):
            planes = _planes_of(path, data, decoding)
            if planes is not None:
                return planes, (planes.values.shape[1], planes.values.shape[0])
            return _with_pillow(data, "alpha" if decoding.refuses_misread_files else decoding.fourth_band, least_side)
    except Image.UnidentifiedImageError:
        raise UserError(f"{path}: it is no image of a known format") from None
    except (OSError, SyntaxError, ValueError, RuntimeError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())[:300]}") from None


def _planes_of(path: Path, data: bytes, decoding: Decoding) -> Planes | None:
    """Read a file that Pillow can't, or would change. Return None for any other."""
    if data[128:132] == b"DICM" or path.suffix.lower() in (".dcm", ".dicom", ".ima"):
        return read_dicom(data, uses_own_window=not decoding.is_window_given)
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS:
        medical_library("pillow_heif", "HEIC").register_heif_opener()
    if not decoding.reads_pages:
        return None
    if data[:4] in _TIFF_STARTS:
        return read_tiff(data, drops_fourth_band=decoding.fourth_band == "drop")
    return _deep_colour(data)


def _deep_colour(data: bytes) -> Planes | None:
    """Read a PNG or JPEG 2000 file with deep colour, of which Pillow would keep only the top 8 bits."""
    is_png = data.startswith(b"\x89PNG") and data[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")
    header = data.find(b"ihdr", 0, 200) if data[4:8] == b"jP  " else -1
    is_jpeg_2000 = header > 0 and data[header + 13] > 1 and data[header + 14] & 127 > 7
    if not is_png and not is_jpeg_2000:
        return None
    import imagecodecs

    with Image.open(io.BytesIO(data)) as file:
        check_size(*file.size)
    values: Array = imagecodecs.png_decode(data) if is_png else imagecodecs.jpeg2k_decode(data)
    return Planes(values[..., :-1] if values.shape[2] in (2, 4) else values, was_misread=is_jpeg_2000)


def _with_pillow(
    data: bytes, fourth_band: FourthBand, least_side: int | None
) -> tuple[Image.Image | Planes, tuple[int, int]]:
    with Image.open(io.BytesIO(data)) as file:
        check_size(*file.size)
        whole = file.size
        if least_side:
            file.draft(None, (least_side, least_side))
        is_turned = file.format != "TIFF" and file.getexif().get(ExifTags.Base.Orientation, 1) > 4
        image: Any = ImageOps.exif_transpose(file)
    size = whole[::-1] if is_turned else whole
    if image.mode.startswith(("I", "F")):
        return Planes(np.asarray(image)[..., None]), size
    if image.mode != "RGBA" or fourth_band == "alpha":
        return image, size
    if fourth_band == "drop":
        return image.convert("RGB"), size
    if image.getchannel("A").getextrema()[1] < _OPAQUE:
        raise OSError(
            "its fourth band is nowhere opaque, so it may be no alpha. In training, --set data.fourth_band=drop reads "
            "the other three, and data.fourth_band=alpha shows it on white"
        )
    return image, size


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
        doubtful = [text for suffix, text in counted.items() if suffix not in _OTHER_SUFFIXES]
        if doubtful:
            raise UserError(
                f"The folders hold files that may be images, and that cbmsweep can't read: {some(doubtful, 10)}. "
                "Convert them to PNG or TIFF, or move them away."
            )
        return [f"Files that are no images were passed over: {some(counted.values(), 10)}."] if counted else []


def _is_dicom(path: Path) -> bool:
    """Recognise a DICOM file by its content, since scanners often write no suffix."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
