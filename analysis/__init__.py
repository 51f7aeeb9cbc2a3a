"""Tables, fits and figures from Parquet results. The names in `__all__` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from cbmcore.config.errors import ResultsError

if TYPE_CHECKING:
    from analysis.artefacts import figures, tables
    from analysis.results import Results, load
    from analysis.stats.decay import fit_decay
    from analysis.stats.efficiency import fit_efficiency

_HOMES = {
    "Results": "results",
    "figures": "artefacts",
    "fit_decay": "stats.decay",
    "fit_efficiency": "stats.efficiency",
    "load": "results",
    "tables": "artefacts",
}
__all__ = ["Results", "ResultsError", "figures", "fit_decay", "fit_efficiency", "load", "tables"]


def __getattr__(name: str) -> object:
    # On first use, so that `cbmsweep status` doesn't wait for pandas.
    if name not in _HOMES:
        raise AttributeError(f"module 'analysis' has no attribute '{name}'")
    return getattr(import_module(f"analysis.{_HOMES[name]}"), name)
