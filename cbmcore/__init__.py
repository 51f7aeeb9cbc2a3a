"""Concept bottleneck models, their data and their metrics. The names in `__all__` are the public interface."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise ImportError(
        "cbmsweep doesn't run on Windows itself. Install it in WSL: run `wsl --install`, and clone it there."
    )

__version__ = "0.2.0"

if TYPE_CHECKING:
    from cbmcore.api import *  # noqa: F403

__all__ = [  # noqa: F405, RUF022
    "Batch", "ConceptModel", "Correction", "DataSource", "Dataset", "ImageFiles", "ModelConfig", "Observed",
    "Prediction", "Predictor", "Problem", "Situation", "Step", "Texts", "UserError", "Variable", "Vectors",
    "describe", "evaluate", "export", "load", "open_run", "rank", "train",
    "register_backbone", "register_dataset", "register_loss", "register_metric", "register_model", "register_policy",
]  # fmt: skip


def __getattr__(name: str) -> object:
    # On first use, so that commands that need no torch start at once.
    if name not in __all__:
        raise AttributeError(f"module 'cbmcore' has no attribute '{name}'")
    return getattr(import_module("cbmcore.api"), name)
