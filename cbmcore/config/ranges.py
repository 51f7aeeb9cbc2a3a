"""Search ranges as plain data. Models declare theirs beside their defaults; studies add their own."""

from dataclasses import dataclass

Value = bool | int | float | str | None


@dataclass(frozen=True)
class Uniform:
    """A search range of numbers."""

    low: float
    high: float


@dataclass(frozen=True)
class LogUniform:
    """A search range of positive numbers, in which each factor of ten is as likely as any other."""

    low: float
    high: float


@dataclass(frozen=True, init=False)
class Choice:
    """A search range of listed values, as in `Choice(16, 32)`."""

    options: tuple[Value, ...]

    def __init__(self, *options: Value) -> None:
        object.__setattr__(self, "options", options)


Range = Uniform | LogUniform | Choice
