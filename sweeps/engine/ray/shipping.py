"""Getting the user's code to the workers. It is copied at the start, so an edit during the sweep can't reach them."""

import pickle
import shutil
from contextlib import suppress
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
    """Pickle every definition that the user has registered. Those from a notebook's cells or a script go by value.

    One that can't be pickled is an error only if the study names it, so that an abandoned cell blocks nothing.
    """
    from ray import cloudpickle

    pickled = {}
    for what, registry in REGISTRIES.items():
        for name, entry in registry.own_entries().items():
            try:
                pickled[what, name] = cloudpickle.dumps(entry)
            except (pickle.PicklingError, TypeError) as error:
                if name in study_text:
                    raise UserError(
                        f"Your {what} '{name}' refers to something that can't be sent to a worker ({error}). "
                        "Create that inside the function, or move the definition to a module."
                    ) from None
    return pickle.dumps(pickled)


def register_shipped(loader: str) -> None:
    """Register the user's definitions in a worker, from the file that its own driver wrote."""
    import cbmcore.api  # noqa: F401  Creates the registries.

    pickled = pickle.loads(Path(loader).with_suffix(".pickle").read_bytes())
    for (what, name), entry in pickled.items():
        with suppress(ImportError):  # Its module isn't on this node. A run that uses it will say that it is unknown.
            REGISTRIES[what].entries[name] = pickle.loads(entry)
