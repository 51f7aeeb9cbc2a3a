"""The commands that results quote: one that repeats a run, and one that does a sweep again."""

import shlex
from pathlib import Path
from typing import Any

from cbmcore.config.errors import without_credentials
from sweeps.engine.planning.options import Kept, Options, as_text, keyword_of
from sweeps.engine.planning.study_files import StudyFile


def repeat_command(file: StudyFile, options: Options, arm: str, seed: int, values: dict[str, Any]) -> str:
    """Return the command that trains one run again. It pins every key, which leaves no grid and no search."""
    keywords = {
        "preset": options.preset,
        "arm": arm,
        "data": options.arm_flags()["data"],
        "first_seed": seed,
        "seeds": 1,
    }
    return _command(file, keywords | {"out": str(Path("results") / "repeat"), "set": dict(sorted(values.items()))})


def sweep_command(file: StudyFile, options: Options, out: str, **more: Any) -> str:
    """The command that runs this sweep again, with any further options."""
    keywords = {}
    defaults = Options()
    kept = {*Options.marked(Kept.DEFINES_ARM), *Options.marked(Kept.REPEATED)}
    for name in Options.model_fields:
        if name in kept and getattr(options, name) != getattr(defaults, name):
            keywords[keyword_of(name)] = getattr(options, name)
    return _command(file, keywords | {"data": options.arm_flags()["data"], "out": out} | more)


def _command(file: StudyFile, keywords: dict[str, Any]) -> str:
    given = {name: value for name, value in keywords.items() if value is not None}
    if file.argument is None:
        return without_credentials(f"STUDY.run({', '.join(f'{name}={value!r}' for name, value in given.items())})")
    words = ["cbmsweep", "run", file.argument]
    for name, value in given.items():
        words += _flag(name.replace("_", "-"), value)
    return shlex.join(map(without_credentials, words))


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
