"""The base of every config section (`data.*`, `backbone.*`, `model.*`, `train.*`, `eval.*`)."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from cbmcore.config.digests import file_digest
from cbmcore.config.errors import UserError, unknown


@dataclass(frozen=True)
class Formerly:
    """Annotates a key whose default differs from what released runs had when they didn't set it."""

    value: Any


class Mark(Enum):
    """Annotates a key with a fact that the sweep needs."""

    SAME_STEP = auto()
    """Its value doesn't change the memory or the time that a training step takes."""
    NOT_IN_ID = auto()
    """A run id leaves it out, since it changes only how a run is scored, or counts through the data's fingerprint."""
    LIST = auto()
    """It lists names, separated by commas, so `--set` may give it several times."""


class Section(BaseModel):
    """A validated group of config keys with one prefix."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    prefix: ClassVar[str]
    file_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate undotted keys, turning the first problem into a `UserError`."""
        for key in values:
            if key not in cls.model_fields:
                raise unknown("key", f"{cls.prefix}.{key}", cls.dotted_keys())
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            where = f"{cls.prefix}.{first['loc'][0]}={first['input']}: " if first["loc"] else ""
            raise UserError(where + first["msg"].removeprefix("Value error, ")) from None

    @classmethod
    def dotted_fields(cls) -> dict[str, FieldInfo]:
        return {f"{cls.prefix}.{name}": info for name, info in cls.model_fields.items()}

    @classmethod
    def dotted_keys(cls) -> list[str]:
        return list(cls.dotted_fields())

    def dotted(self) -> dict[str, Any]:
        return {f"{self.prefix}.{name}": value for name, value in self.model_dump().items()}

    def paths(self) -> dict[str, Path]:
        """Return the fields whose value names an existing file or folder."""
        named = {name: getattr(self, name) for name in self.file_fields}
        return {name: Path(value) for name, value in named.items() if value and Path(value).exists()}

    @classmethod
    def former_values(cls) -> dict[str, Any]:
        """Return the original default of each key whose default has changed since a release."""
        marks = ((name, mark) for name, info in cls.model_fields.items() for mark in info.metadata)
        return {name: mark.value for name, mark in marks if isinstance(mark, Formerly)}

    def changed_values(self) -> dict[str, Any]:
        """Return the values that differ from their key's original default."""
        former = self.former_values()
        changed = {name: getattr(self, name) for name, value in former.items() if getattr(self, name) != value}
        values = self.model_dump(exclude_defaults=True, exclude=set(former)) | changed
        return {
            name: value
            for name, value in values.items()
            if Mark.NOT_IN_ID not in type(self).model_fields[name].metadata
        }

    def identity(self) -> dict[str, Any]:
        """Return what a run id hashes: the values that differ from their default, with files by content.

        Leaving defaults out keeps ids stable when a later release adds a field. In return a default may
        change only with a `Formerly` mark, which a test enforces.
        """
        return self.changed_values() | {name: file_digest(path) for name, path in self.paths().items()}
