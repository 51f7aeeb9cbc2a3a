"""Which columns are the target, the inputs, the concepts and so on, by the description and the `data.*` keys."""

from dataclasses import dataclass, field

from cbmcore.config.errors import UserError, some, unknown
from cbmcore.data.dataset import INDEPENDENT
from cbmcore.data.tables.assembly import Samples, columns_in
from cbmcore.data.tables.description import CONCEPT, FEATURE, IMAGE, NUISANCE, TEXT, ColumnRules, Description
from cbmcore.data.words import first_match, fold

_PREFIXES = ("", CONCEPT, NUISANCE, FEATURE)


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
    comparators: list[str] = field(default_factory=list)
    takes_any_concept: bool = False
    """Whether every column without another role is a concept, whatever it holds."""


@dataclass(frozen=True)
class ColumnUse:
    """A column that becomes one or more variables."""

    name: str
    column: str
    cells: ColumnRules
    task_related: bool = True
    is_declared: bool = True
    """False for a column that is a concept only for want of another role."""


class Roles:
    """The role of each column of a table. Columns are named as the table spells them."""

    def __init__(self, description: Description, overrides: Overrides, samples: Samples, is_trained: bool) -> None:
        self._samples = samples
        self._ordinary = overrides.ordinary
        self._by_key = {fold(name): name for name in samples.table.columns}
        self._mistakes: list[str] = []
        self._kinds = {
            n: kind for kind, names in overrides.kinds.items() for n in self._find_all(names, f"data.{kind}")
        }
        self.ignored = self._find_all(description.ignore, "ignore") + self._find_all(overrides.ignore, "data.ignore")
        self.target = self._use(samples.name(description.target.column or "", "target"), description.target)
        self.other = dict.fromkeys(samples.keys, "join key") | dict.fromkeys(self.ignored, "ignored")
        """The role of each column that becomes no variable."""
        self.other |= dict.fromkeys(self._find_all(list(description.where), "where"), "filter")
        self.image = description.image
        self.text = description.text
        self.features = description.features
        if not is_trained:
            self._choose_inputs(description)
        self._choose_single_columns(description)
        self.nuisances = [] if is_trained else self._nuisances(description, overrides)
        self.subgroups = [name for name in map(samples.find, overrides.subgroups) if name]
        """Whatever other role they have."""
        self.comparators = self._find_all(overrides.comparators, "data.comparators")
        self.other = dict.fromkeys(self.comparators, "comparator") | self.other
        self.concepts = self._concepts(description, overrides)

        used = {use.column for use in (self.target, *self.concepts, *self.nuisances)} | set(self.features)
        for name in self._kinds.keys() - used - set(self.ignored):
            self._mistakes.append(f"data.{self._kinds[name]} names '{name}', which is no concept, feature or target.")
        if self._mistakes:
            raise UserError("\n".join(dict.fromkeys(self._mistakes)))
        self.other = {name: self.other.get(name, "unused") for name in samples.table.columns if name not in used}

    def _find_all(self, names: list[str] | tuple[str, ...], key: str) -> list[str]:
        """Find the columns that some names mean. A name may hold `*`, and may lack the column's prefix."""
        found = []
        for name in names:
            keys = [prefix + fold(name) for prefix in _PREFIXES if prefix + fold(name) in self._by_key][:1]
            if not keys and "*" in name:
                keys = [spelling for spelling in self._by_key if first_match(spelling, [name])]
            if not keys:
                self._mistakes.append(str(unknown(f"column in {key}:", name, self._by_key.values())))
            found += [self._by_key[spelling] for spelling in keys]
        return found

    def _assign(self, name: str | None, role: str) -> str | None:
        """Find the column that has this role, and note that it has."""
        column = next(iter(self._find_all([name], role)), None) if name else None
        if column:
            self.other[column] = role
        return column

    def _default_column(self, key: str) -> str | None:
        name = self._by_key.get(key)
        return None if name in (*self.ignored, self.target.column) or key in self._ordinary else name

    def _use(self, column: str, cells: ColumnRules, name: str | None = None) -> ColumnUse:
        if column in self._kinds:
            cells = cells.model_copy(update={"kind": self._kinds[column]})
        plain = column.split(":", 1)[1].strip() if fold(column).startswith((CONCEPT, NUISANCE)) else column
        return ColumnUse(name or plain, column, cells)

    def _choose_inputs(self, description: Description) -> None:
        features = description.features
        if not (self.image or self.text or features or description.image_folders):
            features = {name: ColumnRules() for key, name in self._by_key.items() if key.startswith(FEATURE)}
            views = self._with_prefix(IMAGE)
            is_plain = not (features or views or "image" in self._ordinary)
            usual = ["image", "file_name", "filename"] if is_plain else ["image"]
            views = [*filter(None, map(self._default_column, usual))][:1] + views
            self.image = tuple(f"{{{column}}}" for column in views)
            texts = self._with_prefix(TEXT)
            if len(texts) > 1:
                raise UserError(f"A case may have one text, and these are several: {some(texts)}. Join or ignore them.")
            self.text = next(iter(texts), None if views or features else self._default_column("text"))
        uses = self._described(features, "features", taken={self.target.column})
        self.features = {use.column: use.cells for use in uses}

    def _with_prefix(self, prefix: str) -> list[str]:
        """Return the columns that a prefix gives a role. With two colons, it names a group of concepts."""
        keys = (key for key in self._by_key if key.startswith(prefix) and "::" not in key)
        return list(filter(None, map(self._default_column, keys)))

    def _choose_single_columns(self, description: Description) -> None:
        for name in columns_in(" ".join(self.image)):
            self._assign(name, "image")
        for name in description.box.columns if description.box else ():
            self._assign(name, "box")
        self.text = self._assign(self.text, "text")
        self.time = self._assign(description.time.column if description.time else None, "time")
        split = description.split
        rater = description.rater
        usual_split = None if self._samples.split is not None else "split" if split else self._default_column("split")
        self.split = self._assign((split and split.column) or usual_split, "split")
        self.sample = self._assign(rater.sample if rater else None, "sample")
        self.rater = self._assign(rater.column if rater else self._default_column("rater"), "rater")
        group = description.group.column if description.group else None
        self.has_independent_rows = fold(group or "") == INDEPENDENT
        self.group = None if self.has_independent_rows else self._assign(group, "group")

    def _described(self, entries: dict[str, ColumnRules], key: str, taken: set[str]) -> list[ColumnUse]:
        """Return the uses of a description's entries. A name with `*` skips the columns that are `taken` or ignored."""
        uses = []
        for name, cells in entries.items():
            columns = self._find_all([cells.column or name], key)
            if "*" in name and not self._samples.find(cells.column or name):
                columns = [column for column in columns if column not in taken]
            elif self.target.column in columns and not (key == "concepts" and (cells.separator or cells.values)):
                fix = " To make concepts of what its cells list, give it a `separator` or `values`."
                self._mistakes.append(f"{key}: '{self.target.column}' is the target.{fix if key == 'concepts' else ''}")
            uses += [self._use(column, cells, name if cells.column else None) for column in columns]
        return [use for use in {use.name: use for use in uses}.values() if use.column not in self.ignored]

    def _nuisances(self, description: Description, overrides: Overrides) -> list[ColumnUse]:
        unrelated = self._find_all(description.unrelated, "unrelated") + self._find_all(
            overrides.unrelated, "data.unrelated"
        )
        prefixed = [name for key, name in self._by_key.items() if key.startswith(NUISANCE)]
        named = [*prefixed, *unrelated, *self._find_all(overrides.nuisances, "data.nuisances")]
        entries = {name: ColumnRules() for name in named if name != self.target.column or name not in prefixed}
        taken = {*self.other, *self.features, self.target.column}
        uses = {use.column: use for use in self._described(entries | description.nuisances, "nuisances", taken)}
        ordered = [uses[column] for column in self._by_key.values() if column in uses]
        return [ColumnUse(use.name, use.column, use.cells, use.column not in unrelated) for use in ordered]

    def _concepts(self, description: Description, overrides: Overrides) -> list[ColumnUse]:
        nuisances = {use.column for use in self.nuisances}
        taken = {self.target.column, *self.other, *self.features}
        if description.concepts is not None:
            uses = self._described(description.concepts, "concepts", taken)
        else:
            uses = self._without_another_role(taken, bool(overrides.concepts) or overrides.takes_any_concept)
        uses = [use for use in uses if use.column not in nuisances]
        if not overrides.concepts:
            return uses
        # The exact choice is made once the concepts are known. This only spares the other columns from being read.
        stems = {fold(name).split("::")[0] for name in overrides.concepts}
        names = [use.name.split("::")[0] for use in uses]
        self._mistakes += [str(unknown("concept in data.concepts:", s, names)) for s in stems - set(map(fold, names))]
        return [use for use, name in zip(uses, names, strict=True) if fold(name) in stems]

    def _without_another_role(self, taken: set[str], are_declared: bool) -> list[ColumnUse]:
        uses = []
        for key, column in self._by_key.items():
            has_prefix = key.startswith(CONCEPT) and column not in (self.target.column, *self.ignored)
            if has_prefix or (column not in taken and not key.startswith(FEATURE)):
                is_declared = has_prefix or are_declared or "::" in key or column in self._kinds
                use = self._use(column, ColumnRules())
                uses.append(ColumnUse(use.name, column, use.cells, is_declared=is_declared))
        return uses
