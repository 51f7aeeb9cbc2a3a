"""Backbones, the model protocol, and one file per model. Importing a model registers it."""

from cbmcore.models import arcbm, cbm, cem, ecbm, hard, label_free, scbm, sparse, vanilla

__all__ = ["arcbm", "cbm", "cem", "ecbm", "hard", "label_free", "scbm", "sparse", "vanilla"]
