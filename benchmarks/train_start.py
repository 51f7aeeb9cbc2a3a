"""How long near-empty runs on one Ray Train worker wait for their first step, against the first release."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import released, workloads
from benchmarks.harness.measuring import process
from sweeps.engine.cluster import local_capacity

_STUDY = """
import time, traceback, cbmcore
from pathlib import Path
from sweeps import Arm, Study

@cbmcore.register_loss("clock")
def clock(model, state, batch):
    if all(frame.name != "rehearse" for frame in traceback.extract_stack()):
        with Path({log!r}).open("a") as log:
            print(time.time(), file=log)
    return 0 * state.sum()

keys = {{"data.name": "table", "model.name": "cbm", "model.extra_loss": "clock", "train.epochs": 1}}
STUDY = Study("?", [Arm("cbm")], keys | {{"eval.policies": "", "eval.metrics": ""}}, seeds=3)
"""


def run(scratch: Path) -> Iterator[str]:
    """Each run has one step, and takes every CPU, so the runs follow one another."""
    workloads.save_as_table(workloads.cub_shaped((64, 16, 16), 4), table := scratch / "table.parquet")
    for name, code in released.sides(scratch).items():
        (folder := scratch / f"on-{name}").mkdir()
        (folder / "clocked.py").write_text(_STUDY.format(log=str(folder / "log")))
        flags = ["--address", "local", "--workers", 1, "--cpus", int(local_capacity().cpus), "--out", folder / "out"]
        started = time.time()
        process(*released.cbmsweep_of(code), "run", folder / "clocked.py", "--data", table, *flags)
        steps = np.loadtxt(folder / "log")
        yield f"{name}: {steps[0] - started:.1f} s to the first step, and {np.diff(steps).mean():.1f} s to each next"
