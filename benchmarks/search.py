"""Epochs spent to come within half a point of the best validation score: TPE with ASHA against random search.

And the best score for a number of trials, when they are proposed a pack at a time and one at a time.
"""

import multiprocessing
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch

from benchmarks.harness import workloads
from cbmcore.store.writer import Store
from sweeps import Arm, LogUniform, Study, Uniform
from sweeps.engine.execution.worker import execute
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile
from sweeps.engine.scheduling.packing import Packer
from sweeps.engine.scheduling.schedule import Schedule

SEARCH_SEEDS = 8
EPOCHS = 27
TRIALS = 24
# Random search gets three times the epochs, or the comparison couldn't show a ratio of three.
OUR_BUDGET = 810
RANDOM_BUDGET = 2430
SPACE = {
    "model.concept_weight": LogUniform(0.01, 10),
    "model.dropout": Uniform(0, 0.8),
    "train.lr": LogUniform(1e-4, 0.1),
    "train.head_lr": LogUniform(1e-3, 0.3),
    "train.weight_decay": LogUniform(1e-3, 3),
}
# Starting values outside the ranges, so that neither search is handed a good first guess.
BASE = (
    {"data.name": "arrays", "model.name": "matryoshka", "train.epochs": EPOCHS, "eval.every": EPOCHS}
    | dict.fromkeys(SPACE, 20)
    | {"model.dropout": 0.9}
)


def _schedule(file: Path, seed: int, side: str, options: Options) -> Schedule:
    torch.set_num_threads(1)
    store = Store(file.with_name(f"{seed}-{side}"))
    study = StudyFile("search", Study("", [Arm("a", search=SPACE)], BASE))
    schedule = Schedule(Plan(study, "quick", options, store.location), store)
    schedule.searches[0].seed = 10**6 + 10**4 * seed
    return schedule


def _best_score(file: Path, seed: int, pack: int) -> float:
    schedule = _schedule(file, seed, f"pack-{pack}", Options(data=file, samples=TRIALS, pack=pack))
    scores = []
    packer = Packer(schedule)
    for first in iter(schedule.peek, None):
        if not first.is_trial:
            break
        for job in list(map(schedule.start, packer.pack_for(first, 1, 1, on_gpu=False))):
            outcome = execute(job, partial(schedule.is_pruned, job.run_id))
            schedule.finish(outcome)
            scores.append(outcome.run.objectives[0] or 0)
    return max(scores)


def in_packs(file: Path) -> str:
    with multiprocessing.get_context("spawn").Pool() as pool:
        best = pool.starmap(_best_score, [(file, seed, pack) for seed in range(SEARCH_SEEDS) for pack in (16, 1)], 1)
    packed, alone = (f"{fmean(side):.3f} ({min(side):.3f} to {max(side):.3f})" for side in (best[::2], best[1::2]))
    return f"the best of {TRIALS} trials: {packed} in packs, and {alone} one at a time"


def _trace(file: Path, seed: int, ours: bool) -> list[tuple[int, float]]:
    """After each finished trial: the epochs spent so far, and its score."""
    sampler = "tpe" if ours else "random"
    schedule = _schedule(file, seed, sampler, Options(data=file, samples=1000, sampler=sampler, prune=ours))
    spent = 0
    trace = []
    while spent < (OUR_BUDGET if ours else RANDOM_BUDGET) and schedule.peek():
        job = schedule.start()
        outcome = execute(job, partial(schedule.is_pruned, job.run_id))
        schedule.finish(outcome)
        spent += outcome.run.epochs or 0
        score = outcome.run.objectives[0]
        if score is not None:
            trace.append((spent, score))
    return trace


def run(scratch: Path) -> Iterator[str]:
    data, origin = workloads.cub_features()
    file = scratch / "data.npz"
    workloads.save(data, file)
    with multiprocessing.get_context("spawn").Pool() as pool:
        traces = pool.starmap(_trace, [(file, seed, ours) for seed in range(SEARCH_SEEDS) for ours in (True, False)], 1)
    spent: list[list[float]] = [[], []]
    for pair in zip(traces[::2], traces[1::2], strict=True):
        best = max(score for trace in pair for _, score in trace)
        for side, trace in zip(spent, pair, strict=True):
            side.append(next((epochs for epochs, score in trace if score >= best - 0.005), float("inf")))
    yield f"on {origin}, with {OUR_BUDGET} and {RANDOM_BUDGET} epochs; inf means that it never came that close"
    for name, side, of_side in zip(("TPE with ASHA", "random search"), spent, (traces[::2], traces[1::2]), strict=True):
        yield (
            f"{name}: median {median(side):g} epochs of {side}; best scores "
            f"{[round(max(s for _, s in t), 3) for t in of_side]}"
        )
    yield in_packs(file)
