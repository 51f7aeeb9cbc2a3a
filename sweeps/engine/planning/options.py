"""The options of `run`. The flags, the keywords of `Study.run` and what a store remembers all follow from them."""

import sys
from collections.abc import Callable, Mapping
from enum import Enum, auto
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from cbmcore.config.errors import UserError, unknown, without_credentials
from cbmcore.config.ranges import Value

_KEYWORDS = {"pinned": "set", "arms": "arm"}


class Kept(Enum):
    """Annotates an option that outlasts one command."""

    DEFINES_ARM = auto()
    """It decides which runs an arm has, so the store remembers it while other arms are run."""
    REPEATED = auto()
    """A command that does the sweep again needs it, though it doesn't define an arm."""


class Options(BaseModel):
    """What is asked of one sweep. Each docstring is a flag's help."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)

    data: Annotated[Path | None, Kept.REPEATED] = None
    """The dataset's folder, your table, or its .yaml description."""
    out: str | None = None
    """A folder, or an S3 or GCS URI. [default: results/STUDY]"""
    preset: Annotated[Literal["smoke", "quick", "paper", "staged"] | None, Kept.DEFINES_ARM] = None
    """The study's size: smoke, quick or paper; for mcbm_cub, also staged. [default: paper with GPUs, else quick]"""
    seeds: Annotated[int | None, Kept.DEFINES_ARM] = Field(None, ge=1, le=10_000)
    """How many seeds each reported config is trained with."""
    first_seed: Annotated[int, Kept.DEFINES_ARM] = Field(0, ge=0, le=2**31)
    """The first replicate's seed."""
    samples: Annotated[int | None, Kept.DEFINES_ARM] = Field(None, ge=1)
    """How many configs each search tries."""
    pinned: Annotated[dict[str, Any], Kept.DEFINES_ARM] = {}
    """Set a config key in every arm that has it."""
    grid: Annotated[dict[str, Any], Kept.DEFINES_ARM] = {}
    """Train and report each of these values of a key."""
    arms: Annotated[tuple[str, ...], Kept.REPEATED] = ()
    """Run only this arm of the study; in the benchmark, also a task or a model."""
    objective: Annotated[tuple[str, ...], Kept.DEFINES_ARM] = ()
    """A validation metric to search on; twice for a Pareto front."""
    sampler: Annotated[Literal["tpe", "random"], Kept.DEFINES_ARM] = "tpe"
    """How a search proposes configs: tpe or random."""
    prune: Annotated[bool, Kept.DEFINES_ARM] = True
    """Stop poor search trials early."""
    workers: Annotated[NonNegativeInt, Kept.REPEATED] = 0
    """Share each run between this many Ray Train workers."""
    cpus: PositiveInt = 1
    """CPUs per run, or per Ray Train worker."""
    runs_per_gpu: int = Field(4, ge=1, le=100)
    """How many small runs share a GPU."""
    pack: int = Field(16, ge=1, le=1024)
    """Train at most this many small runs as one; 1 turns that off."""
    address: str | None = None
    """HOST:PORT of a Ray head, or `local` to ignore a running one."""
    dashboard: bool = False
    """Start Ray's dashboard and write TensorBoard's files."""
    dry_run: bool = False
    """Print the plan and stop."""
    rehearse: bool = False
    """Try each model and backbone for a few steps, up to the report. Store nothing."""
    debug: bool = False
    """Do one run in this process, where a breakpoint works: a failed one, or else the first. Store nothing."""
    retry: bool = False
    """Run failed runs again."""
    redo_outdated: bool = False
    """Train again the runs that a correction to cbmsweep has outdated."""
    overwrite: bool = False
    """Use a folder whose status.json or optuna.log cbmsweep didn't write."""
    keep: Annotated[Literal["replicates", "all", "none"], Kept.REPEATED] = "replicates"
    """Whose final weights to keep: replicates, all or none."""
    checkpoint_seconds: float | None = None
    """Seconds between a run's checkpoints. [default: 60 or more, by their size]"""
    max_hours: float | None = Field(None, gt=0)
    """Stop after this long. The sweep can be resumed."""
    max_failures: NonNegativeInt = 5
    """Stop after this many failed runs in a row; 0 never stops."""
    run_timeout: PositiveFloat = 7200
    """Fail a run that makes no progress for this many seconds."""
    node_timeout: PositiveFloat = 1200
    """Give up if the cluster has no node for any run for this many seconds."""
    cluster_gpus: int | None = Field(None, ge=0, le=100_000)
    """The GPUs that an autoscaling cluster can reach, as on Kubernetes."""
    cluster_cpus: int | None = Field(None, ge=1, le=1_000_000)
    """The CPUs that such a cluster can reach. [default: enough for its GPUs]"""
    log: tuple[Literal["mlflow", "wandb"], ...] = ()
    """Also log every run to mlflow or wandb."""
    callbacks: tuple[Any, ...] = Field((), repr=False)
    """Ray Tune callbacks, which only Python can give."""

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{keyword_of(str(first['loc'][0]))}={first['input']!r}: {first['msg']}.") from None
        in_both = self.pinned.keys() & self.grid.keys()
        if in_both:
            raise UserError(f"{min(in_both)} is in both --set and --grid. Use one of them.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Accept what a user may type in Python: one name for a list of them, paths, ranges and NumPy's values."""
        names = {keyword_of(name): name for name in cls.model_fields}
        values: dict[str, Any] = {}
        for keyword, given in keywords.items():
            if keyword not in names:
                raise unknown("option", keyword, names)
            name = names[keyword]
            if given is None:
                continue
            if isinstance(cls.model_fields[name].default, tuple):
                values[name] = (given,) if isinstance(given, str) else tuple(given)
            else:
                values[name] = Path(given).expanduser() if name == "data" else plain_value(given)
        return cls(**values)

    @classmethod
    def marked(cls, mark: Kept) -> list[str]:
        """Return the names of the options that have this annotation."""
        return [name for name, info in cls.model_fields.items() if mark in info.metadata]

    def changed(self, **changes: Any) -> Self:
        """Return a checked copy with some options changed."""
        return type(self)(**dict(self) | changes)

    @property
    def is_watched(self) -> bool:
        """Whether anything follows Tune's trials."""
        return bool(self.dashboard or self.log or self.callbacks)

    def arm_flags(self) -> dict[str, Any]:
        """Return what a store remembers of the sweep that last ran an arm."""
        remembered = {name: getattr(self, name) for name in self.marked(Kept.DEFINES_ARM)}
        for name in ("pinned", "grid"):
            remembered[name] = {key: _without_credentials(value) for key, value in remembered[name].items()}
        return remembered | {"data": self.data and str(self.data.absolute())}


def keyword_of(name: str) -> str:
    """Return an option's name as a keyword of `Study.run`, which is also its flag's."""
    return _KEYWORDS.get(name, name)


def _without_credentials(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_credentials(item) for item in value]
    return without_credentials(value) if isinstance(value, str) else value


def plain_value(value: Any) -> Any:
    """Convert paths, ranges and NumPy's values to the text, lists and numbers that a config holds."""
    if isinstance(value, PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {key: plain_value(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain_value(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def assignments(texts: list[str], flag: str, is_list: Callable[[str], bool] = lambda key: False) -> dict[str, str]:
    """Parse `KEY=VALUE` arguments.

    A repeated key's values are joined if it is a list, and otherwise the last counts.
    """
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
    """Convert a flag's text to a config value. Each section converts text itself, so only `null` needs translating."""
    return None if text.strip() == "null" else text.strip()


def as_text(value: object) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
