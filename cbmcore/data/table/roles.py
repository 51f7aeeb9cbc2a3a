"""Which columns are the target, the inputs, the concepts and so on, by the description and the `data.*` keys."""

import re
from dataclasses import dataclass, field

from cbmcore.base.errors import UserError, unknown
from cbmcore.data.dataset import INDEPENDENT
from cbmcore.data.table.assembly import Samples, columns_in
from cbmcore.data.table.description import Cells, Description
from cbmcore.data.words import first_match, fold

FEATURE, NUISANCE = "feature:", "nuisance:"
_SINGLE_COLUMNS = ("text", "split", "sample", "rater", "group")


@dataclass(frozen=True)
class Overrides:
    """The `data.*` keys that list columns."""

    kinds: dict[str, list[str]] = field(default_factory=dict)
    ignore: list[str] = field(default_factory=list)
    nuisances: list[str] = field(default_factory=list)
    unrelated: list[str] = field(default_factory=list)
    concepts: list[str] = field(default_factory=list)
    ordinary: list[str] = field(default_factory=list)
    """`image` or `split`, if a column of that name has no special role."""
    subgroups: list[str] = field(default_factory=list)
    finds_subjects: bool = False
    """Whether to look for a column of subjects, where none is given."""
    known_concepts: list[str] | None = None
    """A trained model's concepts. If given, other columns are no concepts, and a table may have none."""


@dataclass(frozen=True)
class Use:
    """A column that becomes one or more variables."""

    name: str
    column: str
    cells: Cells
    task_related: bool = True


class Roles:
    """The role of each column of a table. Columns are named as the table spells them."""

    def __init__(self, description: Description, overrides: Overrides, samples: Samples) -> None:
        self._samples, self._ordinary = samples, overrides.ordinary
        self.least_concepts = int(overrides.known_concepts is None)
        # With class folders, the table has a row a class.
        self.finds_subjects = overrides.finds_subjects and not description.group and not description.image_folders
        self._by_key = {fold(name): name for name in samples.table.columns}
        self._mistakes: list[str] = []
        self._kinds = {n: kind for kind, names in overrides.kinds.items() for n in self._all(names, f"data.{kind}")}
        self.ignored = self._all(description.ignore, "ignore") + self._all(overrides.ignore, "data.ignore")
        self.target = self._use(samples.name(description.target.column or "", "target"), description.target)
        self._choose_inputs(description)
        group = description.group.column if description.group else None
        self.has_independent_rows = fold(group or "") == INDEPENDENT
        self.group = None if self.has_independent_rows else self._one(group, "group")
        self.split = self._one(description.split.column if description.split else None, "split")
        if self.split is None and samples.split is None:
            self.split = self._one("split", "split") if description.split else self._by_default("split")
        rater = description.rater
        self.rater = self._one(rater.column, "rater") if rater else self._by_default("rater")
        self.sample = self._one(rater.sample, "rater.sample") if rater else None

        self.other = dict.fromkeys(samples.keys, "join key") | dict.fromkeys(self.ignored, "ignored")
        """The role of each column that becomes no variable."""
        self.other |= dict.fromkeys(self._all(list(description.where), "where"), "filter")
        self.other |= dict.fromkeys(self._all(columns_in(self.image or ""), "image"), "image")
        self.other |= {name: role for role in _SINGLE_COLUMNS if (name := getattr(self, role))}
        self.nuisances = self._nuisances(description, overrides)
        self.concepts = self._concepts(description, overrides)
        self.subgroups = [name for name in map(samples.find, overrides.subgroups) if name]
        """Whatever other role they have."""
        if self._mistakes:
            raise UserError("\n".join(dict.fromkeys(self._mistakes)))
        used = {use.column for use in (self.target, *self.concepts, *self.nuisances)} | set(self.features)
        self.other = {name: self.other.get(name, "unused") for name in samples.table.columns if name not in used}

    def _all(self, names: list[str] | tuple[str, ...], key: str) -> list[str]:
        """A name may hold `*`, and a nuisance or a feature may be named without its prefix."""
        found = []
        for name in names:
            keys = [
                spelling
                for spelling in (fold(name), NUISANCE + fold(name), FEATURE + fold(name))
                if spelling in self._by_key
            ]
            if not keys and "*" in name:
                keys = [spelling for spelling in self._by_key if first_match(spelling, [name])]
            elif keys:
                keys = keys[:1]
            if not keys:
                self._mistakes.append(str(unknown(f"column in {key}:", name, self._by_key.values())))
            found += [self._by_key[spelling] for spelling in keys]
        return found

    def _one(self, name: str | None, key: str) -> str | None:
        return next(iter(self._all([name], key)), None) if name else None

    def _by_default(self, key: str) -> str | None:
        name = self._by_key.get(key)
        return None if name in (*self.ignored, self.target.column) or key in self._ordinary else name

    def _use(self, column: str, cells: Cells, name: str | None = None, task_related: bool = True) -> Use:
        if column in self._kinds:
            cells = cells.model_copy(update={"kind": self._kinds[column]})
        plain = column.split(":", 1)[1].strip() if fold(column).startswith(NUISANCE) else column
        return Use(name or plain, column, cells, task_related)

    def _choose_inputs(self, description: Description) -> None:
        self.image, self.text = description.image, self._one(description.text, "text")
        self.features = self._all(description.features, "features")
        self.has_named_features = bool(self.features)
        if not (self.image or self.text or self.features or description.image_folders):
            self.features = [name for key, name in self._by_key.items() if key.startswith(FEATURE)]
            usual = ["image"] if self.features or "image" in self._ordinary else ["image", "file_name", "filename"]
            self.image = (column := next(filter(None, map(self._by_default, usual)), None)) and f"{{{column}}}"
            self.text = None if self.image or self.features else self._by_default("text")
        self.features = [name for name in self.features if name not in (*self.ignored, self.target.column)]
        if self.image and self.features:
            raise UserError("The table has both images and feature: columns. Choose: --set data.ignore=image.")

    def _described(self, entries: dict[str, Cells], key: str) -> list[Use]:
        uses = []
        for name, cells in entries.items():
            columns = self._all([cells.column or name], key)
            if "*" in name and not self._samples.find(name):
                columns = [
                    column for column in columns if column not in (*self.other, *self.features, self.target.column)
                ]
            uses += [self._use(column, cells, name if cells.column else None) for column in columns]
        return [use for use in {use.name: use for use in uses}.values() if use.column not in self.ignored]

    def _nuisances(self, description: Description, overrides: Overrides) -> list[Use]:
        unrelated = self._all(description.unrelated, "unrelated") + self._all(overrides.unrelated, "data.unrelated")
        described = {use.column: use for use in self._described(description.nuisances, "nuisances")}
        named = {*described, *unrelated, *self._all(overrides.nuisances, "data.nuisances")}
        uses = []
        for key, column in self._by_key.items():
            is_taken = column in (self.target.column, *self.ignored) or self.other.get(column) in ("image", "split")
            if (column in named or key.startswith(NUISANCE)) and not is_taken:
                use = described.get(column) or self._use(column, Cells())
                uses.append(Use(use.name, column, use.cells, column not in unrelated))
        return uses

    def _concepts(self, description: Description, overrides: Overrides) -> list[Use]:
        taken = {self.target.column, *(use.column for use in self.nuisances)}
        if description.concepts is None:
            taken |= {*self.other, *self.features, *(n for key, n in self._by_key.items() if key.startswith(FEATURE))}
            uses = [self._use(column, Cells()) for column in self._by_key.values() if column not in taken]
        else:
            uses = self._described(description.concepts, "concepts")
            of_target = [use for use in uses if use.column == self.target.column]
            if not all(use.cells.separator or use.cells.values for use in of_target):
                fix = "To make concepts of what its cells list, give it a `separator` or `values`."
                self._mistakes.append(f"concepts: '{self.target.column}' is the target. {fix}")
            uses = [use for use in uses if use.column not in taken or use in of_target]
        if overrides.known_concepts is not None:
            known = list(map(fold, overrides.known_concepts))
            return [use for use in uses if any(re.match(rf"{re.escape(fold(use.name))}($|::|[.[])", n) for n in known)]
        if not overrides.concepts:
            return uses
        # The exact choice is made once the concepts are known. This only spares the other columns from being read.
        stems = {fold(name).split("::")[0] for name in overrides.concepts}
        names = [use.name.split("::")[0] for use in uses]
        self._mistakes += [str(unknown("concept in data.concepts:", s, names)) for s in stems - set(map(fold, names))]
        return [use for use, name in zip(uses, names, strict=True) if fold(name) in stems]
