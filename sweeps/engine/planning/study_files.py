"""Finding a study by its name or file, or the place that a `Study` object came from."""

import ast
import importlib
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path

from cbmcore.config.errors import UserError, unknown
from sweeps.engine.planning.source_text import is_main_guard
from sweeps.engine.planning.study import StudyDescription

_SHIPPED = Path(__file__).resolve().parents[2]
DEFINITIONS_MODULE = "_cbmsweep_definitions"


@dataclass(frozen=True)
class StudyFile:
    """A study, with the file that it came from."""

    name: str
    study: StudyDescription
    path: Path | None = None
    """The user's file that defines `STUDY`, if there is one that workers can import."""
    argument: str | None = None
    """What `cbmsweep run` calls it. None for a study that exists only in this process."""
    from_python: bool = False
    """Whether this process may hold definitions that no file gives the workers, as a notebook's cells do."""

    @property
    def modules(self) -> list[str]:
        """What a worker imports to get the user's definitions."""
        return ([self.path.stem] if self.path else []) + ([DEFINITIONS_MODULE] if self.from_python else [])


def shipped_studies() -> dict[str, StudyDescription]:
    names = [info.name for info in pkgutil.iter_modules([str(_SHIPPED)]) if not info.ispkg]
    modules = {name: importlib.import_module(f"sweeps.{name}") for name in names}
    return {name: module.STUDY for name, module in modules.items() if hasattr(module, "STUDY")}


def find_study(name_or_file: str) -> StudyFile:
    path = Path(name_or_file).resolve()
    if path.suffix != ".py" or path.parent == _SHIPPED:
        studies = shipped_studies()
        name = path.stem if path.suffix == ".py" else name_or_file
        if name not in studies:
            raise unknown("study", name, studies)
        return StudyFile(name, studies[name], argument=name)
    if not path.is_file():
        raise UserError(f"The study file {name_or_file} does not exist. `cbmsweep list` shows the built-in studies.")
    sys.path.insert(0, str(path.parent))
    module = importlib.import_module(path.stem) if "." not in path.stem else None
    if module is None or Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise UserError(
            f"Rename {path.name}: Python can't import it under that name, or has another module of that name."
        )
    if not isinstance(getattr(module, "STUDY", None), StudyDescription):
        raise UserError(f"{name_or_file} must define STUDY = Study(...).")
    return StudyFile(module.STUDY.name or path.stem, module.STUDY, path, str(path))


def origin_of(study: StudyDescription) -> StudyFile:
    """Find the file that a study came from, so that `STUDY.run` gives the same ids as `cbmsweep run FILE`."""
    for name, module in list(sys.modules.items()):
        variables = getattr(module, "__dict__", {})
        if variables.get("STUDY") is not study or not variables.get("__file__"):
            continue
        path = Path(variables["__file__"]).resolve()
        if path.parent == _SHIPPED or (name in (path.stem, "__main__") and _is_study_file(path)):
            found = find_study(str(path))
            return StudyFile(found.name, study, found.path, found.argument, from_python=True)
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    is_script = script.suffix == ".py" and script.stem != "__main__"
    return StudyFile(study.name or (script.stem if is_script else "notebook"), study, from_python=True)


def _is_study_file(path: Path) -> bool:
    """Whether importing the file defines the whole study and starts nothing."""
    if path.suffix != ".py" or "." in path.stem or not path.is_file():
        return False
    body = ast.parse(path.read_bytes()).body
    guarded = [node for statement in body if is_main_guard(statement) for node in ast.walk(statement)]
    outside = [statement for statement in body if not is_main_guard(statement)]
    names_read = {node.id for statement in outside for node in ast.walk(statement) if isinstance(node, ast.Name)}

    def changes_definitions(node: ast.AST) -> bool:
        is_assigned = isinstance(getattr(node, "ctx", None), ast.Store)
        is_own_variable = isinstance(node, ast.Name) and node.id not in names_read
        return isinstance(node, ast.FunctionDef | ast.ClassDef) or (is_assigned and not is_own_variable)

    def may_start_it(statement: ast.stmt) -> bool:
        return any(isinstance(node, ast.Attribute) and node.attr == "run" for node in ast.walk(statement))

    defines_it = any(ast.unparse(statement).startswith(("STUDY = ", "STUDY: ")) for statement in outside)
    return defines_it and not any(map(may_start_it, outside)) and not any(map(changes_definitions, guarded))
