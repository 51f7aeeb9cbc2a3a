"""A study as plain data. Nothing here imports torch or Ray."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from cbmcore.config.ranges import Choice

PRESETS = ("smoke", "quick", "paper", "staged")
_AS_PAPER = "as paper"


@dataclass(frozen=True)
class ByPreset:
    """Stands for any value of a study that depends on `--preset`. Without a value of its own, `staged` has `paper`'s.

    Examples:
        >>> base = {"train.epochs": ByPreset(smoke=1, quick=10, paper=100)}
    """

    smoke: Any
    quick: Any
    paper: Any
    staged: Any = _AS_PAPER


Keys = Mapping[str, Any] | ByPreset


@dataclass(frozen=True)
class Arm:
    """A config with grid axes, searched axes, or both. Each grid point is searched on its own.

    Examples:
        >>> arm = Arm(
        ...     "minimal",
        ...     {"model.name": "minimal"},
        ...     grid={"model.ib_weight": [0.1, 1]},
        ...     search={"train.lr": LogUniform(1e-4, 1e-1)},
        ... )
    """

    name: str
    config: Keys = field(default_factory=dict)
    grid: Keys = field(default_factory=dict)
    """A list of values per key."""
    search: Keys | Callable[[Any], Mapping[str, Any]] = field(default_factory=dict)
    """A `Uniform`, `LogUniform` or `Choice` per key, or a function from an Optuna trial to keys and their values."""
    own_search: bool | ByPreset = False
    """Also search the ranges that the model declares, for the keys that `config` and `grid` leave open."""
    authors_training: bool | ByPreset = False
    """Start from the training settings that the model's authors used."""
    needs: tuple[str, ...] = ()
    """Leave the arm out, saying so, unless one of these keys is given."""
    if_suited: bool = False
    """Leave the arm out, saying so, if its model doesn't suit the data. Otherwise the study is refused."""
    task: str = ""
    """In a benchmark, the task that it is on. `--data` then holds a folder for each `data.name`."""
    data: str = ""
    """In a benchmark, the path in `--data` of data that can't be downloaded. The arm is left out if it isn't there."""
    objective: str = ""
    """Takes the place of the study's, for a model that the study's doesn't suit."""
    samples: int | ByPreset | None = None
    """Its own search budget, in the place of the study's."""
    winners: int | ByPreset = 1
    """How many of a search's best configs are rerun and reported. An arm that starts from it chooses among them."""
    kind: str = ""
    """In a benchmark, the kind of model among which it is ranked."""
    handicap: str | ByPreset = ""
    """In a benchmark, how the budget holds it back. It then gets no rank."""


@dataclass(frozen=True)
class StudyDescription:
    """The fields of a `Study`."""

    question: str
    arms: Sequence[Arm] | ByPreset
    base: Keys = field(default_factory=dict)
    """Keys for every arm that has them."""
    seeds: int | ByPreset = 3
    samples: int | ByPreset = 16
    """The search budget of each arm."""
    objective: str | tuple[str, str] | ByPreset | None = None
    """A validation metric, or two for a Pareto front. Default: `score`, or `balanced_score` for unbalanced classes."""
    artefacts: tuple[str, ...] = ()
    """The tables and figures that it is meant to yield, for `cbmsweep list`."""
    name: str = ""
    """What results call it. Default: its file's name, or `notebook`."""
    protocol: str = ""
    """For a benchmark, its name and version. The report then opens with a leaderboard."""
    papers: tuple[str, ...] = ()
    """Whose own tables the report gives: `Matryoshka`, `Minimal`, or both."""


def pick(value: Any, preset: str) -> Any:
    """The value with every `ByPreset` in it resolved, at any depth."""
    if isinstance(value, ByPreset):
        chosen = getattr(value, preset)
        return pick(value.paper if chosen is _AS_PAPER else chosen, preset)
    if isinstance(value, Mapping):
        return {key: pick(inner, preset) for key, inner in value.items()}
    if isinstance(value, list):
        return [pick(inner, preset) for inner in value]
    if isinstance(value, tuple):
        return tuple(pick(inner, preset) for inner in value)
    if isinstance(value, Choice):
        return Choice(*pick(value.options, preset), at_defaults=value.at_defaults)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{info.name: pick(getattr(value, info.name), preset) for info in fields(value) if info.init}
        )
    return value
