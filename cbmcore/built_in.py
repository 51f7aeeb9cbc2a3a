"""The registries, filled with every built-in dataset and model. Importing a module is what registers it."""

from importlib import import_module

from cbmcore.data.source import SOURCES
from cbmcore.models.protocol import MODELS

__all__ = ["MODELS", "SOURCES"]

_MODULES = {
    "data.sources": "cub celeba lad awa2 cifar10 shapes3d mpi3d spiral toy_birds toy_shapes",
    "data.table": "source",
    "models": "cbm",
    "models.baselines": "vanilla hard cem ecbm arcbm scbm label_free sparse",
}
for _package, _names in _MODULES.items():
    for _name in _names.split():
        import_module(f"cbmcore.{_package}.{_name}")
