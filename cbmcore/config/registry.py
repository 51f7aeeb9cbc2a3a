"""Names for datasets, models, losses and metrics, so that configs stay plain data."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from cbmcore.config.errors import UserError, unknown

T = TypeVar("T")


def is_builtin(entry: object) -> bool:
    return entry.__module__.startswith("cbmcore.")


class Registry(Generic[T]):
    """The models, datasets or other things of one kind, by name.

    A user's entry hides a built-in one of its name, so that a name which a later release takes breaks no study. The
    `reserved` names are the exceptions, since the report knows them.
    """

    def __init__(
        self, what: str, reserved: Iterable[str] = (), is_own: Callable[[T], bool] = lambda entry: not is_builtin(entry)
    ) -> None:
        self.what = what
        self._reserved = set(reserved)
        self._is_own = is_own
        self.entries: dict[str, T] = {}
        REGISTRIES[what] = self

    def register(self, name: str) -> Callable[[T], T]:
        """Return a decorator that makes its target available under `name`."""

        def add(entry: T) -> T:
            if name in self.entries and name in self._reserved:
                raise UserError(f"'{name}' is a built-in {self.what}. Give yours another name.")
            self.entries[name] = entry
            return entry

        return add

    def own_entries(self) -> dict[str, T]:
        """Return the entries that the user registered."""
        return {name: entry for name, entry in self.entries.items() if self._is_own(entry)}

    def check(self, name: str) -> None:
        if name not in self.entries:
            raise unknown(self.what, name, self.entries)

    def __getitem__(self, name: str) -> T:
        self.check(name)
        return self.entries[name]


REGISTRIES: dict[str, Registry[Any]] = {}
