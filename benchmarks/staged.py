"""A search on frozen features whose best configs are fine-tuned, against a direct search with fine-tuning.

An image pass is one epoch through the backbone. Extracting the frozen features counts as one for each split. Both
sweeps run through Ray Train. It needs `CBMSWEEP_TEST_DATA`, and takes about half an hour on two cores.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import analysis
from benchmarks.harness.measuring import CBMSWEEP, process

STUDY = Path(__file__).parent / "harness/staged_study.py"
SEEDS = 3
EXTRACTION_PASSES = 3


class Result(NamedTuple):
    """What one arm's winner scores on fresh seeds, and what all its runs cost."""

    validation_score: float
    test_accuracy: float
    test_corrected: float
    image_passes: float

    def __str__(self) -> str:
        return (
            f"validation score {self.validation_score:.1%}, test accuracy {self.test_accuracy:.1%} "
            f"({self.test_corrected:.1%} corrected), {self.image_passes:.0f} image passes"
        )


def _result(out: Path, arm: str) -> Result:
    results = analysis.load(out)
    runs = results.runs[results.runs.arm == arm]
    replicates = runs.query("role == 'replicate'")
    best = replicates.groupby("config_id").objective.mean().idxmax()
    replicates = replicates[replicates.config_id == best]
    test = results.metrics[results.metrics.run_id.isin(replicates.run_id)].query("split == 'test' and level == 112")
    accuracy, corrected = (test.value[test.metric == name].mean() for name in ("accuracy", "corrected_accuracy"))
    passes = (0 if arm == "direct" else EXTRACTION_PASSES) + (0 if arm == "frozen" else runs.epochs.sum())
    return Result(replicates.objective.mean(), accuracy, corrected, passes)


def run(scratch: Path) -> Iterator[str]:
    if not os.environ.get("CBMSWEEP_TEST_DATA"):
        yield "skipped, since it needs CBMSWEEP_TEST_DATA"
        return
    data = Path(os.environ["CBMSWEEP_TEST_DATA"]) / "cub"
    found: dict[str, list[Result]] = {"frozen": [], "staged": [], "direct": []}
    for seed in range(SEEDS):
        # CUB's splits are fixed. A search's seed follows from its config, so this key gives each round another.
        flags = ["--data", data, "--workers", 1, "--address", "local", "--set", f"data.split_seed={seed}"]
        for preset, arms in (("staged", ["frozen", "staged"]), ("paper", ["direct"])):
            out = scratch / f"{preset}-{seed}"
            seconds = process(
                *CBMSWEEP, "run", STUDY, "--preset", preset, "--out", out, "--first-seed", 2 * seed, *flags
            )[0]
            for arm in arms:
                found[arm].append(_result(out, arm))
                yield f"round {seed + 1}, {arm}: {found[arm][-1]}; its sweep took {seconds:.0f} s"
    for arm, results in found.items():
        yield f"{arm}, mean of {SEEDS}: {Result(*map(fmean, zip(*results, strict=True)))}"
