"""What a function or class depends on, where there is no file to read, as in a notebook."""

import dis
import inspect
import sys
import sysconfig
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from cbmcore.config.digests import digest
from sweeps.engine.planning.source_text import OUR_PACKAGES, LocalModules


def _is_library(module_name: str) -> bool:
    if module_name.partition(".")[0] in (*OUR_PACKAGES, *sys.stdlib_module_names):
        return module_name != "__main__"
    file = getattr(sys.modules.get(module_name), "__file__", None)
    installed = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    return module_name != "__main__" and (file is None or file.startswith(installed) or "site-packages" in file)


class Closure:
    """Describes a definition and all that it refers to as plain data, which holds no address and no line number."""

    def __init__(self, root: object, modules: LocalModules) -> None:
        self._root_module = root.__module__
        self._modules = modules
        self._seen: dict[int, object] = {}

    def describe(self, value: Any) -> object:
        if isinstance(value, str | bytes | int | float | complex | Path | range | slice | None):
            return repr(value)
        if isinstance(value, torch.Tensor):
            return digest(value.detach().cpu().double().numpy())
        if isinstance(value, np.ndarray):
            return self.describe(value.tolist()) if value.dtype == object else digest(value)
        if isinstance(value, ModuleType):
            return value.__name__ if _is_library(value.__name__) else self._meaning(Path(value.__file__ or ""))
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, [self.describe(constant) for constant in value.co_consts]]
        if isinstance(value, set | frozenset):
            return sorted(str(self.describe(item)) for item in value)
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if id(value) in self._seen:
            return "as above"
        self._seen[id(value)] = value
        return self._describe_object(value)

    def _meaning(self, file: Path) -> str:
        return "\n".join(self._modules.meanings(file.resolve()))

    def _describe_object(self, value: Any) -> object:
        if isinstance(value, Mapping):
            return [self.describe(item) for item in value.items()]
        if isinstance(value, FunctionType | type):
            if value.__module__ != self._root_module and _is_library(value.__module__):
                return [f"{value.__module__}.{value.__qualname__}", self.describe(getattr(value, "__wrapped__", None))]
            return self._function(value) if isinstance(value, FunctionType) else self._class(value)
        if isinstance(value, MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod):
            return self.describe(value.__func__)
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if inspect.isroutine(value) and not hasattr(value, "__dict__"):
            return getattr(value, "__name__", "")
        try:  # Any other object is what pickle would rebuild it from.
            recipe = value.__reduce_ex__(2)
        except TypeError:
            return type(value).__qualname__
        steps = [recipe] if isinstance(recipe, str) else [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]
        return self.describe(steps)

    def _function(self, function: FunctionType) -> object:
        names = sorted(_names_in(function.__code__, "LOAD_GLOBAL", "LOAD_NAME") & function.__globals__.keys())
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        used = [function.__globals__[name] for name in names]
        imported = {
            file for name in _names_in(function.__code__, "IMPORT_NAME") for file in self._modules.files_of(name)
        }
        used += sorted(map(self._meaning, imported))
        return self.describe([function.__code__, function.__defaults__, function.__kwdefaults__, cells, used])

    def _class(self, kind: type) -> object:
        """Describe a class. A config's keys count with their defaults, and pydantic's own attributes don't count."""
        attributes = [
            (name, value)
            for name, value in sorted(vars(kind).items())
            if isinstance(value, FunctionType) or not (name.startswith(("__", "_abc_")) or name == "model_config")
        ]
        keys = [
            (name, info.default)
            for name, info in getattr(kind, "model_fields", {}).items()
            if name in kind.__annotations__
        ]
        return self.describe([kind.__bases__, attributes, keys])


def _names_in(code: CodeType, *operations: str) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    return names.union(*(_names_in(inner, *operations) for inner in code.co_consts if isinstance(inner, CodeType)))
