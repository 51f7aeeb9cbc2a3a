"""`make bench`, or `python -m benchmarks [NAME ...]` for some of them."""

import platform
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch

from cbmcore.runtime.device import best_device, fine_tuning_precision
from sweeps.engine.cluster import local_capacity

NAMES = [
    "epoch",
    "whole_sweep",
    "packs",
    "fixed_cost",
    "engine",
    "predictions",
    "fine_tuning",
    "probes",
    "search",
    "staged",
    "commands",
    "curves",
    "questions",
    "labelling",
    "people",
    "evidence_arm",
    "clip_labels",
    "features",
    "layers",
    "maps",
    "unfamiliar",
    "planning",
    "report",
    "scale",
    "gpu",
]

if __name__ == "__main__":
    strangers = set(sys.argv[1:]) - set(NAMES)
    if strangers:
        sys.exit(f"Unknown benchmark {', '.join(strangers)}. Choose from: {', '.join(NAMES)}.")
    print(
        f"{platform.machine()}, {local_capacity()}, torch {torch.__version__}, {fine_tuning_precision(best_device())}"
    )
    threads = torch.get_num_threads()
    for name in sys.argv[1:] or NAMES:
        torch.set_num_threads(threads)
        with tempfile.TemporaryDirectory() as scratch:
            for line in import_module(f"benchmarks.{name}").run(Path(scratch)):
                print(f"{name}: {line}", flush=True)
