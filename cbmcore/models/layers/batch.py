"""The true values of some samples, and an expert's corrections, as every model takes them."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """The ground truth of B samples, with their concepts laid out in the model's D columns."""

    concepts: Tensor
    """[B, D], 0 where unknown."""
    known: Tensor
    """[B, D] bool."""
    target: Tensor
    """[B] class indices, or the standardised continuous target."""


class Correction(NamedTuple):
    """What an expert has said of B samples."""

    values: Tensor
    """[B, D] encoded like `Batch.concepts`."""
    mask: Tensor
    """[B, D] the columns that are corrected."""
