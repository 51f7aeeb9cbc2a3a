"""Reading new data as a model's training table was read."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cbmcore.config.errors import UserError, some
from cbmcore.data.dataset import Variable
from cbmcore.data.tables.assembly import Samples, columns_in, join_class_columns
from cbmcore.data.tables.description import CONCEPT, FEATURE, IMAGE, TEXT, ColumnRules, Description
from cbmcore.data.tables.formats.text_table import either, is_text
from cbmcore.data.tables.inputs import view_names
from cbmcore.data.words import HEDGES, fold
from cbmcore.store.privacy import is_path

_KEPT = {"target", "class_columns", "concepts", "features", "image", "text", "box", "group", "rater", "decimal"}
_KEPT |= {"intended_use", "population"}


def reading_of(description: Description) -> dict[str, Any]:
    """Return what a model stores of a description: what its columns mean, and nothing of its files."""
    views = tuple(f"{{{columns_in(pattern)[0]}}}" if is_path(pattern) else pattern for pattern in description.image)
    description = description.model_copy(update={"image": views})
    return description.model_dump(mode="json", include=_KEPT, exclude_defaults=True)


@dataclass(frozen=True)
class Trained:
    """What a trained model knows of its data."""

    reading: dict[str, Any]
    concepts: tuple[Variable, ...]
    target: Variable
    reads: str
    """`images`, `text`, `features` or `several`."""
    input_names: tuple[str, ...]

    @cached_property
    def description(self) -> Description:
        return Description.model_validate({"table": "", "target": self.target.name} | self.reading)

    @property
    def input_columns(self) -> list[str]:
        """The names by which a table's inputs may be found, the training table's own first."""
        stored = self.description
        views = [columns_in(pattern)[0] for pattern in stored.image]
        if self.reads == "several":
            return [*views, *(IMAGE + name for name in view_names(stored.image)), *self._text_columns]
        if self.reads == "images":
            return [*views, "image", "path", "file_name", "filename"]
        if self.reads == "text":
            return [*self.input_names, "text"]
        names = [*stored.features, *self.input_names]
        return list(dict.fromkeys([*names, *(FEATURE + name for name in names if not fold(name).startswith(FEATURE))]))

    @property
    def _text_columns(self) -> list[str]:
        """The names by which the text of a case with several inputs may be found."""
        name = fold(self.description.text or "").removeprefix(TEXT)
        return [TEXT + name, name] if name else []

    def adapted(self, given: Description, samples: Samples, root: Path) -> Description:
        """Fill in what the new data's description leaves unsaid, as far as its table has those columns."""
        changes: dict[str, Any] = {"target": self._target(given, samples), "concepts": self._concepts(given, samples)}
        for key in ("group", "rater"):
            keys = getattr(self.description, key)
            if getattr(given, key) is None and keys and (samples.find(keys.column) or fold(keys.column) == "none"):
                changes[key] = keys
        return self.with_inputs(given, samples, root).model_copy(update=changes)

    def with_inputs(self, given: Description, samples: Samples, root: Path) -> Description:
        """Fill in the inputs that the new data's description leaves unsaid."""
        changes: dict[str, Any] = {}
        box = self.description.box
        if given.box is None and box and any(map(samples.find, box.columns)):
            changes["box"] = box
        if self.reads == "several":
            changes |= self._several_inputs(given, samples, root)
        elif self.reads == "features":
            changes["features"] = self._features(given, samples)
        elif self.reads == "text" and not given.text:
            changes["text"] = next(filter(None, map(samples.find, self.input_columns)), None)
        elif self.reads == "images" and not given.image and not given.image_folders:
            patterns = [*self.description.image, *(f"{{{name}}}" for name in self.input_columns)]
            pattern = _image_pattern(patterns, samples, root)
            changes["image"] = (pattern,) if pattern else None
        if None in changes.values():
            raise UserError(f"The model reads {self.reads}, and the table has no column {either(self.input_columns)}.")
        return given.model_copy(update=changes)

    def _several_inputs(self, given: Description, samples: Samples, root: Path) -> dict[str, Any]:
        stored = self.description
        found: dict[str, str | None] = {}
        for name, pattern in zip(view_names(stored.image), stored.image, strict=True):
            found[name] = _image_pattern([pattern, f"{{{IMAGE}{name}}}", f"{{{name}}}"], samples, root)
        text = next(filter(None, map(samples.find, self._text_columns)), None)
        lacking = [name for name, pattern in found.items() if not pattern] + ([] if text else self._text_columns[1:])
        if lacking:
            raise UserError(f"The model reads several inputs, and the table has no column for {some(lacking)}.")
        inputs = {"image": tuple(found.values()), "features": self._features(given, samples) if stored.features else {}}
        return inputs | {"text": text or ""}

    def _features(self, given: Description, samples: Samples) -> dict[str, ColumnRules]:
        if not self.input_names:
            return given.features or {
                name: ColumnRules() for name in samples.table.columns if fold(name).startswith(FEATURE)
            }
        features = dict(self.description.features)
        for name, own in given.features.items():
            if name in features and own.has_settings:
                features[name] = own.model_copy(update={"categories": features[name].categories})
        return features

    def _target(self, given: Description, samples: Samples) -> ColumnRules:
        stored = self.description
        if stored.class_columns and all(map(samples.find, stored.class_columns)):
            join_class_columns(samples, stored.class_columns)
        column = samples.find(given.target.column or "") or samples.find("label") or given.target.column
        cells = given.target if given.target.has_settings else _also_in_its_own_words(stored.target, self.target)
        other = "drop" if cells.values is not None and cells.other is None else cells.other  # A class that it lacks.
        return cells.model_copy(update={"column": column, "kind": self.target.kind, "other": other})

    def cells_of(self, variable: Variable) -> ColumnRules:
        """Return how the training table's column of a concept, or of the target, was read."""
        stored = {fold(name): cells for name, cells in (self.description.concepts or {}).items()}
        cells = self.description.target if variable is self.target else stored.get(fold(variable.name), ColumnRules())
        return _also_in_its_own_words(cells, variable).model_copy(update={"kind": variable.kind})

    def _concepts(self, given: Description, samples: Samples) -> dict[str, ColumnRules]:
        """Find each concept's column: the one of its name, unless the training table said otherwise."""
        entries = {concept.name: self.cells_of(concept) for concept in self.concepts}
        for name, cells in (self.description.concepts or {}).items():  # Lists and records hold several concepts.
            if name not in entries and any(concept.name.startswith(name) for concept in self.concepts):
                entries[name] = cells
        own = {fold(name): cells for name, cells in (given.concepts or {}).items()}
        found = {}
        for name, cells in entries.items():
            said = own.get(fold(name), ColumnRules())
            names = (said.column, CONCEPT + name, cells.column, name)
            column = next(filter(None, map(samples.find, filter(None, names))), None)
            if column:
                chosen = said if said.has_settings else cells
                found[name] = chosen.model_copy(update={"column": column, "kind": cells.kind})
        return found


def _image_pattern(candidates: list[str], samples: Samples, root: Path) -> str | None:
    """Take the first pattern that leads to a file, or else the first whose columns the table has."""
    patterns = [pattern for pattern in candidates if all(map(samples.find, columns_in(pattern)))]
    for pattern in dict.fromkeys(patterns):
        column = samples.table.columns[samples.name(columns_in(pattern)[0], "image")]
        paths = samples.filled_in(pattern, "image", False)[:20].to_pylist() if is_text(column) else []
        if any((root / path.replace("\\", "/")).is_file() for path in paths):
            return pattern
    return patterns[0] if patterns else None


def _also_in_its_own_words(cells: ColumnRules, variable: Variable) -> ColumnRules:
    """Let `values` also accept the values that it maps to, which new data may already hold."""
    if cells.values is None:
        return cells
    own = {value.replace("*", "**"): value for value in variable.values}
    if variable.kind == "binary":
        own = {"yes": "1", "no": "0"} | {hedge: hedge for hedge in HEDGES}
    return cells.model_copy(update={"values": cells.values | {k: v for k, v in own.items() if k not in cells.values}})
