"""Names for datasets, models, losses and metrics, so that configs stay plain data."""

from collections.abc import Callable
from typing import Generic, TypeVar

from cbmcore.base.errors import UserError, unknown

T = TypeVar("T")


class Registry(Generic[T]):
    def __init__(self, what: str) -> None:
        self.what = what
        self.entries: dict[str, T] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """A decorator that makes its target available under `name`."""

        def add(entry: T) -> T:
            if name in self.entries and is_builtin(self.entries[name]):
                raise UserError(f"'{name}' is a built-in {self.what}. Give yours another name.")
            self.entries[name] = entry
            return entry

        return add

    def check(self, name: str) -> None:
        if name not in self.entries:
            raise unknown(self.what, name, self.entries)

    def __getitem__(self, name: str) -> T:
        self.check(name)
        return self.entries[name]


def is_builtin(entry: object) -> bool:
    return entry.__module__.startswith("cbmcore.")
