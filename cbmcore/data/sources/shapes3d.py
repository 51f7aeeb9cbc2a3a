"""Shapes3D (Burgess and Kim, 2018), filtered as in the Minimal CBM paper."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cbmcore.config.digests import digest
from cbmcore.data.dataset import Dataset
from cbmcore.data.files import damaged, locate
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.sources.download import download
from cbmcore.data.sources.factors import Factor, lookup_dataset, pick_rows
from cbmcore.runtime.arrays import Array

URL = "https://storage.googleapis.com/3d-shapes/3dshapes.h5"
FACTORS = (
    Factor("floor_hue", 10, "task nuisance"),
    Factor("wall_hue", 10, "task nuisance"),
    Factor("object_hue", 10, "concept"),
    Factor("scale", 8, "concept"),
    Factor("shape", 4, "target"),
    Factor("orientation", 15, "unrelated nuisance"),
)


@register_dataset("shapes3d")
class Shapes3D(DataSource):
    """The dataset `shapes3d`: rendered shapes in a coloured room."""

    def origin(self) -> str:
        return "3D Shapes (Burgess and Kim, 2018)."

    def read(self, path: Path | None) -> Dataset:
        import h5py

        path = path or download("shapes3d", URL, unpack=False)
        file = path if path.is_file() else locate(path, "3dshapes.h5", source=URL)
        try:
            with h5py.File(file) as h5:
                labels = h5["labels"][:]
                shape = h5["images"].shape
                sample = h5["images"][:: max(1, len(labels) // 16)]
        except (OSError, KeyError) as error:
            raise damaged(file, str(error)) from None
        if labels.shape != (shape[0], len(FACTORS)) or shape[1:] != (64, 64, 3):
            raise damaged(file, f"its images are {shape} and its labels {labels.shape}")
        # The file holds factor values, such as hues from 0 to 0.9, not indices.
        values = np.stack([np.unique(column, return_inverse=True)[1] for column in labels.T], axis=1)
        sizes = (values.max(0) + 1).tolist()
        factors = tuple(Factor(f.name, size, f.role) for f, size in zip(FACTORS, sizes, strict=True))

        def read(rows: Array) -> Iterator[Array]:
            with h5py.File(file) as h5:
                images = h5["images"]
                # Whole compressed chunks at a time, or each would be inflated many times.
                step = max(images.chunks[0] if images.chunks else 0, 4096)
                yield from pick_rows(rows, len(labels), lambda start, stop: images[start:stop], min(step, 32768))

        dataset = lookup_dataset(factors, values, self.subset_seed, digest(labels, sample), 64, read)
        return dataset if factors == FACTORS else dataset.noting(f"Partial copy: its factors have sizes {sizes}.")
