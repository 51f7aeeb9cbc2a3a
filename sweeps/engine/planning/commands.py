"""The commands that results quote: one that repeats a run, and one that retrains a study's outdated runs."""

import shlex
from pathlib import Path
from typing import Any

from analysis.store.folder import without_credentials
from sweeps.engine.planning.options import Options, as_text
from sweeps.engine.planning.study_files import StudyFile

_REPEATED = (
    "arms",
    "seeds",
    "first_seed",
    "samples",
    "objective",
    "sampler",
    "prune",
    "pinned",
    "grid",
    "workers",
    "keep",
)
_RENAMED = {"arms": "arm", "pinned": "set"}


def repeat_command(file: StudyFile, preset: str, arm: str, data: str | None, seed: int, values: dict[str, Any]) -> str:
    """Pinning every key leaves no grid and no search, so this gives the one run again."""
    keywords = {"preset": preset, "arm": arm, "data": data, "first_seed": seed, "seeds": 1}
    return _command(file, keywords | {"out": str(Path("results") / "repeat"), "set": dict(sorted(values.items()))})


def redo_command(file: StudyFile, preset: str, options: Options, out: str) -> str:
    """The sweep's own command, with `--redo-outdated`."""
    keywords = {
        "preset": preset,
        "data": options.data and str(options.data.absolute()),
        "out": without_credentials(out),
    }
    for name in _REPEATED:
        if getattr(options, name) != getattr(Options(), name):
            keywords[_RENAMED.get(name, name)] = getattr(options, name)
    return _command(file, keywords | {"redo_outdated": True})


def _command(file: StudyFile, keywords: dict[str, Any]) -> str:
    given = {name: value for name, value in keywords.items() if value is not None}
    if file.argument is None:
        return f"STUDY.run({', '.join(f'{name}={value!r}' for name, value in given.items())})"
    words = ["cbmsweep", "run", file.argument]
    for name, value in given.items():
        words += _flag(name.replace("_", "-"), value)
    return shlex.join(words)


def _flag(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, dict):
        texts = [f"{key}={_listed(inner)}" for key, inner in value.items()]
    else:
        texts = list(value) if isinstance(value, tuple) else [str(value)]
    return [word for text in texts for word in (f"--{name}", text)]


def _listed(value: Any) -> str:
    return ",".join(map(as_text, value)) if isinstance(value, list | tuple) else as_text(value)
