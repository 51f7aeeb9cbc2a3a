"""From a registered source to a dataset that is ready to train on."""

import re
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from inspect import get_annotations
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from cbmcore.base.errors import UserError, some, unknown
from cbmcore.base.registry import Registry, is_builtin
from cbmcore.base.section import Formerly, Mark, Section
from cbmcore.data.ablations import with_concept_fraction, with_concept_noise, with_test_noise, with_train_fraction
from cbmcore.data.copies import with_copies_together
from cbmcore.data.dataset import INDEPENDENT, SPLITS, TEST, VAL, Dataset, group_ids
from cbmcore.data.decoding import FourthBand
from cbmcore.data.image_checks import present, with_decoding
from cbmcore.data.inputs import Fit
from cbmcore.data.sizes import check_width
from cbmcore.data.splits import cut, places, refuse_broken_groups, strata, with_fold
from cbmcore.data.words import NUMBER, fold, listed, same_value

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
    """The share of each test image's pixels that turn black or white. A sweep trains once for all values."""
    resample: bool = False
    """Each replicate draws its own split and concept subset, the same for every model, and has its own search."""
    folds: int | None = Field(None, ge=2, le=100)
    """Cross-validation: the replicates are this many folds of all rows, and each has its own search."""
    draw: Annotated[NonNegativeInt | None, Mark.SAME_STEP] = None
    """Which fold, or which draw of `resample`, to use. A sweep sets it to each replicate's seed."""

    def common(self, key: str) -> Any:
        """One of the keys above. It has its default if a subclass has a key of that name, with a meaning of its own."""
        subclasses = [kind for kind in type(self).__mro__ if issubclass(kind, DataSource) and kind is not DataSource]
        is_redefined = any(key in get_annotations(kind) for kind in subclasses)
        return DataSource.model_fields[key].default if is_redefined else getattr(self, key)

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of our public datasets, and not the user's own."""
        return self.is_public and is_builtin(type(self))

    @property
    def has_draws(self) -> bool:
        """Whether each replicate has data of its own."""
        return bool(self.common("resample") or self.common("folds"))

    def drawn(self) -> Self:
        """With the seeds of its draw. Folds share one split seed, or they would overlap."""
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
        """Every annotated row, whether or not its image exists. `path` is `--data`."""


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


def load_annotations(source: DataSource, path: Path | None) -> Dataset:
    """Every row with the concepts that the config keeps. Enough to rank and describe; needs no images."""
    if path is not None and not path.exists():
        raise UserError(f"--data {path} does not exist. Point it at your copy of {source.name}.")
    source = source.drawn()
    dataset = source.read(path)
    names = listed(source.common("subgroups"))
    if names:
        dataset = with_subgroups(dataset, names)
    names = listed(source.common("concepts"))
    if names:
        dataset = _with_only(dataset, names)
    if source.keep_groups is not None:
        groups = group_ids(dataset.concepts)
        count = groups.max() + 1
        if source.keep_groups > count:
            raise UserError(f"data.keep_groups={source.keep_groups}, but there are only {count} groups.")
        shuffled = np.random.default_rng(source.subset_seed).permutation(count)
        order = shuffled if source.subset == "random" else np.arange(count)
        dataset = dataset.keep_concepts(np.isin(groups, order[: source.keep_groups]))
    check_width(dataset)
    folds = source.common("folds")
    if dataset.times is not None and (source.has_draws or {VAL, TEST} <= set(np.unique(dataset.split))):
        raise UserError("`time` cuts the splits, so it can't go with data.folds, data.resample or three given splits.")
    if _has_independent_rows(source, dataset):
        dataset = replace(dataset, groups=None)
    else:
        if not folds:
            refuse_broken_groups(dataset)
        near_copies = source.common("near_copies") and not source.is_built_in
        dataset = with_copies_together(dataset, keeps_its_split=not folds, with_near_copies=near_copies)
    if folds:
        return with_fold(dataset, folds, (source.draw or 0) % folds, source.split_seed)
    if not (dataset.split == TEST).any():
        dataset = cut(dataset, TEST, source.test_fraction, source.split_seed)
    return dataset


def _has_independent_rows(source: DataSource, dataset: Dataset) -> bool:
    group = source.common("group")
    if fold(group) not in ("", INDEPENDENT) and dataset.groups is None:
        raise UserError(
            f"data.group={group} names a column, which only a table has. For {source.name}, it may be none."
        )
    return dataset.has_independent_rows or fold(group) == INDEPENDENT or (source.is_built_in and not source.needs_files)


def _with_only(dataset: Dataset, names: list[str]) -> Dataset:
    known = {name for concept in dataset.concepts for name in (concept.name, concept.group) if name}
    strangers = [name for name in names if fold(name) not in set(map(fold, known))]
    if strangers:
        raise UserError("\n".join(str(unknown("concept in data.concepts:", name, known)) for name in strangers))
    wanted = set(map(fold, names))
    return dataset.with_concepts(np.array([bool({fold(c.name), fold(c.group)} & wanted) for c in dataset.concepts]))


def with_validation(source: DataSource, dataset: Dataset) -> Dataset:
    if (dataset.split == VAL).any():
        return dataset
    return cut(dataset, VAL, source.val_fraction, source.drawn().split_seed)


def load_dataset(source: DataSource, path: Path | None) -> Dataset:
    """The rows whose image exists, in three splits."""
    source = source.drawn()
    may_lack_most = source.is_built_in or source.common("missing_images") == "drop"
    dataset = present(load_annotations(source, path), may_lack_most)
    dataset = _without_empty_classes(limited(source, with_validation(source, dataset)))
    for split in SPLITS:
        if len(dataset.rows(split)) < 2:
            raise UserError(f"The {split} split has fewer than 2 of the {len(dataset)} samples. Add rows, or subjects.")
    window = [float(end) for end in listed(source.common("window"))]
    fit: Fit = source.common("fit") or ("crop" if source.is_built_in else "stretch")
    dataset = with_decoding(dataset, (window[0], window[1]) if window else None, source.common("fourth_band"), fit)
    dataset = ablated(source, with_positive_class(source, dataset))
    return replace(dataset, is_public=source.is_built_in)


def limited(source: DataSource, dataset: Dataset) -> Dataset:
    """Apply `data.max_classes` and `data.max_per_class`."""
    if source.max_classes is not None:
        if not dataset.is_classification:
            raise UserError("data.max_classes is for classes, and the target is continuous.")
        kept = np.isin(dataset.labels, np.unique(dataset.labels)[: source.max_classes])
        dataset = _without_empty_classes(dataset.take(np.flatnonzero(kept)))
    if source.max_per_class is not None:
        place, _ = places(strata(dataset) * len(SPLITS) + dataset.split, [source.drawn().split_seed, 0])
        dataset = dataset.take(np.flatnonzero(place < source.max_per_class))
        dataset = dataset.noting(f"At most {source.max_per_class} samples per class and split were used.")
    return dataset


def with_positive_class(source: DataSource, dataset: Dataset) -> Dataset:
    name = source.common("positive")
    sensitivity = source.common("sensitivity")
    classes = dataset.target.values
    if source.common("comparators") and not (dataset.comparators and len(classes) == 2):
        raise UserError("data.comparators names columns of a table whose target has two classes.")
    if not name and sensitivity is None:
        return dataset
    if len(classes) != 2:
        has = f"has {len(classes)} classes: {some(classes, 20)}" if classes else "is continuous"
        raise UserError(f"data.positive and data.sensitivity are for two classes, and the target {has}.")
    if name and (name := same_value(name, classes)) is None:
        raise UserError(f"data.positive={source.common('positive')} is no class. The classes are: {some(classes)}.")
    return replace(dataset, positive_class=name, wanted_sensitivity=sensitivity)


def with_subgroups(dataset: Dataset, names: list[str]) -> Dataset:
    """A table's reader has added its own columns already."""
    variables = zip(
        dataset.concepts + dataset.nuisances, [*dataset.concept_values.T, *dataset.nuisance_values.T], strict=True
    )
    known = {fold(variable.name): (variable, values) for variable, values in (*variables, *dataset.subgroups)}
    for name in names:
        if fold(name) not in known:
            raise unknown("name in data.subgroups:", name, [variable.name for variable, _ in known.values()])
    return replace(dataset, subgroups=tuple(known[fold(name)] for name in names))


def ablated(source: DataSource, dataset: Dataset) -> Dataset:
    seed = source.drawn().split_seed
    chance = source.common("concept_noise")
    if chance:  # First, so that every share of train has the same wrong labels.
        dataset = with_concept_noise(dataset, chance, seed)
    fraction = source.common("train_fraction")
    if fraction < 1:
        dataset = with_train_fraction(dataset, fraction, seed)
    fraction = source.common("concept_fraction")
    if fraction < 1:
        dataset = with_concept_fraction(dataset, fraction, seed)
    share = source.common("test_noise")
    if share:
        dataset = with_test_noise(dataset, share)
    return dataset


def require_two_classes(dataset: Dataset) -> None:
    if dataset.is_classification and (dataset.labels == dataset.labels[0]).all():
        only = dataset.target.values[dataset.labels[0]]
        raise UserError(f"All samples have the class '{only}'. At least two classes are needed.")


def _without_empty_classes(dataset: Dataset) -> Dataset:
    if not dataset.is_classification:
        return dataset
    require_two_classes(dataset)
    used = np.unique(dataset.labels)
    classes = len(dataset.target.values)
    if len(used) == classes:
        return dataset
    return dataset.with_classes(used).noting(f"{len(used)} of the {classes} classes are used.")
