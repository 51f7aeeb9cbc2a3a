"""Search ranges as plain data. Models declare theirs beside their defaults; studies add their own."""

from dataclasses import dataclass

Value = bool | int | float | str | None


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float


@dataclass(frozen=True)
class LogUniform:
    low: float
    high: float


@dataclass(frozen=True, init=False)
class Choice:
    options: tuple[Value, ...]

    def __init__(self, *options: Value) -> None:
        object.__setattr__(self, "options", options)


Range = Uniform | LogUniform | Choice
