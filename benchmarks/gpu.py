"""The choices that matter on a GPU: `torch.compile`, where the pixels live, and how many small runs share the card."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import fine_tuning
from benchmarks.harness import workloads
from benchmarks.harness.measuring import CBMSWEEP, medians, process
from benchmarks.whole_sweep import STUDY
from cbmcore.training.feed import MappedRows
from cbmcore.training.loop import Trainer


def run(scratch: Path) -> Iterator[str]:
    if not torch.cuda.is_available():
        yield "skipped: there is no GPU"
        return
    data = fine_tuning.photos(scratch)
    runs = {
        "pinned memory": fine_tuning.tuned(data),
        "torch.compile": fine_tuning.tuned(data, **{"train.compile": True}),
    }
    resident = runs["resident pixels"] = fine_tuning.tuned(data)
    feed = resident.feed("train")
    assert isinstance(feed.inputs, MappedRows)
    resident._feeds["train"] = replace(feed, inputs=feed.inputs.select(torch.arange(len(feed))))
    for name, time in zip(
        runs, medians([partial(next, Trainer(run).epochs()) for run in runs.values()], 5), strict=True
    ):
        yield f"fine-tuning with {name}: {len(data) / time:.0f} images/s"

    file = scratch / "data.npz"
    workloads.save(workloads.cub_shaped(), file)
    for share in (1, 2, 4, 8):
        flags = ["--out", scratch / f"{share}", "--seeds", 24, "--runs-per-gpu", share, "--pack", 1]
        flags += ["--address", "local"]
        yield f"24 small runs, {share} a GPU: {process(*CBMSWEEP, 'run', STUDY, '--data', file, *flags)[0]:.0f} s"
    for size in (1, 16, 64):
        flags = ["--out", scratch / f"pack-{size}", "--seeds", 256, "--pack", size, "--address", "local"]
        yield f"256 small runs, in packs of {size}: {process(*CBMSWEEP, 'run', STUDY, '--data', file, *flags)[0]:.0f} s"
