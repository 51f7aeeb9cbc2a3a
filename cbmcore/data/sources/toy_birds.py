"""`toy_birds`: a rendered stand-in for CUB that needs no download.

A bird has eight parts with four markings each. The last two parts copy the first two, so a quarter of the
concepts is redundant. Any marking may be hidden in a photo. Three pairs of species look alike and differ
only in habitat, a nuisance that the label depends on. The light is a nuisance that it does not depend on.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import Field

from cbmcore.config.digests import digest
from cbmcore.data.dataset import TRAIN, Dataset, Variable
from cbmcore.data.images.inputs import ImageArray
from cbmcore.data.source import DataSource, register_dataset
from cbmcore.runtime.arrays import Array

SIZE = 24
SPECIES = 48
TWINS = 3
HIDDEN = 0.5
# The top left corner of each 6 x 6 part.
PARTS = {
    "crown": (0, 15), "throat": (6, 15), "back": (5, 9), "wing": (11, 8),
    "tail": (7, 1), "legs": (18, 9), "belly": (12, 14), "undertail": (13, 1),
}  # fmt: skip
MARKINGS = {"red": (230, 40, 40), "yellow": (240, 220, 40), "blue": (50, 90, 240), "white": (245, 245, 245)}
HABITATS = {"forest": (40, 110, 50), "coast": (70, 130, 170), "desert": (180, 150, 90)}


@register_dataset("toy_birds")
class ToyBirds(DataSource):
    """The dataset `toy_birds`: 48 species of drawn birds, with 32 concepts."""

    needs_files = False

    samples: int = Field(3840, ge=SPECIES * 4, le=1_000_000)
    """How many images to render."""

    def read(self, path: Path | None) -> Dataset:
        rng = np.random.default_rng(self.subset_seed)
        common = rng.permutation(np.linspace(0.08, 0.5, 24))
        plumage = rng.random((SPECIES, 24)) < common
        plumage[-TWINS:] = plumage[:TWINS]
        plumage = np.hstack([plumage, plumage[:, :8]])

        species = np.arange(self.samples) % SPECIES
        habitat = rng.integers(len(HABITATS), size=self.samples)
        habitat[species < TWINS] = 0
        habitat[species >= SPECIES - TWINS] = 1
        light = rng.integers(3, size=self.samples)
        visible = plumage[species] & (rng.random((self.samples, 32)) > HIDDEN)

        def read(rows: Array) -> Iterator[Array]:
            yield _render(visible, habitat, light, self.subset_seed)[rows]

        return Dataset(
            inputs=ImageArray(digest("toy_birds", visible, habitat, light), SIZE, np.arange(self.samples), read),
            concepts=tuple(Variable(f"{part}::{colour}", group=part) for part in PARTS for colour in MARKINGS),
            concept_values=plumage[species],
            target=Variable("species", "categorical", tuple(f"species_{i + 1:02}" for i in range(SPECIES))),
            labels=species,
            split=np.full(self.samples, TRAIN),
            nuisances=(
                Variable("habitat", "categorical", tuple(HABITATS)),
                Variable.numbered("light", 3, False),
            ),
            nuisance_values=np.stack([habitat, light], axis=1),
        )


def _render(visible: Array, habitat: Array, light: Array, seed: int) -> Array:
    images = np.empty((len(visible), SIZE, SIZE, 3), np.float32)
    images[:] = np.array(list(HABITATS.values()))[habitat, None, None]
    for part, (top, left) in enumerate(PARTS.values()):
        images[:, top : top + 6, left : left + 6] = (70, 55, 45)
        for marking, colour in enumerate(MARKINGS.values()):
            row = top + 3 * (marking // 2)
            column = left + 3 * (marking % 2)
            images[visible[:, 4 * part + marking], row : row + 3, column : column + 3] = colour
    images *= (0.6 + 0.2 * light)[:, None, None, None]
    images += 20 * np.random.default_rng(seed).standard_normal(images.shape, np.float32)
    return images.clip(0, 255).astype(np.uint8)
