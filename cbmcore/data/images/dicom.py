"""Reading a DICOM image through its rescale, its palette and its own way of being shown, by pydicom."""

import io
from typing import Any

import numpy as np

from cbmcore.data.images.planes import Planes, Window, check_size, medical_library
from cbmcore.runtime.arrays import Array


def read_dicom(data: bytes, uses_own_window: bool) -> Planes:
    """Read a DICOM file.

    Without `uses_own_window`, grey values stay in the unit of their rescale, such as Hounsfield's.
    """
    pydicom = medical_library("pydicom", "DICOM")
    try:
        file = pydicom.dcmread(io.BytesIO(data), force=True)
        frames = int(file.get("NumberOfFrames") or 1)
        check_size(file.Columns, file.Rows, frames * file.SamplesPerPixel)
        stored = file.pixel_array
        kind = file.PhotometricInterpretation
        if kind == "PALETTE COLOR":
            return _through_palette(file, stored)
        if file.SamplesPerPixel > 1:
            return Planes(stored, (0, 2**file.BitsStored))
        by_frame = stored.reshape(frames, file.Rows, file.Columns)
        planes = [_grey_frame(file, frame, values, uses_own_window) for frame, values in enumerate(by_frame)]
    except (AttributeError, KeyError, TypeError, NotImplementedError, pydicom.errors.InvalidDicomError) as error:
        raise OSError(f"it is no DICOM image ({error})") from None
    values = np.dstack([plane.values for plane in planes])
    return Planes(values, planes[0].window, kind == "MONOCHROME1", any(plane.was_misread for plane in planes))


def _through_palette(file: Any, stored: Array) -> Planes:
    """Apply the file's colour palette. Some scanners declare 16 bits a colour, and use only the lower eight."""
    from pydicom.pixels import apply_color_lut

    whole_palette = apply_color_lut(np.arange(2**file.BitsStored, dtype=stored.dtype), file)
    colours = apply_color_lut(stored, file)[..., :3]
    is_deep = whole_palette.max() > 255
    return Planes(colours, (0, 2**16 if is_deep else 256), was_misread=colours.itemsize > 1 and not is_deep)


def _functional_group(file: Any, frame: int, name: str) -> Any:
    """Return where a frame's setting is kept: in the frame's own group, in the shared group, or in the file itself."""
    own = file.get("PerFrameFunctionalGroupsSequence") or ()
    for group in (*own[frame : frame + 1], *(file.get("SharedFunctionalGroupsSequence") or ())):
        if group.get(name):
            return group.get(name)[0]
    return file


def _grey_frame(file: Any, frame: int, stored: Array, uses_own_window: bool) -> Planes:
    from pydicom.pixels import apply_modality_lut

    rescale = _functional_group(file, frame, "PixelValueTransformationSequence")
    display = _functional_group(file, frame, "FrameVOILUTSequence")
    values = apply_modality_lut(stored, rescale)
    is_enhanced = rescale is not file or display is not file
    planes = Planes(values, (0, 256) if values.dtype == np.uint8 else None, was_misread=is_enhanced)
    if uses_own_window:
        planes = _as_displayed(planes, display)
    padding = file.get("PixelPaddingValue")
    if planes.window is None and isinstance(padding, int) and (stored == padding).any():
        return Planes(np.where(stored == padding, np.nan, values), was_misread=True)
    return planes


def _as_displayed(planes: Planes, display: Any) -> Planes:
    """Apply the file's lookup table, or else its window, as pydicom's `apply_voi_lut` does."""
    if display.get("VOILUTSequence"):
        from pydicom.pixels.processing import apply_voi

        entries, first, bits = display.VOILUTSequence[0].LUTDescriptor
        indices = np.rint(planes.values).astype(np.int64).clip(first, first + (entries or 2**16) - 1)
        return Planes(apply_voi(indices, display), (0, 2**bits), was_misread=True)
    if display.get("WindowCenter") is None or not display.get("WindowWidth"):
        return planes
    centre, width = (float(np.ravel(value)[0]) for value in (display.WindowCenter, display.WindowWidth))
    if str(display.get("VOILUTFunction", "")).upper() == "SIGMOID":
        return Planes(np.tanh(2 * (planes.values - centre) / width), (-1, 1), was_misread=True)
    window: Window = centre - width / 2, centre + width / 2
    return planes._replace(window=window)
