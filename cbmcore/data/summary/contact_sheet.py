"""One picture of some training images of each class, as the network sees them."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from cbmcore.data.dataset import Dataset
from cbmcore.data.images.inputs import ImageArray, ImageFiles
from cbmcore.data.images.pixels import pixel_chunks
from cbmcore.data.images.preprocessing import Preprocessing
from cbmcore.data.splits import strata

_MOST_CLASSES = 20
_IMAGES_PER_CLASS = 8
_SIDE = 128
_CAPTION = 16


def contact_sheet(dataset: Dataset, preprocessing: Preprocessing) -> Image.Image:
    """Draw a row of training images for each class, under the class's name."""
    assert isinstance(dataset.inputs, ImageFiles | ImageArray)
    train = np.random.default_rng(0).permutation(dataset.rows("train"))
    classes = strata(dataset)[train]
    shown = np.unique(classes)[:_MOST_CLASSES]
    sheet = Image.new("RGB", (_IMAGES_PER_CLASS * (_SIDE + 2), len(shown) * (_SIDE + _CAPTION)), "white")
    unscaled = replace(preprocessing, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))
    for row, label in enumerate(shown):
        top = row * (_SIDE + _CAPTION)
        name = dataset.target.values[label] if dataset.is_classification else ""
        ImageDraw.Draw(sheet).text((2, top + 2), name, "black")
        chosen = dataset.inputs.take(np.sort(train[classes == label][:_IMAGES_PER_CLASS]))
        pixels = torch.from_numpy(np.concatenate(list(pixel_chunks(chosen, preprocessing))))
        for column, seen in enumerate((255 * unscaled(pixels)).round().byte().permute(0, 2, 3, 1).numpy()):
            image = ImageOps.contain(Image.fromarray(np.ascontiguousarray(seen)), (_SIDE, _SIDE))
            sheet.paste(image, (column * (_SIDE + 2), top + _CAPTION))
    return sheet
