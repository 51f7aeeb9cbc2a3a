"""One split as tensors. A batch is a slice of them: there is no data loader."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cbmcore.data.texts.tokens import trimmed
from cbmcore.models.protocol import Batch
from cbmcore.runtime.arrays import Array

RESIDENT_BYTES = 256 * 2**20


@dataclass(frozen=True)
class MappedRows:
    """Rows of a memory-mapped cache that all runs on a node share: pixels that are too many to copy, or tokens."""

    cache: Array
    rows: Array
    device: torch.device

    def select(self, index: Tensor) -> Tensor:
        rows = self.cache[self.rows[index.numpy()]]
        batch = torch.from_numpy(np.ascontiguousarray(trimmed(rows)) if rows.ndim == 2 else rows)
        return batch.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else batch


@dataclass(frozen=True)
class Feed:
    """One split's inputs and true values, from which batches are taken."""

    inputs: Tensor | MappedRows
    truth: Batch

    def __len__(self) -> int:
        return len(self.truth.target)

    def select(self, index: Tensor) -> tuple[Tensor, Batch]:
        """Return the samples at a CPU index, on the device."""
        on_device = index.to(self.truth.target.device, non_blocking=True)
        inputs = (
            self.inputs.index_select(0, on_device) if isinstance(self.inputs, Tensor) else self.inputs.select(index)
        )
        return inputs, Batch(*(values.index_select(0, on_device) for values in self.truth))
