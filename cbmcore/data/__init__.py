"""One dataset type, and one file per source. Importing a source registers it."""

from cbmcore.data import awa2, celeba, cifar10, cub, lad, mpi3d, shapes3d, spiral, table, toy_birds, toy_shapes

__all__ = [
    "awa2",
    "celeba",
    "cifar10",
    "cub",
    "lad",
    "mpi3d",
    "shapes3d",
    "spiral",
    "table",
    "toy_birds",
    "toy_shapes",
]
