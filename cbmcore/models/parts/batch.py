"""The true values of some samples, as every loss and metric takes them."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """The truth about B samples, with their concepts laid out in the model's D columns."""

    concepts: Tensor
    """[B, D], 0 where unknown."""
    known: Tensor
    """[B, D] bool."""
    target: Tensor
    """[B] class indices, or the standardised continuous target."""
