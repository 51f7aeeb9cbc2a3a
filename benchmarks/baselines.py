"""The two costliest baselines, trained and with the default curves on CUB features, against the first release."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.curves import largest_gap, timed
from benchmarks.harness import released, workloads
from sweeps.protocols import LIGHT_BASELINES


def run(scratch: Path) -> Iterator[str]:
    data, origin = workloads.cub_features()
    workloads.save_as_table(data, table := scratch / "table.parquet")
    sides, repeats = released.sides(scratch), LIGHT_BASELINES["eval.repeats"]
    for name, size in (("ecbm", "model.energy_width"), ("scbm", "model.samples")):
        config = {"model.name": name, size: LIGHT_BASELINES[size], "train.epochs": 36}
        (old,), (new,) = (
            timed(code, table, [config], "prefix,random,confidence", repeats, torch.get_num_threads())
            for code in sides.values()
        )
        before, now = old.training + old.curves, new.training + new.curves
        yield (
            f"{name} on {origin}: {now:.0f} s, of which {new.training:.0f} train, against {before:.0f} s, of which "
            f"{old.training:.0f} train ({before / now:.1f}x). The curves differ by at most {largest_gap(old, new):.1e}"
        )
