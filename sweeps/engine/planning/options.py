"""What the flags, or the keywords of `Study.run`, ask of a sweep."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from cbmcore.base.errors import UserError, unknown
from cbmcore.base.ranges import Value
from sweeps.engine.planning.study import PRESETS

SAMPLERS = ("tpe", "random")
LOGGERS = ("mlflow", "wandb")
KEEP = ("replicates", "all", "none")
LIST_KEYS = (
    "data.ignore", "data.binary", "data.categorical", "data.continuous", "data.nuisances", "data.unrelated",
    "data.concepts", "eval.metrics", "eval.policies",
)  # fmt: skip
_LIMITS = {
    "seeds": (1, 10_000),
    "first_seed": (0, 2**31),
    "samples": (1, 2**31),
    "workers": (0, 2**31),
    "cpus": (1, 2**31),
    "runs_per_gpu": (1, 100),
    "max_failures": (0, 2**31),
    "cluster_gpus": (0, 100_000),
    "cluster_cpus": (1, 1_000_000),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    data: Path | None = None
    out: str | None = None
    preset: str | None = None
    seeds: int | None = None
    first_seed: int = 0
    samples: int | None = None
    pinned: dict[str, Value] = field(default_factory=dict)
    grid: dict[str, list[Value]] = field(default_factory=dict)
    arms: tuple[str, ...] = ()
    objective: tuple[str, ...] = ()
    sampler: str = "tpe"
    prune: bool = True
    workers: int = 0
    cpus: int = 1
    runs_per_gpu: int = 4
    address: str | None = None
    dashboard: bool = False
    dry_run: bool = False
    rehearse: bool = False
    retry: bool = False
    redo_outdated: bool = False
    keep: str = "replicates"
    checkpoint_seconds: float | None = None
    max_hours: float | None = None
    max_failures: int = 5
    run_timeout: float | None = None
    node_timeout: float = 1200
    cluster_gpus: int | None = None
    cluster_cpus: int | None = None
    log: tuple[str, ...] = ()
    callbacks: tuple[Any, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for name, valid in (("preset", PRESETS), ("sampler", SAMPLERS), ("keep", KEEP)):
            value = getattr(self, name)
            if value is not None and value not in valid:
                raise unknown(f"value of {name}:", str(value), valid)
        for name, (low, high) in _LIMITS.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and low <= int(value) <= high):
                raise UserError(f"{name}={value!r} must be a whole number from {low} to {high:,}.")
        for name in ("max_hours", "run_timeout", "node_timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and float(value) > 0):
                raise UserError(f"{name}={value!r} must be a number above 0.")
        for logger in self.log:
            if logger not in LOGGERS:
                raise unknown("value of log:", logger, LOGGERS)
        if both := self.pinned.keys() & self.grid.keys():
            raise UserError(f"{min(both)} is in both --set and --grid. Use one of them.")


def assignments(texts: list[str], flag: str, joined: Collection[str] = ()) -> dict[str, str]:
    """`KEY=VALUE` arguments. If a key is repeated, its values are joined by commas or else the last one counts."""
    found: dict[str, str] = {}
    for text in texts:
        if "=" not in text:
            raise UserError(f"{flag} {text} must have the form KEY=VALUE.")
        key, value = (part.strip() for part in text.split("=", 1))
        if key in joined and found.get(key) and value:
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
