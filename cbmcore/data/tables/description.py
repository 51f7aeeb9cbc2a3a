"""`dataset.yaml`: what a dataset's files mean. It holds data only, and every value in it is text."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from cbmcore.config.errors import UserError, unknown
from cbmcore.data.checks.copies import Conflicts
from cbmcore.data.dataset import SPLITS
from cbmcore.data.files import read_text
from cbmcore.data.words import fold

SUFFIXES = (".yaml", ".yml")
SPLIT_WORDS = {
    "train": "train", "training": "train", "test": "test", "testing": "test",
    "val": "val", "valid": "val", "validation": "val", "dev": "val",
}  # fmt: skip
CONCEPT = "concept:"
FEATURE = "feature:"
NUISANCE = "nuisance:"
IMAGE = "image:"
TEXT = "text:"
KINDS = ("binary", "categorical", "continuous")
ORDINAL = "ordinal"
ONE_CLASS_A_SAMPLE = (
    "cbmsweep predicts one class a sample, so a multi-label target needs one study a label. In a description, name one "
    "column as `target`, or map the cells to classes with its `values`."
)
_MOST_BYTES = 2_000_000


def _among(what: str, valid: Any) -> BeforeValidator:
    def check(word: Any) -> Any:
        if isinstance(word, str) and fold(word) not in valid:
            raise unknown(what, word, valid)
        return fold(word) if isinstance(word, str) else word

    return BeforeValidator(check)


def _split_name(word: Any) -> str:
    if not isinstance(word, str) or fold(word) not in SPLIT_WORDS:
        raise unknown("split", str(word), SPLITS)
    return SPLIT_WORDS[fold(word)]


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str | dict) else given


def _by_name(given: Any) -> Any:
    """Turn a list of names, among which may be mappings, into one mapping."""
    if isinstance(given, dict):
        return given
    items = [{item: ""} if isinstance(item, str) else item for item in _as_list(given)]
    return (
        {name: settings for item in items for name, settings in item.items()}
        if all(isinstance(i, dict) for i in items)
        else given
    )


def _as_pattern(given: Any) -> Any:
    """Turn a column's name into the pattern `{name}`, which YAML takes for a mapping unless it is quoted."""
    if isinstance(given, dict) and list(given.values()) == [""]:
        (given,) = given
    return f"{{{given}}}" if isinstance(given, str) and "{" not in given else given


Split = Annotated[str, BeforeValidator(_split_name)]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Pattern = Annotated[str, BeforeValidator(_as_pattern)]
"""Text in which `{COLUMN}` stands for each row's cell."""


class _Keys(BaseModel):
    """A mapping in a description. It refuses a key that it doesn't have."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, str) and "column" in cls.model_fields:
            return {"column": given} if given else {}
        unknown_names = [key for key in given if key not in cls.model_fields] if isinstance(given, dict) else []
        if unknown_names:
            raise ValueError(" ".join(str(unknown("key", key, cls.model_fields)) for key in unknown_names))
        return given


class ColumnRules(_Keys):
    """How to read one column."""

    column: str | None = None
    """For a concept, only if that differs from its name."""
    kind: Annotated[str, _among("kind", (*KINDS, ORDINAL))] | None = None
    values: dict[str, str] | None = None
    """What each value, or each pattern with `*`, becomes."""
    other: str | None = None
    """What any other value becomes. `drop` drops its row, and `null` makes it unknown."""
    blank: str | None = None
    """The same for an empty cell."""
    unknown: Names | None = None
    """The values that mean unknown, in place of the usual ones."""
    separator: str | None = None
    """A cell lists several values, each of which becomes a binary concept."""
    exact: bool = False
    """Values that differ in any way are different, and only an empty cell is unknown."""
    categories: Names = ()
    """For a feature of words, or a column of lists: the words that each get a column. For ordered classes: all
    of them, from the lowest."""
    question: str | None = None
    """For a concept: how the labelling page asks for it."""
    note: str | None = None
    """For a concept: what that page says below the question."""

    @property
    def has_settings(self) -> bool:
        """Whether it says anything of how the cells are read."""
        return self != ColumnRules(column=self.column, question=self.question, note=self.note)

    @model_validator(mode="before")
    @classmethod
    def _not_a_kind(cls, given: Any) -> Any:
        return {"kind": given} if isinstance(given, str) and given in (*KINDS, ORDINAL) else given


class File(_Keys):
    """The keys that say how to read one table file."""

    sheet: str | None = None
    columns: Names = ()
    encoding: str | None = None
    skip_rows: Annotated[tuple[Literal["first", "last"], ...], BeforeValidator(_as_list)] | None = None
    """The rows that hold units or totals. An empty list says that every row is a sample."""


class Join(File):
    """A further table, whose columns are added to the main one's."""

    table: str
    key: Pattern
    """In the joined table."""
    matches: Pattern | None = None
    """What the key equals in the main table. Default: the same."""
    unmatched: Literal["drop"] | None = None


class SecondLabelling(File):
    """A table with the same concept columns, in which other people have labelled some samples, each in a row."""

    table: str
    key: Pattern


class Rater(_Keys):
    """The column that says who gave each row, in a table with a row for each sample and rater."""

    column: str
    sample: str | None = None
    """The column that says which rows are one sample. Default: those with the same input."""


class AnswerRates(File):
    """A table with a row for each class and a column for each concept: how often people say yes."""

    table: str
    unit: Annotated[str, _among("unit", ("fraction", "percent"))] = "fraction"

    @model_validator(mode="before")
    @classmethod
    def _from_a_file_name(cls, given: Any) -> Any:
        return {"table": given} if isinstance(given, str) else given


class Splits(_Keys):
    """Where each row's split is given: in a column, or in files that list rows."""

    column: str | None = None
    values: dict[str, Split] | None = None
    rows: dict[Split, str] | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.rows and (self.column or self.values):
            raise ValueError("Give either `column` or `rows`.")
        return self


class Group(_Keys):
    """Where each row's subject is given."""

    column: str
    pattern: str | None = None
    """A regular expression for the part of a cell that names the subject."""


class Time(_Keys):
    """Where each row's time is given. The latest rows are the test split."""

    column: str
    format: str | None = None
    """As for Python's `strptime`."""


class Box(_Keys):
    """The columns of each sample's box in its image, in pixels: with its far corner, or with its size."""

    left: str
    top: str
    right: str | None = None
    bottom: str | None = None
    width: str | None = None
    height: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_corners(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        if len(given) != 4 or re.search(r"(?i)(^|[\W_])w$|width", str(given[2])):
            raise ValueError("A list names left, top, right and bottom. For a size, use `width` and `height` as keys.")
        return dict(zip(("left", "top", "right", "bottom"), given, strict=True))

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if len(self.columns) != 4 or bool(self.width) != bool(self.height):
            raise ValueError("Give either `right` and `bottom`, or `width` and `height`.")
        return self

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.left, self.top, self.right, self.bottom, self.width, self.height) if name]


class Description(File):
    """The contents of a `dataset.yaml`."""

    table: Annotated[
        dict[Split, str], BeforeValidator(lambda given: {"train": given} if isinstance(given, str) else given)
    ]
    target: ColumnRules
    decimal: Annotated[str, _among("decimal mark", ("auto", "point", "comma"))] = "auto"
    join: Annotated[tuple[Join, ...], BeforeValidator(_as_list)] = ()
    where: dict[str, Names] = {}
    split: Splits | None = None
    image: Annotated[tuple[Pattern, ...], BeforeValidator(_as_list)] = ()
    """One pattern for each view."""
    text: str | None = None
    features: Annotated[dict[str, ColumnRules], BeforeValidator(_by_name)] = {}
    image_folders: str | None = None
    box: Box | None = None
    group: Group | None = None
    time: Time | None = None
    conflicts: Conflicts = "refuse"
    giveaways: Literal["refuse", "keep"] = "refuse"
    concepts: Annotated[dict[str, ColumnRules], BeforeValidator(_by_name)] | None = None
    """None stands for every column without another role, each of which must plainly be a concept."""
    nuisances: Annotated[dict[str, ColumnRules], BeforeValidator(_by_name)] = {}
    unrelated: Names = ()
    ignore: Names = ()
    rater: Rater | None = None
    second_labelling: SecondLabelling | None = None
    answer_rates: AnswerRates | None = None
    intended_use: str | None = None
    population: str | None = None
    """Both are for an export's model card."""
    class_columns: Names = ()
    """A list under `target`: one column a class, of which each row ticks one."""

    @model_validator(mode="before")
    @classmethod
    def _with_class_columns(cls, given: Any) -> Any:
        if isinstance(given, dict) and {"weight", "weights", "sample_weight"} & given.keys():
            raise ValueError("cbmsweep doesn't support sample weights. Put their column under `ignore`.")
        if isinstance(given, dict) and isinstance(given.get("target"), list):
            return given | {"target": "class", "class_columns": given["target"]}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        inputs = [key for key in ("image", "text", "features", "image_folders") if getattr(self, key)]
        if len(inputs) > 1 and self.image_folders:
            raise ValueError(f"It has {' and '.join(inputs)}. With `image_folders`, give no other kind of input.")
        if not self.target.column:
            raise ValueError("target: It needs a `column`.")
        if self.target.separator:
            raise ValueError(f"target: It takes no `separator`. {ONE_CLASS_A_SAMPLE}")
        others = [*(self.concepts or {}).values(), *self.nuisances.values(), *self.features.values()]
        if any(cells.kind == ORDINAL for cells in others):
            raise ValueError("Only the target may be `ordinal`. Any other column is `categorical` or `continuous`.")
        roles = [set(self.ignore), set(self.concepts or ()), set(self.nuisances)]
        twice = (roles[0] & (roles[1] | roles[2] | set(self.features))) | (roles[1] & roles[2])
        if twice:
            raise ValueError(f"'{min(twice)}' is listed with two roles that exclude each other. Keep one.")
        if "train" not in self.table:
            raise ValueError("table: It needs a `train` file.")
        if len(self.table) > 1 and self.split:
            raise ValueError("It has a table for each split, and `split` too. Give one of them.")
        return self

    def files(self) -> list[str]:
        """Every table and list that it names."""
        lists = self.split.rows if self.split and self.split.rows else {}
        others = [file.table for file in (*self.join, self.second_labelling, self.answer_rates) if file]
        return [*self.table.values(), *others, *lists.values()]


class _TextLoader(yaml.BaseLoader):
    """Gives only text, lists and mappings, and refuses what it would otherwise pass over."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        tag = getattr(event, "tag", None)
        if tag:
            raise yaml.MarkedYAMLError(
                problem=f"it holds data only, and no tag such as {tag}", problem_mark=event.start_mark
            )
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if keys.index(key.value) < place:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_description(path: Path) -> Description:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over the limit of {_MOST_BYTES / 1e6:g} MB for a description.")
    try:
        return Description.model_validate(yaml.load(read_text(path), _TextLoader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Use plain spaces, not tabs or non-breaking ones, and quote any value that holds {, *, : or #."
        raise UserError(f"{path}{line}: {error.problem}. {fix}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} isn't YAML: {error}") from None
    except ValidationError as error:
        raise UserError("\n".join(f"{path}: {_mistake(mistake)}" for mistake in error.errors()[:20])) from None


def _mistake(error: Any) -> str:
    where = ".".join(str(part) for part in error["loc"] if part != "[key]")
    plain = {
        "missing": "It is missing.",
        "string_type": "It must be one value.",
        "tuple_type": "It must be a list.",
        "dict_type": "It must be a mapping of keys to values.",
        "model_type": "It must be a mapping of keys to values.",
    }
    text = plain.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    return f"{where}: {text}" if where else text
