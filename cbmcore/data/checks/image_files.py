"""Settling which of a dataset's image files are there and how they are decoded, and refusing what would spoil them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cbmcore.config.errors import UserError, some
from cbmcore.data.dataset import TRAIN, Dataset
from cbmcore.data.images.decoding import Decoding, FourthBand, comes_out_blank, window_of
from cbmcore.data.images.inputs import Fit, ImageFiles
from cbmcore.data.images.planes import Window
from cbmcore.data.inputs import inputs_of_type, with_views
from cbmcore.store.privacy import private

_MOST_BLANK = 0.2


def without_missing_images(dataset: Dataset, may_lack_most: bool) -> Dataset:
    """Keep the rows whose image files all exist."""
    is_kept = np.ones(len(dataset), bool)
    missing: list[str] = []
    example = Path()
    for part, view in inputs_of_type(dataset.inputs, ImageFiles):
        exists = view.present()
        is_kept[part.is_present] &= exists
        names = np.asarray(view.names)[~exists].tolist()
        if names and not missing:
            example = view.root / names[0]
        missing += names
    if not missing:
        return dataset
    count = f"{(~is_kept).sum():,} of {len(dataset):,} rows have no image"
    if not is_kept.any():
        raise UserError(f"None of the {len(dataset):,} images exists. The first should be at {example}.")
    if is_kept.mean() < 0.5 and not may_lack_most:
        raise UserError(
            f"{count}, such as {example}. Correct the paths, or to use the other rows alone, add "
            "--set data.missing_images=drop."
        )
    note = f"Partial copy: {count} and were left out: {private(some(missing, 3))}."
    return dataset.take(np.flatnonzero(is_kept)).noting(note)


def with_decoding(dataset: Dataset, window: Window | None, fourth_band: FourthBand, fit: Fit) -> Dataset:
    """Check every image, and fix how all are read. Without a `window`, each view takes that of its training images."""
    parts = inputs_of_type(dataset.inputs, ImageFiles)
    if not parts:
        if window or fourth_band:
            raise UserError("data.window and data.fourth_band are for image files, and this data has none.")
        return dataset
    decoding = Decoding(is_window_given=window is not None, fourth_band=fourth_band)
    views = []
    for part, view in parts:
        view = view if decoding == view.decoding else replace(view, decoding=decoding)
        training_rows = np.flatnonzero(dataset.split[part.is_present] == TRAIN)
        own_window = window or window_of([view.depths[row] for row in training_rows])
        if _deep_images(view) and own_window is None:
            raise UserError(
                f"{_deep_images(view):,} image(s) have deep pixels, and no training image has. Give --set "
                "data.window=LOW,HIGH."
            )
        views.append(view.read_with(replace(decoding, window=own_window), None if fit == "crop" else fit))
        _refuse_boxes_outside(views[-1])
    if window and not any(map(_deep_images, views)):
        raise UserError("data.window is for pixels of more than 8 bits, and these images have none.")
    notes = [note for view in views for note in _window_notes(view)]
    return replace(dataset, inputs=with_views(dataset.inputs, views)).noting(*notes)


def _deep_images(view: ImageFiles) -> int:
    return sum(depth.extent is not None for depth in view.depths)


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
