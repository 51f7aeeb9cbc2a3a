"""The collectives through which the training loop runs on one process or on several."""

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


class SingleProcess:
    """No-op collectives for training in one process."""

    rank = 0
    size = 1

    def wrap(self, module: nn.Module) -> nn.Module:
        return module

    def without_sync(self, wrapped: nn.Module) -> AbstractContextManager[object]:
        return nullcontext()

    def average(self, values: Tensor) -> Tensor:
        return values

    def concatenate(self, rows: Tensor) -> Tensor:
        """Return every worker's rows, in the order of their ranks."""
        return rows

    def follow_leader(self, tensors: list[Tensor]) -> None:
        """Overwrite the tensors with those of rank 0."""

    def broadcast(self, answer: T) -> T:
        """Return rank 0's value on every worker."""
        return answer

    def wait_for_all(self) -> None:
        """Return once every worker has come here."""


def with_shared_statistics(module: nn.Module) -> nn.Module:
    """Make batch normalisation use the statistics of all workers.

    Torch's own converter would drop the activation that many of timm's networks, Inception-v3 among them, keep
    inside that layer.
    """
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(module)


class DataParallel(SingleProcess):
    """DDP over a process group that someone else, such as Ray Train, has set up."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()

    def wrap(self, module: nn.Module) -> nn.Module:
        device = next(module.parameters()).device
        if device.type == "cuda" and self.size > 1:
            module = with_shared_statistics(module)
        # Random-level training and phased models leave parameters unused in a step.
        ids = [device] if device.type == "cuda" else None
        return DistributedDataParallel(module, ids, find_unused_parameters=True, broadcast_buffers=False)

    def without_sync(self, wrapped: nn.Module) -> AbstractContextManager[object]:
        assert isinstance(wrapped, DistributedDataParallel)
        return wrapped.no_sync()

    def average(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values / self.size

    def concatenate(self, rows: Tensor) -> Tensor:
        counts = torch.zeros(self.size, dtype=torch.long, device=rows.device)
        counts[self.rank] = len(rows)
        dist.all_reduce(counts)
        padded = rows.new_zeros(int(counts.max()), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts.tolist(), strict=True)])

    def follow_leader(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.numel():
                dist.broadcast(tensor, 0)

    def broadcast(self, answer: T) -> T:
        answers = [answer]
        dist.broadcast_object_list(answers, 0)
        return answers[0]

    def wait_for_all(self) -> None:
        dist.barrier()
