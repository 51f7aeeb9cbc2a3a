"""The sizes of dataset that fit in 8 GB of memory. A larger one is refused before any work."""

from cbmcore.config.errors import UserError
from cbmcore.data.dataset import Dataset

MOST_VALUES = 5000
MOST_CELLS = 150_000_000


def check_width(dataset: Dataset) -> None:
    """Refuse concepts with too many values in all, since ranking them counts every pair of values."""
    values = sum(max(concept.width, 2) for concept in dataset.concepts)
    if values > MOST_VALUES:
        widest = max(dataset.concepts, key=lambda concept: concept.width)
        raise UserError(
            f"The concepts have {values:,} values in all, and the limit is {MOST_VALUES:,}. '{widest.name}' has "
            f"{widest.width}. Merge rare categories, or choose some concepts with --set data.concepts=NAMES."
        )


def check_cells(dataset: Dataset) -> None:
    """Refuse a dataset too large to evaluate, which takes a number for each sample and each class or concept column."""
    columns = sum(concept.width for concept in dataset.concepts)
    classes = len(dataset.target.values)
    cells = len(dataset) * (columns + classes)
    if cells > MOST_CELLS:
        raise UserError(
            f"{len(dataset):,} samples x ({classes:,} classes + {columns:,} concept columns) is {cells:,}, and the "
            f"limit for training is {MOST_CELLS:,}. Use fewer, with --set data.max_per_class=N or data.max_classes=N."
        )
