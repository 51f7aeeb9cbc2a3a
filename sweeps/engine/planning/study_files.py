"""Finding studies, and handling the code that comes with a user's own."""

import ast
import importlib
import inspect
import pkgutil
import shutil
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import sweeps
from cbmcore.base.errors import UserError, unknown
from sweeps.engine.planning.study import Study

_SHIPPED = Path(sweeps.__file__).resolve().parent


@dataclass(frozen=True)
class StudyFile:
    name: str
    study: Study
    path: Path | None = None
    """None for a study that ships with the package."""

    @cached_property
    def own_files(self) -> list[Path]:
        """The user's study file, and every module that it imported from its folder."""
        if self.path is None:
            return []
        folder = self.path.parent
        found = {
            Path(file).resolve()
            for name, module in list(sys.modules.items())
            if (file := getattr(module, "__dict__", {}).get("__file__"))
            and name.partition(".")[0] not in ("cbmcore", "sweeps", "analysis", "__main__")
            and Path(file).resolve()
            in (
                folder.joinpath(*name.split(".")).with_suffix(".py"),
                folder.joinpath(*name.split("."), "__init__.py"),
            )
        }
        return sorted(found | {self.path})

    def stage(self, folder: Path) -> None:
        """Copy those files for the workers. An edit during the sweep then can't reach a running job."""
        for file in self.own_files:
            target = folder / file.relative_to(self.path.parent if self.path else "")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)

    def code_of(self, definition: object) -> list[str]:
        """The code that a user's model, dataset, loss or metric may depend on, without comments or the study itself."""
        return sorted(_meaning(file) for file in {*self.own_files, Path(inspect.getfile(definition)).resolve()})  # type: ignore[arg-type]


def _meaning(file: Path) -> str:
    def is_study(node: ast.stmt) -> bool:
        text = ast.unparse(node)
        return text.startswith(("STUDY = ", "STUDY: ", "if __name__ == '__main__'", "from sweeps import"))

    module = ast.parse(file.read_bytes())
    return "\n".join(ast.unparse(node) for node in module.body[bool(ast.get_docstring(module)) :] if not is_study(node))


def shipped_studies() -> dict[str, Study]:
    modules = {
        info.name: importlib.import_module(f"sweeps.{info.name}") for info in pkgutil.iter_modules([str(_SHIPPED)])
    }
    return {name: module.STUDY for name, module in modules.items() if hasattr(module, "STUDY")}


def find_study(name_or_file: str) -> StudyFile:
    path = Path(name_or_file).resolve()
    if path.suffix != ".py" or path.parent == _SHIPPED:
        studies, name = shipped_studies(), path.stem if path.suffix == ".py" else name_or_file
        if name not in studies:
            raise unknown("study", name, studies)
        return StudyFile(name, studies[name])
    if not path.is_file():
        raise UserError(f"The study file {name_or_file} does not exist. `cbmsweep list` shows the built-in studies.")
    sys.path.insert(0, str(path.parent))
    module = importlib.import_module(path.stem) if "." not in path.stem else None
    if module is None or Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise UserError(
            f"Rename {path.name}: Python can't import it under that name, or has another module of that name."
        )
    if not isinstance(getattr(module, "STUDY", None), Study):
        raise UserError(f"{name_or_file} must define STUDY = Study(...).")
    return StudyFile(path.stem, module.STUDY, path)
