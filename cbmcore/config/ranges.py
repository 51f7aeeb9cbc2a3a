"""Search ranges as plain data. Models declare theirs beside their defaults; studies add their own."""

from dataclasses import dataclass, field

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
    """A search range of listed values, as in `Choice(16, 32)`.

    A search tries each value early. With `at_defaults`, it does so with every other key at its default, so that a
    short search doesn't judge a value by the luck of the other keys' draws.
    """

    options: tuple[Value, ...]
    at_defaults: bool = field(default=False, repr=False)

    def __init__(self, *options: Value, at_defaults: bool = False) -> None:
        object.__setattr__(self, "options", options)
        object.__setattr__(self, "at_defaults", at_defaults)


Range = Uniform | LogUniform | Choice
