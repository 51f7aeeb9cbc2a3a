"""What training same-shape runs as one batched model could gain at best: bare loops, with no per-run bookkeeping."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.harness import plain_torch, workloads
from benchmarks.harness.measuring import medians
from cbmcore.base.device import best_device
from cbmcore.evaluation.metrics.probes import Probes


def run(scratch: Path) -> Iterator[str]:
    torch.set_num_threads(1)
    workloads.save(workloads.cub_features()[0], file := scratch / "data.npz")
    features, concepts, labels = (values.to(best_device()) for values in plain_torch.tensors(file, 0))

    def epochs(runs: int) -> Iterator[None]:
        sizes = [features.shape[1], concepts.shape[1], int(labels.max()) + 1]
        layers = torch.nn.ModuleList(Probes(runs, sizes[i : i + 2], torch.Generator()) for i in range(2)).to(
            features.device
        )
        optimiser = torch.optim.AdamW(layers.parameters(), fused=True)
        while True:
            for index in (
                torch.rand(runs, len(labels)).argsort(1).split(plain_torch.BATCH, 1)
            ):  # Each run has its own order.
                logits = layers[0](features[index])
                task = F.cross_entropy(layers[1](logits).flatten(0, 1), labels[index].flatten())
                optimiser.zero_grad()
                (task + F.binary_cross_entropy_with_logits(logits, concepts[index])).backward()
                optimiser.step()
            yield

    counts = (1, 3, 12)
    times = medians([partial(next, epochs(runs)) for runs in counts], 15)
    for runs, time in list(zip(counts, times, strict=True))[1:]:
        yield f"{runs} runs as one model: {runs * times[0] / time:.2f}x a run"
