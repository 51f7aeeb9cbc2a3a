"""The options of `run`. The flags, the keywords of `Study.run` and what a store remembers all follow from them."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Self

from cbmcore.config.errors import UserError, unknown
from cbmcore.config.ranges import Value
from sweeps.engine.planning.study import PRESETS

_NO_LIMIT = 2**31


@dataclass(frozen=True)
class Flag:
    """How one option is given, checked and kept."""

    help: str
    keyword: str = ""
    """Its name as a keyword and as a flag, if that isn't the field's."""
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    whole: tuple[int, int] | None = None
    """The limits of a whole number."""
    is_positive: bool = False
    defines_arm: bool = False
    """Whether it decides which runs an arm has. The store then remembers it while other arms are run."""
    is_repeated: bool = False
    """Whether a command that does the sweep again needs it, though it doesn't define an arm."""


def _flag(default: Any, help: str, **facts: Any) -> Any:
    metadata = {"flag": Flag(help, **facts)}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


@dataclass(frozen=True, kw_only=True)
class Options:
    """What is asked of one sweep."""

    data: Path | None = _flag(
        None, "The dataset's folder, your table, or its .yaml description.", metavar="PATH", is_repeated=True
    )
    out: str | None = _flag(None, "A folder, or an S3 or GCS URI. [default: results/STUDY]")
    preset: str | None = _flag(
        None,
        "The study's size: smoke, quick or paper. [default: paper with GPUs, else quick]",
        choices=PRESETS,
        defines_arm=True,
    )
    seeds: int | None = _flag(
        None, "How many seeds each reported config is trained with.", whole=(1, 10_000), defines_arm=True
    )
    first_seed: int = _flag(0, "The first replicate's seed.", whole=(0, _NO_LIMIT), defines_arm=True)
    samples: int | None = _flag(None, "How many configs each search tries.", whole=(1, _NO_LIMIT), defines_arm=True)
    pinned: dict[str, Value] = _flag(
        {}, "Set a config key in every arm that has it.", keyword="set", metavar="KEY=VALUE", defines_arm=True
    )
    grid: dict[str, list[Value]] = _flag(
        {}, "Train and report each of these values of a key.", metavar="KEY=A,B,C", defines_arm=True
    )
    arms: tuple[str, ...] = _flag(
        (), "Run only this arm of the study; in the benchmark, also a task or a model.", keyword="arm", is_repeated=True
    )
    objective: tuple[str, ...] = _flag(
        (), "A validation metric to search on; twice for a Pareto front.", defines_arm=True
    )
    sampler: str = _flag(
        "tpe", "How a search proposes configs: tpe or random.", choices=("tpe", "random"), defines_arm=True
    )
    prune: bool = _flag(True, "Stop poor search trials early.", defines_arm=True)
    workers: int = _flag(
        0, "Share each run between this many Ray Train workers.", whole=(0, _NO_LIMIT), is_repeated=True
    )
    cpus: int = _flag(1, "CPUs per run, or per Ray Train worker.", whole=(1, _NO_LIMIT))
    runs_per_gpu: int = _flag(4, "How many small runs share a GPU.", whole=(1, 100))
    pack: int = _flag(16, "Train at most this many small runs as one; 1 turns that off.", whole=(1, 1024))
    address: str | None = _flag(None, "HOST:PORT of a Ray head, or `local` to ignore a running one.")
    dashboard: bool = _flag(False, "Start Ray's dashboard and write TensorBoard's files.")
    dry_run: bool = _flag(False, "Print the plan and stop.")
    rehearse: bool = _flag(False, "Try every shape of config for a few steps, up to the report. Store nothing.")
    retry: bool = _flag(False, "Run failed runs again.")
    redo_outdated: bool = _flag(False, "Train again the runs that a correction to cbmsweep has outdated.")
    overwrite: bool = _flag(False, "Use a folder whose status.json or optuna.log cbmsweep didn't write.")
    keep: str = _flag(
        "replicates",
        "Whose final weights to keep: replicates, all or none.",
        choices=("replicates", "all", "none"),
        is_repeated=True,
    )
    checkpoint_seconds: float | None = _flag(
        None, "Seconds between a run's checkpoints. [default: 60 or more, by their size]"
    )
    max_hours: float | None = _flag(None, "Stop after this long. The sweep can be resumed.", is_positive=True)
    max_failures: int = _flag(5, "Stop after this many failed runs in a row; 0 never stops.", whole=(0, _NO_LIMIT))
    run_timeout: float = _flag(
        7200, "Fail a run that makes no progress for this long.", metavar="SECONDS", is_positive=True
    )
    node_timeout: float = _flag(
        1200, "Give up if the cluster has no node for any run for this long.", metavar="SECONDS", is_positive=True
    )
    cluster_gpus: int | None = _flag(
        None, "The GPUs that an autoscaling cluster can reach, as on Kubernetes.", whole=(0, 100_000)
    )
    cluster_cpus: int | None = _flag(
        None, "The CPUs that such a cluster can reach. [default: enough for its GPUs]", whole=(1, 1_000_000)
    )
    log: tuple[str, ...] = _flag((), "Also log every run to mlflow or wandb.", choices=("mlflow", "wandb"))
    callbacks: tuple[Any, ...] = field(default=(), repr=False)
    """Ray Tune callbacks, which only Python can give."""

    def __post_init__(self) -> None:
        for name, flag in FLAGS.items():
            value = getattr(self, name)
            if value is not None:
                _check(name, value, flag)
        both = self.pinned.keys() & self.grid.keys()
        if both:
            raise UserError(f"{min(both)} is in both --set and --grid. Use one of them.")

    @property
    def is_watched(self) -> bool:
        """Whether anything follows Tune's trials."""
        return bool(self.dashboard or self.log or self.callbacks)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """From what a user may type in Python: one name for a list of them, paths, ranges and NumPy's values."""
        by_keyword = {keyword_of(info.name): info for info in fields(cls)}
        values: dict[str, Any] = {}
        for keyword, given in keywords.items():
            if keyword not in by_keyword:
                raise unknown("option", keyword, by_keyword)
            name = by_keyword[keyword].name
            if given is not None and isinstance(by_keyword[keyword].default, tuple):
                values[name] = (given,) if isinstance(given, str) else tuple(given)
            elif given is not None:
                values[name] = Path(given).expanduser() if name == "data" else _plain(given)
        return cls(**values)

    def arm_flags(self) -> dict[str, Any]:
        """What a store remembers of the sweep that last ran an arm."""
        remembered = {name: getattr(self, name) for name, flag in FLAGS.items() if flag.defines_arm}
        return remembered | {"data": self.data and str(self.data.absolute())}


FLAGS: dict[str, Flag] = {info.name: info.metadata["flag"] for info in fields(Options) if info.metadata}


def keyword_of(name: str) -> str:
    return (name in FLAGS and FLAGS[name].keyword) or name


def _check(name: str, value: Any, flag: Flag) -> None:
    for choice in value if isinstance(value, tuple) else [value]:
        if flag.choices and choice not in flag.choices:
            raise unknown(f"value of {name}:", str(choice), flag.choices)
    if flag.whole and not (isinstance(value, Integral) and flag.whole[0] <= int(value) <= flag.whole[1]):
        raise UserError(f"{name}={value!r} must be a whole number from {flag.whole[0]} to {flag.whole[1]:,}.")
    if flag.is_positive and not (isinstance(value, Real) and float(value) > 0):
        raise UserError(f"{name}={value!r} must be a number above 0.")


def _plain(value: Any) -> Any:
    """Paths, ranges and NumPy's values as the text, lists and numbers that a config holds."""
    if isinstance(value, PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def assignments(texts: list[str], flag: str, is_list: Callable[[str], bool] = lambda key: False) -> dict[str, str]:
    """`KEY=VALUE` arguments. The values of a repeated key are joined if it is a list. Otherwise the last counts."""
    found: dict[str, str] = {}
    for text in texts:
        if "=" not in text:
            raise UserError(f"{flag} {text} must have the form KEY=VALUE.")
        key, value = (part.strip() for part in text.split("=", 1))
        if found.get(key) and value and is_list(key):
            value = f"{found[key]},{value}"
        elif found.get(key, value) != value:
            print(f"Note: {flag} {key}={value} takes the place of {key}={found[key]}.", file=sys.stderr)
        found[key] = value
    return found


def as_value(text: str) -> Value:
    """Each config section converts text to its own types, so only `null` needs translating."""
    return None if text.strip() == "null" else text.strip()


def as_text(value: object) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
