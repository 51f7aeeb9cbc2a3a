"""An image as the numbers that its file holds, and the limits on its size. Each format's reader gives one."""

from importlib import import_module
from typing import Any, NamedTuple

from cbmcore.runtime.arrays import Array

MAX_PIXELS = 80_000_000
MOST_CHANNELS = 3

Window = tuple[float, float]
"""The pixel values that become black and white."""


class Planes(NamedTuple):
    """An image whose pixels aren't plain 8-bit ones."""

    values: Array
    """[height, width, 1 to 3], with NaN where the file says that it has no data."""
    window: Window | None = None
    """The file's own."""
    is_inverted: bool = False
    was_misread: bool = False
    """Whether exports of format 3 and earlier read it otherwise, so that their features don't fit these pixels."""


def check_size(width: int, height: int, channels: int = 1) -> None:
    if width * height > MAX_PIXELS:
        raise OSError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels")
    if channels > MOST_CHANNELS:
        raise OSError(
            f"it has {channels} pages or channels, and a network reads {MOST_CHANNELS}. Save the three that matter, "
            "or a projection, or each slice as a file of its own"
        )


def medical_library(name: str, needed_for: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise OSError(f"{needed_for} needs an extra. In cbmsweep's folder, run: pip install '.[medical]'") from None
