"""Getting the user's code to the workers. It is copied at the start, so an edit during the sweep can't reach them."""

import pickle
import shutil
from pathlib import Path

from cbmcore.config.errors import UserError
from cbmcore.config.registry import REGISTRIES
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.own_code import OwnCode
from sweeps.engine.planning.study_files import DEFINITIONS_MODULE, StudyFile

_LOADER = f"from {__name__} import register_shipped\n\nregister_shipped(__file__)\n"


def stage(file: StudyFile, options: Options, folder: Path) -> None:
    """Fill a folder that will be on the workers' import path."""
    if file.path or file.from_python:
        code = OwnCode(file.path)
        for source in code.files:
            target = folder / source.relative_to(code.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    if file.from_python:
        loader = folder / DEFINITIONS_MODULE / "__init__.py"
        loader.parent.mkdir()
        loader.write_text(_LOADER)
        loader.with_suffix(".pickle").write_bytes(_pickled_definitions(f"{file.study!r} {options!r}"))


def _pickled_definitions(study_text: str) -> bytes:
    """The user's definitions that the study names. Those from a notebook's cells or a script go by value."""
    from ray import cloudpickle

    named = {}
    for what, registry in REGISTRIES.items():
        named[what] = {name: entry for name, entry in registry.own_entries().items() if name in study_text}
    try:
        return cloudpickle.dumps(named)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"Your model, dataset, loss or metric refers to something that can't be sent to a worker ({error}). "
            "Create that inside the function, or move the definition to a module."
        ) from None


def register_shipped(loader: str) -> None:
    """Runs in a worker, on what its own driver wrote."""
    import cbmcore.api  # noqa: F401  Creates the registries.

    for what, entries in pickle.loads(Path(loader).with_suffix(".pickle").read_bytes()).items():
        REGISTRIES[what].entries |= entries
