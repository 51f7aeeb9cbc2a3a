"""The one dataset type: inputs, concepts, nuisances, a target and a split."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, Literal, Self

import numpy as np

from cbmcore.config.digests import bytes_digest, digest
from cbmcore.config.errors import UserError
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.inputs import Inputs, input_names, inputs_of_type, parts_of
from cbmcore.data.ratings import Ratings
from cbmcore.data.words import canonical
from cbmcore.runtime.arrays import Array

INDEPENDENT = "none"
"""The value of `data.group` which says that no two rows share a subject."""
ENOUGH_KNOWN = 0.5
"""A concept that is known in a smaller share of the rows counts as having few labels."""
SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST, UNUSED = range(4)


@dataclass(frozen=True)
class Variable:
    """A concept, a nuisance or the target.

    A binary value is 0 or 1, a categorical one is an index into `values`, and NaN means unknown.
    """

    name: str
    kind: Literal["binary", "categorical", "continuous"] = "binary"
    values: tuple[str, ...] = ()
    group: str = ""
    """Concepts of one group are corrected together. Empty: a group of its own."""
    task_related: bool = True
    """For a nuisance: whether the target depends on it."""

    @property
    def width(self) -> int:
        """How many columns a model spends on it."""
        return len(self.values) if self.kind == "categorical" else 1

    @classmethod
    def numbered(cls, name: str, count: int, task_related: bool = True) -> Self:
        return cls(name, "categorical", tuple(map(str, range(count))), task_related=task_related)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), values=tuple(fields["values"]))


@dataclass(frozen=True, eq=False)
class Dataset:
    """N samples with K concepts and M nuisances."""

    inputs: Inputs
    concepts: tuple[Variable, ...]
    concept_values: Array
    """[N, K]"""
    target: Variable
    labels: Array
    """[N] class indices, or numbers for a continuous target."""
    split: Array
    """[N] 0 train, 1 validation, 2 test. Missing splits are cut from train when the data is loaded."""
    nuisances: tuple[Variable, ...] = ()
    nuisance_values: Array = field(default_factory=lambda: np.empty((0, 0)))
    """[N, M]"""
    notes: tuple[str, ...] = ()
    """What a reader of the results must know about this copy of the data. Recorded with each run."""
    groups: Array | None = None
    """[N] the subject of each sample, if several samples share one. Intervals then treat a subject as one draw."""
    cautions: tuple[str, ...] = ()
    """What was guessed in reading it, and may be wrong. Recorded with each run, like the notes."""
    other_columns: dict[str, str] = field(default_factory=dict)
    """The role of each of a table's columns that became no variable."""
    second_labels: Array | None = None
    """[N, K] the concepts as a second annotator gave them, or [N, R, K] for several; NaN where they gave none."""
    test_noise: float = 0.0
    """The share of each test image's pixels that salt-and-pepper noise replaces."""
    is_from_text: bool = False
    """If so, how a class or category is spelt is no part of the fingerprint."""
    has_independent_rows: bool = False
    """If so, identical inputs may be in different splits."""
    positive_class: str = ""
    """Of two classes, the one that matters. Empty: the rarer."""
    wanted_sensitivity: float | None = None
    subgroups: tuple[tuple[Variable, Array], ...] = ()
    """Variables with their values [N], by which the scores are also given."""
    ratings: Ratings | None = None
    """Each rater's own answers, where the labels are their vote."""
    answer_rates: Array | None = None
    """[C, K] how often people say yes to each binary concept, for each class; NaN where that isn't known."""
    times: Array | None = None
    """[N] when each sample was taken, on any rising scale. Missing splits are then cut from the latest samples."""
    comparators: tuple[tuple[str, Array], ...] = ()
    """Existing scores [N] by name, such as a clinical checklist's, which are scored beside a model of two classes."""
    class_order: tuple[str, ...] = ()
    """The classes from the lowest to the highest, if they have an order."""
    subject_names: Array | None = None
    """[N] what the table calls each sample's subject. An export keeps a hash of each, to know them again."""
    row_numbers: Array | None = None
    """[N] each sample's row in its table, as a spreadsheet numbers it."""
    is_public: bool = False
    """Whether it is one of our built-in datasets, of which results may hold a few samples."""
    reading: dict[str, Any] = field(default_factory=dict)
    """How a table's columns were read. A model stores it, to read new tables in the same way."""

    def __post_init__(self) -> None:
        self._convert()
        self._check_shapes()
        self._name_values()

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _convert(self) -> None:
        nuisance_values = self.nuisance_values if self.nuisances else np.empty((len(self.labels), 0))
        self._set(
            concepts=tuple(self.concepts),
            nuisances=tuple(self.nuisances),
            concept_values=np.asarray(self.concept_values, np.float32),
            nuisance_values=np.asarray(nuisance_values, np.float32),
            labels=np.asarray(self.labels, np.int64 if self.is_classification else np.float32),
            split=np.asarray(self.split, np.int8),
            groups=None if self.groups is None else np.unique(self.groups, return_inverse=True)[1],
        )

    def _check_shapes(self) -> None:
        rows = len(self.labels)
        shapes = (len(self.inputs), len(self.split), self.concept_values.shape, self.nuisance_values.shape)
        if shapes != (rows, rows, (rows, len(self.concepts)), (rows, len(self.nuisances))):
            raise UserError(
                f"A dataset with {rows} labels, {len(self.concepts)} concepts and {len(self.nuisances)} nuisances "
                f"has inputs, split, concept values and nuisance values of sizes {shapes}."
            )
        if self.groups is not None and self.groups.shape != (rows,):
            raise UserError(f"A dataset with {rows} labels has groups of size {self.groups.shape}.")
        if self.answer_rates is not None and self.answer_rates.shape[1:] != (len(self.concepts),):
            raise UserError(f"{len(self.concepts)} concepts have answer rates of size {self.answer_rates.shape}.")

    def _name_values(self) -> None:
        """Name unnamed classes and categories by their numbers."""
        if self.is_classification:
            self._set(target=_named(self.target, self.labels))
        for kind, values in (("concepts", self.concept_values), ("nuisances", self.nuisance_values)):
            pairs = zip(getattr(self, kind), values.T, strict=True)
            self._set(**{kind: tuple(_named(v, column) if v.kind == "categorical" else v for v, column in pairs)})

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_classification(self) -> bool:
        return self.target.kind != "continuous"

    def rows(self, split: str) -> Array:
        return np.flatnonzero(self.split == SPLITS.index(split))

    def labelled(self, rows: Array) -> Array:
        """Return the rows that have any known concept, or all the given rows if none has."""
        has_labels = ~np.isnan(self.concept_values[rows]).all(1)
        return rows[has_labels] if has_labels.any() else rows

    def take(self, rows: Array) -> Self:
        return replace(
            self,
            inputs=self.inputs.take(rows),
            concept_values=self.concept_values[rows],
            labels=self.labels[rows],
            split=self.split[rows],
            nuisance_values=self.nuisance_values[rows],
            groups=None if self.groups is None else self.groups[rows],
            second_labels=None if self.second_labels is None else self.second_labels[rows],
            subgroups=tuple((variable, values[rows]) for variable, values in self.subgroups),
            ratings=self.ratings and self.ratings.take(rows),
            comparators=tuple((name, scores[rows]) for name, scores in self.comparators),
            subject_names=None if self.subject_names is None else self.subject_names[rows],
            row_numbers=None if self.row_numbers is None else self.row_numbers[rows],
            times=None if self.times is None else self.times[rows],
        )

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=self.notes + notes)

    def cautioning(self, caution: str) -> Self:
        return replace(self, cautions=(*self.cautions, caution))

    def with_concepts(self, kept: Array) -> Self:
        """Keep only the concepts where the mask [K] is set."""
        return replace(
            self,
            concepts=tuple(self.concepts[j] for j in np.flatnonzero(kept)),
            concept_values=self.concept_values[:, kept],
            second_labels=None if self.second_labels is None else self.second_labels[..., kept],
            ratings=self.ratings and replace(self.ratings, concepts=self.ratings.concepts[..., kept]),
            answer_rates=None if self.answer_rates is None else self.answer_rates[:, kept],
        )

    def with_classes(self, kept: Array) -> Self:
        """Keep only the classes with these ascending indices, which must include every label."""
        numbers = np.full(len(self.target.values) + 1, np.nan, np.float32)  # The last is for a rater who gave none.
        numbers[kept] = np.arange(len(kept))
        ratings = self.ratings
        if ratings:
            ratings = replace(ratings, target=numbers[np.nan_to_num(ratings.target, nan=-1).astype(int)])
        return replace(
            self,
            target=replace(self.target, values=tuple(self.target.values[index] for index in kept)),
            labels=numbers[self.labels],
            ratings=ratings,
            answer_rates=None if self.answer_rates is None else self.answer_rates[kept],
        )

    def keep_concepts(self, kept: Array) -> Self:
        """Keep the concepts where the mask [K] is set, and turn the others into task-related nuisances."""
        return replace(
            self.with_concepts(kept),
            nuisances=self.nuisances + tuple(self.concepts[j] for j in np.flatnonzero(~kept)),
            nuisance_values=np.hstack([self.nuisance_values, self.concept_values[:, ~kept]]),
        )

    @property
    def recorded_answers(self) -> Array | None:
        """[N, R, K] single people's answers: the second labelling if there is one, or else the raters' own."""
        if self.second_labels is not None:
            return self.second_labels.reshape(len(self), -1, len(self.concepts))
        return self.ratings.concepts if self.ratings else None

    @cached_property
    def has_recorded_test_answers(self) -> bool:
        return self.recorded_answers is not None and not np.isnan(self.recorded_answers[self.rows("test")]).all()

    @cached_property
    def people_key(self) -> str:
        """A key of how people answer, as far as the fingerprint leaves it out. Empty if the data doesn't say."""
        arrays = [self.answer_rates, self.ratings.concepts if self.ratings and self.second_labels is None else None]
        return digest(*arrays) if any(array is not None for array in arrays) else ""

    @property
    def rule_key(self) -> str:
        """A key of what the decision rule of two classes is set for. Empty for any other target."""
        if len(self.target.values) != 2:
            return ""
        return digest(self.positive, self.wanted_sensitivity) if self.wanted_sensitivity else "balanced"

    @cached_property
    def subject_hashes(self) -> Array | None:
        """[N] 48 bits of a hash of each sample's subject, or 0 where it has no name."""
        if self.subject_names is None:
            return None
        hashes = {name: int(bytes_digest(name.encode())[:12], 16) if name else 0 for name in set(self.subject_names)}
        return np.array([hashes[name] for name in self.subject_names], np.int64)

    @cached_property
    def test_set(self) -> str:
        """A key of which samples are tested, whatever is done to them."""
        return digest(len(self), self.rows("test"), self.labels[self.rows("test")])

    @cached_property
    def samples_key(self) -> str:
        """A key of the samples' names, labels, answers and splits. Scaled copies of the images share it."""
        inputs = [
            [PurePath(name).stem for name in part.given.names]
            if isinstance(part.given, ImageFiles)
            else part.given.fingerprint
            for part in parts_of(self.inputs)
        ]
        return digest(inputs, self.labels, self.concept_values, self.split, self.recorded_answers, self.answer_rates)

    @cached_property
    def _train_counts(self) -> Array:
        return np.bincount(self.labels[self.rows("train")], minlength=len(self.target.values))

    @property
    def is_unbalanced(self) -> bool:
        """Whether plain accuracy would hide a class: on train, the commonest has three times the rarest's samples."""
        counts = self._train_counts[self._train_counts > 0] if self.is_classification else np.ones(1)
        return bool(counts.max() >= 3 * counts.min())

    @property
    def positive(self) -> int:
        """The index of the positive class, for a target of two classes."""
        if self.positive_class:
            return self.target.values.index(self.positive_class)
        return int(np.bincount(self.labels, minlength=2)[1] <= len(self) / 2)

    @cached_property
    def known_on_test(self) -> float:
        """The share of the test split's concept values that are known."""
        return float(1 - np.isnan(self.concept_values[self.rows("test")]).mean())

    @cached_property
    def is_constant(self) -> Array:
        """[K] whether a concept has at most one known value."""
        return ~(np.fmin.reduce(self.concept_values) < np.fmax.reduce(self.concept_values))

    @cached_property
    def names_key(self) -> str:
        """A hash of the names and scoring settings, which the fingerprint leaves out since training ignores them."""
        files = [str(name) for _, view in inputs_of_type(self.inputs, ImageFiles) for name in view.names]
        files += input_names(self.inputs)
        values = [variable.values for variable in (*self.concepts, *self.nuisances, self.target)]
        scoring = [self.positive_class, self.wanted_sensitivity, getattr(self.inputs, "decimal", "")]
        scoring += [self.reading] if self.reading else []
        return digest(files, values, scoring, *(part for pair in self.subgroups + self.comparators for part in pair))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all the content that a result can depend on. No path is part of it."""
        variables = [*self.concepts, *self.nuisances, self.target]
        if self.is_from_text:
            variables = [replace(variable, values=tuple(map(canonical, variable.values))) for variable in variables]
        arrays = (self.concept_values, self.nuisance_values, self.labels, self.split)
        optional = [extra for extra in (self.groups, self.second_labels, self.test_noise or None) if extra is not None]
        return digest(self.inputs.fingerprint, list(map(astuple, variables)), *arrays, *optional)


def _named(variable: Variable, indices: Array) -> Variable:
    known = indices[~np.isnan(indices)]
    lowest = int(known.min(initial=0))
    highest = int(known.max(initial=0))
    if not variable.values:
        variable = replace(variable, kind="categorical", values=tuple(map(str, range(max(highest + 1, 2)))))
    if lowest < 0 or highest >= len(variable.values):
        raise UserError(
            f"'{variable.name}' holds the indices {lowest} to {highest}, but its {len(variable.values)} values are "
            f"numbered 0 to {len(variable.values) - 1}."
        )
    return variable


def numeric_concepts(dataset: Dataset, rows: Array, concepts: Iterable[int], like: Array) -> Array:
    """Encode concepts for scikit-learn: one-hot, or standardised as on the rows `like`, and 0 if unknown."""
    blocks = []
    for j in concepts:
        concept = dataset.concepts[j]
        column = dataset.concept_values[rows, j].astype(float)
        if concept.kind == "continuous":
            reference = dataset.concept_values[like, j].astype(float)
            column = (column - np.nanmean(reference)) / (np.nanstd(reference) or 1)
        is_one_hot = concept.kind == "categorical"
        blocks.append(column[:, None] == np.arange(concept.width) if is_one_hot else np.nan_to_num(column)[:, None])
    return np.hstack(blocks)


def group_ids(concepts: tuple[Variable, ...]) -> Array:
    """Return the group of each concept [K], numbered by first appearance."""
    seen: dict[object, int] = {}
    return np.array([seen.setdefault(c.group or j, len(seen)) for j, c in enumerate(concepts)])
