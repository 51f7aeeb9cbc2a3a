"""Keys of the user's own code, so that results go out of date when it changes.

With a study file, a key covers that file and the modules of its folder that the definition may use. A notebook
or a script has no such boundary, so there a key covers the definition and all that it refers to.
"""

import sys
from functools import cached_property
from pathlib import Path

from cbmcore.config.digests import digest
from cbmcore.config.registry import is_builtin
from cbmcore.models.encoders.own_backbones import BACKBONES
from cbmcore.models.protocol import LOSSES
from cbmcore.training.config import RunConfig
from sweeps.engine.planning.closure import Closure
from sweeps.engine.planning.source_text import OUR_PACKAGES, LocalModules


class OwnCode:
    """The user's files, and a key of the code behind each of their definitions."""

    def __init__(self, study_file: Path | None) -> None:
        self._study_file = study_file
        self._keys: dict[object, str] = {}
        script = getattr(sys.modules["__main__"], "__file__", None)
        self.folder = Path(study_file or script or "notebook").resolve().parent
        self._modules = LocalModules(self.folder)

    @cached_property
    def files(self) -> list[Path]:
        """The study file, and every module of its folder that was imported or may yet be."""
        found = {self._study_file} if self._study_file else set()
        names_here = {entry.name.removesuffix(".py") for entry in self.folder.iterdir()}
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            package = name.partition(".")[0]
            if file and package in names_here and package not in (*OUR_PACKAGES, "__main__"):
                place = self.folder.joinpath(*name.split("."))
                if Path(file).resolve() in (place.with_suffix(".py"), place / "__init__.py"):
                    found.add(Path(file).resolve())
        return sorted(self._modules.reached_from(found))

    def key_of(self, definition: object) -> str:
        """Hash the code behind a model, backbone, dataset, loss, metric or policy.

        A built-in one gives an empty key.
        """
        if definition not in self._keys:
            self._keys[definition] = "" if is_builtin(definition) else digest(self._content(definition))
        return self._keys[definition]

    def key_of_config(self, config: RunConfig) -> str:
        used: list[object] = [type(config.data), config.model_type]
        if config.backbone.family == "own":
            used.append(BACKBONES[config.backbone.name].make)
        if config.model.extra_loss:
            used.append(LOSSES[config.model.extra_loss])
        return "".join(sorted({self.key_of(definition) for definition in used}))

    def _content(self, definition: object) -> object:
        file = _file_of(definition)
        if self._study_file and file:
            return self._modules.meanings(file, self._study_file)
        return Closure(definition, self._modules).describe(definition)


def _file_of(definition: object) -> Path | None:
    module = sys.modules.get(definition.__module__)
    file = None if definition.__module__ == "__main__" else getattr(module, "__file__", None)
    return Path(file).resolve() if file else None
