"""The `data.*` keys that every dataset has, and the registry of datasets."""

import re
from abc import abstractmethod
from collections.abc import Callable
from inspect import get_annotations
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from cbmcore.config.registry import Registry, is_builtin
from cbmcore.config.section import Formerly, Mark, Section
from cbmcore.data.dataset import Dataset
from cbmcore.data.images.decoding import FourthBand
from cbmcore.data.images.inputs import Fit
from cbmcore.data.words import NUMBER, listed

Names = Annotated[
    str, BeforeValidator(lambda given: ",".join(given) if isinstance(given, list | tuple) else given), Mark.LIST
]
"""Separated by commas."""


def _checked_window(text: str) -> str:
    ends = listed(text)
    if text and not (len(ends) == 2 and all(re.match(NUMBER, end) for end in ends) and float(ends[0]) < float(ends[1])):
        raise ValueError("It must be two rising numbers, such as -160,240.")
    return text


class DataSource(Section):
    """The `data.*` keys. A subclass adds its own and says how to read them."""

    prefix = "data"
    needs_files: ClassVar[bool] = True
    is_public: ClassVar[bool] = True
    """Whether a report may show its samples unasked. That never holds for a dataset that you register."""

    name: str = ""
    """The dataset."""
    title: Annotated[str, Mark.NOT_IN_ID] = ""
    """What the report calls the data. By default it doesn't name your own, since a file's name may be private."""
    val_fraction: float = Field(0.2, gt=0, lt=1)
    """Share of train cut off for validation, where the data has no validation split."""
    test_fraction: float = Field(0.25, gt=0, lt=1)
    """Share cut off for testing, where the data has no test split."""
    split_seed: Annotated[NonNegativeInt, Mark.SAME_STEP] = 0
    """Seed of the validation and test cuts, and of the data ablations."""
    group: str = ""
    """A table's column that names each row's subject, such as a patient. A subject's rows stay in one split, and so do
    identical inputs. `none` says that the rows are independent, whatever they look like."""
    fit: Annotated[Fit | None, Formerly("crop"), Mark.NOT_IN_ID] = None
    """How an image gets the network's shape: `stretch` or `pad` the whole of it, or `crop` it as the backbone's makers
    do. Default: `crop` for a built-in dataset, and `stretch` for your own."""
    window: Annotated[str, AfterValidator(_checked_window)] = ""
    """`LOW,HIGH`: the values of 16-bit, float and DICOM pixels that become black and white. Default: a DICOM file's own
    window, or else the range of the training images."""
    fourth_band: FourthBand = ""
    """What an image's fourth band is: `alpha`, or something to `drop`, such as infrared. Default: alpha if it is opaque
    anywhere, and otherwise the image is refused."""
    near_copies: Annotated[bool, Formerly(False), Mark.NOT_IN_ID] = True
    """Whether your own images count as copies if they are one picture, though flipped, brightened or encoded again."""
    missing_images: Annotated[Literal["refuse", "drop"], Formerly("drop"), Mark.NOT_IN_ID] = "refuse"
    """What becomes of your own data if most of its images are missing. Up to half are dropped, with a note."""
    positive: Annotated[str, Mark.NOT_IN_ID] = ""
    """Of two classes, the one that matters, such as the disease. Default: the rarer one."""
    sensitivity: Annotated[float | None, Mark.NOT_IN_ID] = Field(None, gt=0, le=1)
    """The share of that class to find among new cases. The threshold keeps that promise four times in five. Default: it
    is set for the best balanced accuracy."""
    subgroups: Annotated[Names, Mark.NOT_IN_ID] = ""
    """Columns, concepts or nuisances by whose values the report also gives the scores, such as `site,sex`."""
    comparators: Annotated[Names, Mark.NOT_IN_ID] = ""
    """For two classes, a table's columns that hold an existing score, such as a clinical checklist's. Each is scored
    beside the models."""
    concepts: Names = ""
    """Use only these concepts, or groups of concepts, separated by commas."""
    keep_groups: PositiveInt | None = None
    """Keep this many concept groups and turn the rest into task-related nuisances."""
    subset: Literal["random", "first"] = "random"
    """Which groups `keep_groups` keeps."""
    subset_seed: Annotated[NonNegativeInt, Mark.SAME_STEP] = 0
    """Seed of the random groups, and of the label table of the 3D sets."""
    max_classes: int | None = Field(None, ge=2)
    """Use only this many classes, the first ones."""
    max_per_class: PositiveInt | None = None
    """Use at most this many samples per class and split."""
    train_fraction: float = Field(1.0, gt=0, le=1)
    """Train on this share of each class. A smaller share is part of a larger one."""
    concept_fraction: float = Field(1.0, gt=0, le=1)
    """Keep the concept labels of only this share of the training rows, spread over the classes."""
    concept_noise: float = Field(0.0, ge=0, le=1)
    """The chance that a concept's label is wrong, in the training split only."""
    test_noise: float = Field(0.0, ge=0, le=1)
    """The share of each test image's pixels that turn black or white. A study makes each value a further test set."""
    test_sets: Annotated[Names, Mark.NOT_IN_ID] = ""
    """Further labelled sets on which every replicate is scored: `NAME=TABLE`, or `noise=0.1` for noisy test images."""
    resample: bool = False
    """Each replicate draws its own split and concept subset, the same for every model, and has its own search."""
    folds: int | None = Field(None, ge=2, le=100)
    """Cross-validation: the replicates are this many folds of all rows, and each has its own search."""
    draw: Annotated[NonNegativeInt | None, Mark.SAME_STEP] = None
    """Which fold, or which draw of `resample`, to use. A sweep sets it to each replicate's seed."""

    def common(self, key: str) -> Any:
        """Return one of the keys above, or its default if a subclass has given that name a meaning of its own."""
        return DataSource.model_fields[key].default if self.redefines(key) else getattr(self, key)

    @classmethod
    def redefines(cls, key: str) -> bool:
        subclasses = [kind for kind in cls.__mro__ if issubclass(kind, DataSource) and kind is not DataSource]
        return any(key in get_annotations(kind) for kind in subclasses)

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of our public datasets, and not the user's own."""
        return self.is_public and is_builtin(type(self))

    @property
    def has_draws(self) -> bool:
        """Whether each replicate has data of its own."""
        return bool(self.common("resample") or self.common("folds"))

    def drawn(self) -> Self:
        """Return the source with the seeds of its draw. Folds share one split seed, or they would overlap."""
        if not self.common("resample") or not self.draw:
            return self
        split_seed = self.split_seed + (0 if self.common("folds") else self.draw)
        seeds = {"split_seed": split_seed, "subset_seed": self.subset_seed + self.draw}
        return self.model_copy(update=seeds | {"resample": False})

    def origin(self) -> str:
        """Whose data it is and how its concepts were chosen, for `describe`."""
        return ""

    @abstractmethod
    def read(self, path: Path | None) -> Dataset:
        """Return every annotated row, whether or not its image exists. `path` is `--data`."""


_RESERVED = (
    "table", "awa2", "celeba", "cifar10", "cub", "lad", "mpi3d", "shapes3d", "spiral", "toy_birds", "toy_shapes",
)  # fmt: skip
SOURCES = Registry[type[DataSource]]("dataset", _RESERVED)


def register_dataset(name: str) -> Callable[[type[DataSource]], type[DataSource]]:
    """Make a `DataSource` subclass available as `data.name`. Its fields become `data.*` keys.

    Args:
        name: What configs call it.

    Examples:
        >>> from cbmcore import Dataset, Variable, Vectors
        >>> @cbmcore.register_dataset("corner")
        ... class Corner(cbmcore.DataSource):
        ...     points: int = 200
        ...
        ...     def read(self, path):
        ...         inputs = np.random.default_rng(0).normal(size=(self.points, 2))
        ...         concepts, labels = inputs > 0, (inputs > 0).all(1)
        ...         names = (Variable("right"), Variable("up"))
        ...         return Dataset(Vectors(inputs), names, concepts, Variable("corner"), labels, np.zeros(self.points))
        >>> len(cbmcore.load("corner", points=80).rows("test"))
        20
    """
    return SOURCES.register(name)
