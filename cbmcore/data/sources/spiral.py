"""The imbalanced four-class spiral of the Minimal CBM paper's Figure 6."""

from pathlib import Path

import numpy as np
from pydantic import Field

from cbmcore.data.dataset import TRAIN, Dataset, Variable
from cbmcore.data.inputs import Vectors
from cbmcore.data.source import DataSource, register_dataset

SIZES = (400, 160, 20, 20)


@register_dataset("spiral")
class Spiral(DataSource):
    """The dataset `spiral`: points on four arms. The one concept is the arm j, and the task is to regress j + 2."""

    needs_files = False

    test_fraction: float = Field(0.3, gt=0, lt=1)

    def read(self, path: Path | None) -> Dataset:
        arm = np.repeat(np.arange(len(SIZES)), SIZES)
        radius = np.concatenate([np.arange(size) / size for size in SIZES])
        angle = 4 * arm + 4 * radius + np.random.default_rng(self.subset_seed).normal(0, 0.1, len(arm))
        points = radius[:, None] * np.stack([np.sin(angle), np.cos(angle)], axis=1)
        return Dataset(
            inputs=Vectors(points.round(6)),  # Rounded so that every platform gives one fingerprint.
            concepts=(Variable.numbered("arm", len(SIZES)),),
            concept_values=arm[:, None],
            target=Variable("arm + 2", "continuous"),
            labels=arm + 2,
            split=np.full(len(arm), TRAIN),
        )
