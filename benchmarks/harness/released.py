"""The last release, as the other side of a comparison. It is unpacked from this repository's history."""

import subprocess
import sys
import tomllib
from pathlib import Path

from benchmarks.harness.measuring import process

COMMIT = "e3e884e"
ROOT = Path(__file__).parents[2]


def sides(scratch: Path) -> dict[str, Path]:
    """The folder of each side's code."""
    released = scratch / COMMIT
    released.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
    found = {COMMIT: released, "now": ROOT}
    for folder in found.values():
        process(
            sys.executable, "-m", "compileall", "-q", *(folder / name for name in ("cbmcore", "sweeps", "analysis"))
        )
    return found


def python_of(folder: Path, *settings: str) -> list[object]:
    """A Python that imports that side's packages. It starts in their folder, where Ray's workers look first."""
    return ["env", "-C", folder, f"PYTHONPATH={folder}", *settings, sys.executable, "-P"]


def cbmsweep_of(folder: Path, *settings: str) -> list[object]:
    """That side's `cbmsweep` command."""
    entry_point = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["scripts"]["cbmsweep"]
    module, function = entry_point.split(":")
    return [*python_of(folder, *settings), "-c", f"from {module} import {function}; {function}()"]
