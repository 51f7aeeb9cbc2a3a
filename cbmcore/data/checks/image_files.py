"""Settling which of a dataset's image files are there and how they are decoded, and refusing what would spoil them."""

from dataclasses import replace

import numpy as np

from cbmcore.config.errors import UserError, some
from cbmcore.data.dataset import Dataset
from cbmcore.data.images.decoding import Decoding, FourthBand, comes_out_blank, window_of
from cbmcore.data.images.inputs import Fit, ImageFiles
from cbmcore.data.images.planes import Window
from cbmcore.store.privacy import private

_MOST_BLANK = 0.2


def without_missing_images(dataset: Dataset, may_lack_most: bool) -> Dataset:
    """Keep the rows whose image exists."""
    inputs = dataset.inputs
    if not isinstance(inputs, ImageFiles):
        return dataset
    is_present = inputs.present()
    if is_present.all():
        return dataset
    missing = np.asarray(inputs.names)[~is_present]
    count = f"{len(missing):,} of {len(dataset):,} rows have no image"
    if not is_present.any():
        raise UserError(
            f"None of the {len(dataset):,} images exists. The first should be at {inputs.root / missing[0]}."
        )
    if is_present.mean() < 0.5 and not may_lack_most:
        raise UserError(
            f"{count}, such as {inputs.root / missing[0]}. Correct the paths, or to use the other rows alone, add "
            "--set data.missing_images=drop."
        )
    note = f"Partial copy: {count} and were left out: {private(some(missing, 3))}."
    return dataset.take(np.flatnonzero(is_present)).noting(note)


def with_decoding(dataset: Dataset, window: Window | None, fourth_band: FourthBand, fit: Fit) -> Dataset:
    """Check every image, and fix how all are read. Without a `window`, that of the training images is taken."""
    if not isinstance(dataset.inputs, ImageFiles):
        if window or fourth_band:
            raise UserError("data.window and data.fourth_band are for image files, and this data has none.")
        return dataset
    decoding = Decoding(is_window_given=window is not None, fourth_band=fourth_band)
    inputs = dataset.inputs if decoding == dataset.inputs.decoding else replace(dataset.inputs, decoding=decoding)
    deep = sum(depth.extent is not None for depth in inputs.depths)
    if window and not deep:
        raise UserError("data.window is for pixels of more than 8 bits, and these images have none.")
    window = window or window_of([inputs.depths[row] for row in dataset.rows("train")])
    if deep and window is None:
        raise UserError(
            f"{deep:,} image(s) have deep pixels, and no training image has. Give --set data.window=LOW,HIGH."
        )
    inputs = inputs.read_with(replace(decoding, window=window), None if fit == "crop" else fit)
    _refuse_boxes_outside(inputs)
    return replace(dataset, inputs=inputs).noting(*_window_notes(inputs))


def _window_notes(inputs: ImageFiles) -> list[str]:
    """Say what the window is. Refuse one that leaves many images blank."""
    if inputs.decoding.window is None:
        return []
    low, high = inputs.decoding.window
    notes = [f"Deep pixels run from black at {low:g} to white at {high:g}."]
    blank = [row for row, depth in enumerate(inputs.depths) if comes_out_blank(depth, inputs.decoding)]
    count = f"{len(blank):,} of {len(inputs):,} images come out blank"
    if len(blank) > _MOST_BLANK * len(inputs):
        darkest, brightest = inputs.depths[blank[0]].detail or (low, high)
        raise UserError(
            f"{notes[0]} So {count}, such as {inputs.names[blank[0]]}, whose values run from {darkest:.4g} to "
            f"{brightest:.4g}. Give the range that matters: --set data.window=LOW,HIGH."
        )
    return [*notes, f"{count}, such as {private(str(inputs.names[blank[0]]))}."] if blank else notes


def _refuse_boxes_outside(inputs: ImageFiles) -> None:
    if inputs.boxes is None:
        return
    sizes = np.array([depth.size for depth in inputs.depths])
    outside = np.flatnonzero((inputs.boxes[:, :2] >= sizes).any(1))
    if outside.size:
        row = outside[0]
        raise UserError(
            f"{outside.size:,} box(es) lie outside their image, such as {inputs.boxes[row].tolist()} in "
            f"{inputs.names[row]}, which has {sizes[row, 0]} x {sizes[row, 1]} pixels. Check the columns of `box`."
        )
