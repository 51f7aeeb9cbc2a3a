"""Reading the TIFF files that Pillow would change, by tifffile: deep, signed, inverted, paged or with gaps."""

import io
from typing import Any

import numpy as np

from cbmcore.data.images.planes import Planes, check_size
from cbmcore.runtime.arrays import Array

_WHITE_IS_ZERO = 0
_PALETTE = 3
_NO_DATA = 42113
_ORIENTATION = 274
_COLOUR_BANDS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3, 8: 3}  # By photometric interpretation.
_ALPHAS = (1, 2)


def read_tiff(data: bytes, drops_fourth_band: bool) -> Planes | None:
    """Return None for one page of plain 8-bit pixels, which Pillow reads as its format says."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        first: Any = file.pages[0]
        pages: list[Any] = [page for page in file.pages if page.shape == first.shape]  # A smaller one is a preview.
        check_size(first.imagewidth, first.imagelength, len(pages))
        if len(pages) == 1 and _is_plain(first):
            return None
        values = np.dstack([_bands(page, drops_fourth_band) for page in pages])
        check_size(first.imagewidth, first.imagelength, values.shape[2])
        return _planes(_upright(values, first.tags.valueof(_ORIENTATION, 1)), first)


def _has_alpha(page: Any) -> bool:
    return len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHAS


def _has_shallow_palette(page: Any) -> bool:
    """The format has 16 bits a colour, and some writers use only the lower eight."""
    return page.photometric == _PALETTE and page.colormap.max() <= 255


def _is_plain(page: Any) -> bool:
    has_only_colours = page.samplesperpixel == _COLOUR_BANDS.get(page.photometric, 0) + _has_alpha(page)
    return page.dtype in (np.uint8, bool) and has_only_colours and not _has_shallow_palette(page)


def _bands(page: Any, drops_fourth_band: bool) -> Array:
    """[height, width, bands]"""
    values = page.asarray()
    if page.photometric == _PALETTE:
        colours = page.colormap if _has_shallow_palette(page) else page.colormap >> 8
        return colours.T.astype(np.uint8)[values.astype(int)]
    values = np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values[..., None]
    if values.dtype == bool:
        return values * np.uint8(255)
    is_opaque = _has_alpha(page) and np.ptp(values[..., -1]) == 0
    return values[..., :-1] if is_opaque or (drops_fourth_band and values.shape[2] == 4) else values


def _upright(values: Array, orientation: int) -> Array:
    """Undo the EXIF orientation, 1 to 8."""
    values = values.swapaxes(0, 1) if orientation > 4 else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values


def _planes(values: Array, page: Any) -> Planes:
    is_inverted = page.photometric == _WHITE_IS_ZERO
    if values.dtype == np.uint8:
        levels = 256 if page.photometric == _PALETTE or page.dtype == bool else 2**page.bitspersample
        return Planes(values, (0, levels), is_inverted, was_misread=_has_shallow_palette(page))
    was_misread = is_inverted or values.dtype in (np.uint32, np.int8) or page.bitspersample % 8 > 0
    if _NO_DATA in page.tags:
        is_gap = values == np.asarray(float(page.tags.valueof(_NO_DATA))).astype(np.result_type(values, np.float32))
        if is_gap.any():
            return Planes(np.where(is_gap, np.nan, values), None, is_inverted, was_misread=True)
    return Planes(values, None, is_inverted, was_misread)
