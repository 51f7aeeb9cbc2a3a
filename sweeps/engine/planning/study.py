"""A study as plain data. Nothing here imports torch or Ray."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

PRESETS = ("smoke", "quick", "paper")


@dataclass(frozen=True)
class ByPreset:
    """Stands for any value of a study that depends on `--preset`."""

    smoke: Any
    quick: Any
    paper: Any


Keys = Mapping[str, Any] | ByPreset


@dataclass(frozen=True)
class Arm:
    """A config with grid axes, searched axes, or both. Each grid point is searched on its own."""

    name: str
    config: Keys = field(default_factory=dict)
    grid: Keys = field(default_factory=dict)
    """A list of values per key."""
    search: Keys = field(default_factory=dict)
    """A `Uniform`, `LogUniform` or `Choice` per key."""
    own_search: bool | ByPreset = False
    """Also search the ranges that the model declares, for the keys that `config` and `grid` leave open."""
    authors_training: bool | ByPreset = False
    """Start from the training settings that the model's authors used."""
    needs: tuple[str, ...] = ()
    """Leave the arm out, saying so, unless one of these keys is given."""


@dataclass(frozen=True)
class Study:
    question: str
    arms: Sequence[Arm] | ByPreset
    base: Keys = field(default_factory=dict)
    """Keys for every arm that has them."""
    seeds: int | ByPreset = 3
    samples: int | ByPreset = 16
    """The search budget of each arm."""
    objective: str | tuple[str, str] = "score"
    """A validation metric, or two for a Pareto front."""
    artefacts: tuple[str, ...] = ()
    """The tables and figures that it is meant to yield, for `cbmsweep list`."""

    def main(self) -> None:
        """Run the calling file with the command line's flags, as `cbmsweep run FILE` does."""
        from sweeps.engine.cli import main

        main(["run", sys.argv[0], *sys.argv[1:]])


def pick(value: Any, preset: str) -> Any:
    """The value with every `ByPreset` in it resolved."""
    if isinstance(value, ByPreset):
        return pick(getattr(value, preset), preset)
    return {key: pick(inner, preset) for key, inner in value.items()} if isinstance(value, Mapping) else value
