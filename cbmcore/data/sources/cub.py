"""CUB-200-2011 (Wah et al., 2011) in its official layout."""

from pathlib import Path
from typing import Literal

import numpy as np

from cbmcore.config.errors import UserError
from cbmcore.data.dataset import TEST, TRAIN, VAL, Dataset, Variable
from cbmcore.data.files import damaged, locate, numbers, one_of, read_lines, read_numbered
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.ratings import Ratings
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.sources.download import download
from cbmcore.runtime.arrays import Array

URL = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"
MD5 = "97eceeb196236b17998738112f37df78"
CLASSES = 200
IMAGES = 11_788
ATTRIBUTES = 312
_KOH_FILES = Path(__file__).with_name("koh")
PER_IMAGE = "attributes/image_attribute_labels.txt"
PER_CLASS = "attributes/class_attribute_labels_continuous.txt"
NOT_VISIBLE = 1

# The 0-based attributes of Koh et al. (2020). Pinned, since they came from an unseeded split.
KOH = (
    1, 4, 6, 7, 10, 14, 15, 20, 21, 23, 25, 29, 30, 35, 36, 38, 40, 44, 45, 50, 51, 53, 54, 56, 57, 59, 63, 64,
    69, 70, 72, 75, 80, 84, 90, 91, 93, 99, 101, 106, 110, 111, 116, 117, 119, 125, 126, 131, 132, 134, 145,
    149, 151, 152, 153, 157, 158, 163, 164, 168, 172, 178, 179, 181, 183, 187, 188, 193, 194, 196, 198, 202,
    203, 208, 209, 211, 212, 213, 218, 220, 221, 225, 235, 236, 238, 239, 240, 242, 243, 244, 249, 253, 254,
    259, 260, 262, 268, 274, 277, 283, 289, 292, 293, 294, 298, 299, 304, 305, 308, 309, 310, 311,
)  # fmt: skip


@register_dataset("cub")
class Cub(DataSource):
    """The dataset `cub`: photos of 200 bird species, with their attributes."""

    attributes: Literal["koh", "all"] = "koh"
    """Koh's 112 concepts, or all 312."""
    votes: Literal["class", "image", "koh"] = "class"
    """Give each image its class's majority vote, or its own annotation ("not visible" is unknown). `koh` is the class
    matrix and the validation split of Koh et al., which the papers use."""

    def origin(self) -> str:
        credit = "CUB-200-2011 (Wah, Branson, Welinder, Perona and Belongie, 2011)."
        if self.attributes == "all":
            return f"{credit} All 312 attributes."
        return (
            f"{credit} Koh et al. (2020) gave each class the majority vote of its images on each of 312 attributes, "
            "and kept the 112 that at least 10 classes then have. data.attributes=all keeps all."
        )

    def read(self, path: Path | None) -> Dataset:
        path = path or download("cub", URL, MD5)
        root = locate(path, "images.txt", "CUB_200_2011/images.txt", source=URL).parent

        def file(*names: str) -> Path:
            return locate(root, *names, source=URL)

        classes = read_numbered(file("classes.txt"), str)
        images = read_numbered(file("images.txt"), str)
        counted = f"images.txt has {len(images):,} rows and image_class_labels.txt has"
        labels = np.array(read_numbered(file("image_class_labels.txt"), one_of(range(1, len(classes) + 1))))
        if len(labels) != len(images):
            shorter = "images.txt" if len(images) < len(labels) else "image_class_labels.txt"
            raise damaged(root / shorter, f"{counted} {len(labels):,}")
        in_train = np.array(read_numbered(file("train_test_split.txt"), one_of("01"), len(images)), bool)
        names = file("../attributes.txt", "attributes/attributes.txt", "attributes.txt")
        attributes = read_numbered(names, str, ATTRIBUTES)

        notes: tuple[str, ...] = ()
        split = np.where(in_train, TRAIN, TEST)
        has_answers = self.votes == "image" or (root / PER_IMAGE).exists()
        answers = _per_image(file(PER_IMAGE), len(images)) if has_answers else None
        if answers is None:
            rates = np.array(read_lines(file(PER_CLASS), numbers(ATTRIBUTES), len(classes))) / 100
        else:  # The published rates include the answers on the test images, which `:second` plays.
            rates = _rates(answers[in_train], labels[in_train], len(classes))
        if self.votes == "koh":
            values = self._koh_matrix(len(classes), len(images))[labels]
            split[np.array(read_lines(_KOH_FILES / "validation_ids.txt", int)) - 1] = VAL
        elif answers is None:
            values = (rates >= 0.5)[labels]
            notes = ("Concepts are the class matrix at >= 50, since the per-image attribute file is absent.",)
        elif self.votes == "image":
            values = answers
        else:  # A tie, also of no votes, counts as present.
            values = ~(rates < 0.5)[labels]

        chosen = list(KOH if self.attributes == "koh" else range(ATTRIBUTES))
        ratings = None
        if answers is not None and self.votes != "image":
            ratings = Ratings(answers[:, None, chosen], np.full((len(images), 1), np.nan))
        return Dataset(
            inputs=ImageFiles(root / "images", np.array(images)),
            concepts=tuple(Variable(attributes[j], group=attributes[j].split("::")[0]) for j in chosen),
            concept_values=values[:, chosen],
            target=Variable("species", "categorical", tuple(classes)),
            labels=labels,
            split=split,
            notes=notes,
            ratings=ratings,
            answer_rates=None if self.votes == "image" else rates[:, chosen].astype(np.float32),
        )

    def _koh_matrix(self, classes: int, images: int) -> Array:
        """[200, 312], with only Koh's columns filled."""
        if self.attributes != "koh":
            raise UserError("data.votes=koh has only Koh's 112 concepts. Leave data.attributes=all out.")
        if (classes, images) != (CLASSES, IMAGES):
            raise UserError(
                f"data.votes=koh needs CUB's own lists of {CLASSES} classes and {IMAGES:,} images, but these have "
                f"{classes} and {images:,}. Image files may be missing; their lines may not."
            )
        matrix = np.zeros((CLASSES, ATTRIBUTES), np.float32)
        matrix[:, KOH] = read_lines(_KOH_FILES / "class_concepts.txt", lambda line: list(map(int, line)))
        return matrix


def _per_image(path: Path, images: int) -> Array:
    """[images, 312] with NaN where a part is marked absent and not visible."""
    try:  # Some rows have a sixth column; the first four always hold.
        rows = np.loadtxt(path, dtype=np.int32, usecols=range(4), ndmin=2, encoding="utf-8-sig")
        image, attribute, present, certainty = rows.T
        values = np.full((images, ATTRIBUTES), -1, np.float32)
        values[image - 1, attribute - 1] = np.where((present == 0) & (certainty == NOT_VISIBLE), np.nan, present)
    except (ValueError, IndexError) as error:
        raise damaged(path, str(error)) from None
    if (values < 0).any():
        raise damaged(path, f"{(values < 0).sum():,} of its {values.size:,} rows are missing")
    return values


def _rates(answers: Array, labels: Array, classes: int) -> Array:
    """[classes, 312] the share of the answers that are yes, or NaN where there is none."""
    yes, given = np.zeros((2, classes, ATTRIBUTES))
    np.add.at(yes, labels, answers == 1)
    np.add.at(given, labels, ~np.isnan(answers))
    return yes / np.where(given > 0, given, np.nan)
