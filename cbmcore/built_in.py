"""The registries, filled with every built-in dataset and model. Importing a module is what registers it."""

import pkgutil
from importlib import import_module

import cbmcore.data.tables.source
import cbmcore.models.evidence.model
import cbmcore.models.minimal
import cbmcore.models.probe  # noqa: F401
from cbmcore.data import sources
from cbmcore.data.source import SOURCES
from cbmcore.models import baselines
from cbmcore.models.protocol import MODELS

__all__ = ["MODELS", "SOURCES"]

for _package in (sources, baselines):
    for _module in pkgutil.iter_modules(_package.__path__):
        import_module(f"{_package.__name__}.{_module.name}")
