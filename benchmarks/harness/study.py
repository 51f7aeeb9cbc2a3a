"""The study that the sweep benchmarks run."""

import benchmarks.harness.workloads  # noqa: F401  Registers the dataset.
from sweeps import Arm, Study

STUDY = Study(
    "How fast is a sweep?",
    [Arm("cbm")],
    {
        "data.name": "arrays",
        "model.name": "cbm",
        "model.head_input": "probabilities",
        "train.lr": 1e-2,
        "eval.metrics": "",
        "eval.policies": "prefix",
        "eval.every": 1000,
    },
)
