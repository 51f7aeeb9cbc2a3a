"""Keeping copies of an input in one split. A model that has seen a test input can score on it by memory alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from cbmcore.config.digests import bytes_digest, digest, file_stamp
from cbmcore.config.errors import UserError, some
from cbmcore.data.dataset import SPLITS, TEST, VAL, Dataset
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.images.near_copies import near_copy_pairs
from cbmcore.data.inputs import Inputs, SeveralInputs, Vectors, inputs_of_type
from cbmcore.data.texts.inputs import Texts
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import cached_json
from cbmcore.store.privacy import private

Conflicts = Literal["refuse", "keep", "drop"]
_LEAST_DISTINCT = 20
_UNLIKELY = 0.01
_INDEPENDENT = "If the rows are independent all the same, add --set data.group=none."


def with_copies_together(dataset: Dataset, keeps_its_split: bool, with_near_copies: bool = False) -> Dataset:
    """Treat copies of an input as one subject. Where a given split separates them, drop those in the later split.

    All boxes of one image count as its copies, and so do cases that share any one of their views.
    """
    first, notes = _first_with_a_shared_input(dataset.inputs, with_near_copies)
    dataset = dataset.noting(*notes)
    is_repeated = np.bincount(first, minlength=len(first))[first] > 1
    if not is_repeated.any():
        return dataset
    distinct = np.count_nonzero(first == np.arange(len(first)))
    if distinct < min(_LEAST_DISTINCT, len(first) / 2):
        raise UserError(
            f"The {len(first):,} rows have only {distinct} different inputs, too few to test on unseen ones. "
            + _INDEPENDENT
        )
    if keeps_its_split:
        earliest = np.full(len(first), TEST)
        np.minimum.at(earliest, first, dataset.split)
        is_late = dataset.split > earliest[first]
        if is_late.any():
            dataset = _without_late_copies(dataset, is_late)
            first = first[~is_late]
            is_repeated = np.bincount(first)[first] > 1
        is_cut = not {VAL, TEST} <= set(np.unique(dataset.split))
        if not is_repeated[is_cut | (dataset.split == TEST)].any():
            return dataset
    note = f"{is_repeated.sum():,} rows have the same input as another row. Such rows stay in one split. {_INDEPENDENT}"
    return replace(dataset, groups=same_subjects(first, dataset.groups)).noting(note)


def _first_with_a_shared_input(inputs: Inputs, with_near_copies: bool) -> tuple[Array, list[str]]:
    """Return for each row the first that shares its input or one of its pictures, and any note."""
    if isinstance(inputs, ImageFiles):
        first = first_copies(replace(inputs, boxes=None))
        return _with_near_copies(first, inputs) if with_near_copies else (first, [])
    first = first_copies(inputs)
    views = inputs_of_type(inputs, ImageFiles)
    if not views:
        return first, []
    files = ImageFiles(Path(), np.array([str(path) for _, view in views for path in view.paths()], object))
    row_of_file = np.concatenate([np.flatnonzero(part.is_present) for part, _ in views])
    first_file, notes = _first_with_a_shared_input(files, with_near_copies)
    rows = np.arange(len(inputs))
    cases = _connected(np.hstack([rows, row_of_file]), np.hstack([first, row_of_file[first_file]]), len(rows))
    return _first_rows(cases), notes


def _first_rows(groups: Array) -> Array:
    """Return for each row the first row of its group."""
    _, first_rows, group_of_each_row = np.unique(groups, return_index=True, return_inverse=True)
    return first_rows[group_of_each_row]


def _with_near_copies(first: Array, inputs: ImageFiles) -> tuple[Array, list[str]]:
    """Join the rows whose files show one picture. Return the first row of each row's picture, and any note."""
    originals = np.flatnonzero((first == np.arange(len(first))) & inputs.present())
    pairs = originals[near_copy_pairs(inputs.take(originals).paths())]
    if not len(pairs):
        return first, []
    pictures = _connected(pairs[:, 0], pairs[:, 1], len(first))[first]
    example = private(" and ".join(np.asarray(inputs.names)[pairs[0]]))
    note = (
        f"{len(np.unique(pairs)):,} images are near copies of another, such as {example}, and count as the same input. "
        "If they are different pictures, add --set data.near_copies=false."
    )
    first_rows = _first_rows(pictures)
    if np.bincount(first_rows).max() > max(len(first) / 2, _LEAST_DISTINCT):
        raise UserError(f"Most of the images look like one picture, so no test would be on unseen ones. {note}")
    return first_rows, [note]


def with_conflicts_settled(dataset: Dataset, conflicts: Conflicts) -> Dataset:
    """Refuse, keep or drop the rows that have the same input as a row of another class."""
    if conflicts == "keep" or not dataset.is_classification or (conflicts == "refuse" and dataset.has_independent_rows):
        return dataset
    first = first_copies(dataset.inputs)
    differing = np.flatnonzero(dataset.labels != dataset.labels[first])
    if not differing.size or (conflicts == "refuse" and _may_repeat_by_chance(dataset.inputs)):
        return dataset
    is_conflicting = np.isin(first, first[differing])
    count = f"{is_conflicting.sum():,} of {len(dataset):,} rows have the same input as a row of another class"
    if conflicts == "drop" and not is_conflicting.all():
        return dataset.take(np.flatnonzero(~is_conflicting)).noting(f"{count}, and were dropped.")
    rows = np.flatnonzero(first == first[differing[0]])
    classes = some(dataset.target.values[label] for label in np.unique(dataset.labels[rows]))
    raise UserError(
        f"{count}. For example, {_describe_input(dataset.inputs, rows[0])} has the classes {classes}. If the rows "
        "come from different people, name those in a column `rater`. Otherwise add --set data.conflicts=drop or keep."
    )


def _may_repeat_by_chance(inputs: Inputs) -> bool:
    """Whether the features are so few and coarse that two different samples may well share them."""
    if not isinstance(inputs, Vectors):
        return False
    expected_pairs = len(inputs) ** 2 / 2
    for column in inputs.values.T:
        expected_pairs *= np.square(np.unique(column, return_counts=True)[1] / len(column)).sum()
    return expected_pairs > _UNLIKELY


def _describe_input(inputs: Inputs, row: int) -> str:
    if isinstance(inputs, Vectors):
        return f"the input ({some(f'{value:g}' for value in inputs.values[row])})"
    if isinstance(inputs, Texts):
        return repr(inputs.values[row][:60])
    if isinstance(inputs, SeveralInputs):
        parts = inputs.take(np.array([row])).parts
        return " with ".join(_describe_input(part.given, 0) for part in parts if len(part.given))
    return str(inputs.names[row]) if isinstance(inputs, ImageFiles) else f"image {row}"


def _without_late_copies(dataset: Dataset, is_late: Array) -> Dataset:
    counts = []
    for split in (VAL, TEST):
        late = is_late[dataset.split == split]
        if len(late) and late.all():
            raise UserError(
                f"Every {SPLITS[split]} row has the same input as a row of an earlier split. {_INDEPENDENT}"
            )
        if late.any():
            counts.append(f"{late.sum():,} of {len(late):,} {SPLITS[split]} rows")
    note = f"{' and '.join(counts)} have the same input as a row of an earlier split, and are left out of the scores."
    return dataset.take(np.flatnonzero(~is_late)).noting(note)


def same_subjects(first: Array, groups: Array | None) -> Array:
    """Return each row's subject, after merging the subjects that share an input."""
    if groups is None:
        return first
    subjects = groups.max() + 1
    return _connected(groups, subjects + first, subjects + first.max() + 1)[groups]


def _connected(one_end: Array, other_end: Array, nodes: int) -> Array:
    """Number the parts of a graph, and return each node's part."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(one_end), bool), (one_end, other_end)), (nodes, nodes))
    return connected_components(links, directed=False)[1]


def first_copies(inputs: Inputs) -> Array:
    """Return for each row the first row with the same input [N]."""
    first = np.arange(len(inputs))
    if isinstance(inputs, Vectors) and inputs.values.size:
        hashes = _row_hashes(inputs.values)
        ordered = np.sort(hashes)
        rows = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))
        keys: Iterable[object] = (row.tobytes() for row in np.asarray(inputs.values[rows], np.float32) + 0)
    elif isinstance(inputs, Texts):
        rows = np.arange(len(inputs))
        keys = inputs.values
    elif isinstance(inputs, ImageFiles):
        rows = np.arange(len(inputs))
        keys = _image_keys(inputs)
    elif isinstance(inputs, SeveralInputs):
        rows = np.arange(len(inputs))
        keys = zip(*(part.spread(first_copies(part.given).tolist()) for part in inputs.parts), strict=True)
    else:
        return first
    seen: dict[object, int] = {}
    first[rows] = [seen.setdefault(key, row) for key, row in zip(keys, rows.tolist(), strict=True)]
    return first


def _row_hashes(values: Array) -> Array:
    factors = np.random.default_rng(0).integers(2**63, size=values.shape[1], dtype=np.uint64) | 1
    blocks = np.array_split(values, values.size // 2**20 + 1)
    # Adding 0 makes -0.0 the same as 0.0.
    return np.concatenate([(np.ascontiguousarray(block, np.float32) + 0).view(np.uint32) @ factors for block in blocks])


def _image_keys(inputs: ImageFiles) -> Iterable[object]:
    """Identify each image by its file's bytes, or by its name if the file is missing, and by its box."""
    keys = np.array(inputs.names, object)
    present = np.flatnonzero(inputs.present())
    keys[present] = [f"\0{key}" for key in _file_keys(inputs.take(present).paths())]
    return keys if inputs.boxes is None else zip(keys, map(tuple, inputs.boxes.tolist()), strict=True)


def _file_keys(paths: list[Path]) -> list[str]:
    """Return keys that are equal for identical files. Only files that share their size with another are read."""
    stamps = [file_stamp(path) for path in paths]
    sizes = Counter(size for _, size, _, _ in stamps)

    def keys() -> list[str]:
        pairs = zip(paths, stamps, strict=True)
        return [bytes_digest(path.read_bytes()) if sizes[stamp[1]] > 1 else str(stamp[1]) for path, stamp in pairs]

    return cached_json(f"copies/{digest(stamps)}.json", keys)
