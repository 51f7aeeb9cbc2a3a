"""What the command line asks of a sweep."""

from dataclasses import dataclass, field
from pathlib import Path

from cbmcore.base.errors import UserError
from cbmcore.base.ranges import Value


@dataclass(frozen=True)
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
    retry: bool = False
    keep: str = "replicates"
    checkpoint_seconds: float = 60


def assignments(texts: list[str], flag: str) -> dict[str, str]:
    """`KEY=VALUE` arguments."""
    for text in texts:
        if "=" not in text:
            raise UserError(f"{flag} {text} must have the form KEY=VALUE.")
    return {key.strip(): value.strip() for key, value in (text.split("=", 1) for text in texts)}


def as_value(text: str) -> Value:
    """Each config section converts text to its own types, so only `null` needs translating."""
    return None if text.strip() == "null" else text.strip()


def as_text(value: object) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
