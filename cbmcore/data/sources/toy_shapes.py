"""`toy_shapes`: a small rendered set built by the Shapes3D protocol."""

from collections.abc import Iterator
from colorsys import hsv_to_rgb
from pathlib import Path

import numpy as np
from pydantic import Field

from cbmcore.config.digests import digest
from cbmcore.data.dataset import Dataset
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.data.sources.factors import Factor, lookup_dataset
from cbmcore.runtime.arrays import Array

SIZE = 32
FACTORS = (
    Factor("floor_hue", 6, "task nuisance"),
    Factor("wall_hue", 6, "task nuisance"),
    Factor("object_hue", 6, "concept"),
    Factor("scale", 3, "concept"),
    Factor("shape", 4, "target"),
    Factor("position", 5, "unrelated nuisance"),
)


@register_dataset("toy_shapes")
class ToyShapes(DataSource):
    """The dataset `toy_shapes`: four drawn shapes in a coloured room."""

    needs_files = False

    samples: int = Field(8000, ge=100, le=1_000_000)
    """About how many images to render."""

    def read(self, path: Path | None) -> Dataset:
        sizes = [factor.size for factor in FACTORS]
        values = np.random.default_rng([self.subset_seed, 1]).integers(sizes, size=(4 * self.samples, len(sizes)))

        def read(rows: Array) -> Iterator[Array]:
            for start in range(0, len(rows), 1024):
                chunk = rows[start : start + 1024]
                yield _render(values[chunk], chunk)

        key = digest("toy_shapes", self.samples, self.subset_seed)
        return lookup_dataset(FACTORS, values, self.subset_seed, key, SIZE, read)


def _render(values: Array, seeds: Array) -> Array:
    floor, wall, hue, scale, shape, position = values.T[:, :, None, None]
    rows, columns = np.mgrid[:SIZE, :SIZE]
    radius = 5 + 2.5 * scale
    down = (rows - 16) / radius
    across = (columns - 12 - 2 * position) / radius
    outlines = [
        np.maximum(abs(down), abs(across)) < 0.9,  # square
        down**2 + across**2 < 1,  # disc
        (down < 1) & (2 * abs(across) < down + 1),  # triangle
        (np.minimum(abs(down), abs(across)) < 0.35) & (np.maximum(abs(down), abs(across)) < 1),  # cross
    ]
    palette = 255 * np.array([hsv_to_rgb(i / 6, 0.9, 1) for i in range(6)])
    room = 0.5 * palette[np.where(rows < 20, wall, floor)]
    images = np.where(np.choose(shape, outlines)[..., None], palette[hue], room)
    noise = np.stack([np.random.default_rng(seed).normal(0, 6, images.shape[1:]) for seed in seeds])
    return (images + noise).clip(0, 255).astype(np.uint8)
