"""The copy of a study's files and of its environment's versions, in `OUT/studies/`.

A copy's folder is named after its content, so an edit never replaces the files that earlier runs came from.
"""

import platform
from importlib.metadata import distributions
from pathlib import Path

from cbmcore.config.digests import bytes_digest, digest
from cbmcore.store.folder import Folder
from cbmcore.store.record import record_stem
from sweeps.engine.planning.job import evaluation_of
from sweeps.engine.planning.plan import Plan

STUDY_NAME_FILE = "study.txt"
"""It holds the name of the study's own file, if it has one."""
_ENVIRONMENT_FILE = "requirements.txt"
_SMALL_INPUTS = ("order", "phrases")
"""The `model.*` keys that name a short text file. Weights and data aren't copied."""


def copied_name(path: str) -> str:
    """Return where a copy keeps a file that a config names."""
    return f"files/{digest(path)[:8]}-{Path(path).name}"


def copy_study(plan: Plan, store: Folder, has_work: bool) -> str:
    """Write the copy, unless the store has it, and return its folder."""
    files = {name: source.read_bytes() for name, source in _sources(plan).items()}
    if plan.file.path:
        files[STUDY_NAME_FILE] = plan.file.path.name.encode()
    content = digest({name: bytes_digest(data) for name, data in files.items()})
    folder = f"studies/{record_stem(plan.file.name).replace('%', '_')}-{content[:8]}"
    for name, data in files.items():
        if not store.exists(f"{folder}/{name}"):
            store.write(f"{folder}/{name}", data)
    if has_work or not store.exists(f"{folder}/{_ENVIRONMENT_FILE}"):
        store.write(f"{folder}/{_ENVIRONMENT_FILE}", _environment().encode())
    return folder


def _sources(plan: Plan) -> dict[str, Path]:
    code = plan.configs.code
    own_files = code.files if plan.file.path or plan.file.from_python else []
    sources = {source.relative_to(code.folder).as_posix(): source for source in own_files}
    for point in (*plan.points, *plan.previews):
        for setup in plan.configs.checked[point].corners:
            named = [path.absolute() for key, path in setup.config.model.paths().items() if key in _SMALL_INPUTS]
            sources |= {copied_name(str(path)): path for path in named}
        if point.values.get("eval.costs"):
            costs = evaluation_of(point.values).costs
            sources[copied_name(costs)] = Path(costs)
    return sources


def _environment() -> str:
    """List every installed package with its version, as pip reads such a list."""
    metadata = (found.metadata for found in distributions())
    packages = {f"{facts['Name']}=={facts['Version']}" for facts in metadata}
    heading = f"# Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return "\n".join([heading, *sorted(packages, key=str.casefold), ""])
