"""Carrying out one job: resume, train, evaluate, commit. The same code runs alone and under Ray Train."""

import importlib
import json
import math
import platform
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from analysis.store.selection import parse_objective
from cbmcore.base.errors import UserError
from cbmcore.data.dataset import Dataset
from cbmcore.data.source import DataSource, load_dataset
from cbmcore.evaluation.evaluator import Block, EvalConfig, Evaluation, part_for
from cbmcore.evaluation.metrics.task import level_figures
from cbmcore.exporting.weights import Weights
from cbmcore.training.config import RunConfig
from cbmcore.training.loop import Diverged, Trainer
from cbmcore.training.parallel import SingleProcess
from cbmcore.training.run import Run
from cbmcore.training.tensor_file import pack, unpack
from sweeps.engine.planning.job import Job, split_config
from sweeps.engine.storage.store import Row, Store, checkpoint_file, outcome, prune_flag, weights_file

Report = Callable[[dict[str, Any]], bool]
"""Takes an epoch's figures. True means that the run is pruned."""

# The shares of the last phase after which ASHA compares a trial with the others, by their step in Optuna. An
# earlier rung falls in the warm-up, where the ranking says little of the final one and the best configs get pruned.
RUNGS = {1: 1 / 6, 2: 1 / 3}
_EARLIEST_RUNG = 3  # Before this epoch a model is often still at chance, and pruning would be a lottery.
_CALIBRATION_ROWS = 2048
_HISTORY = ("epoch", "split", "metric", "level", "value")


@lru_cache(maxsize=2)
def _dataset(source: DataSource, path: str | None, fingerprint: str) -> Dataset:
    dataset = load_dataset(source, Path(path) if path else None)
    if dataset.fingerprint != fingerprint:
        raise UserError(f"The data at {path} on {platform.node()} differs from the data that this run was planned on.")
    return dataset


def open_job(job: Job) -> tuple[RunConfig, EvalConfig, Dataset]:
    """Its config, its evaluation settings and its data, which a reused actor keeps."""
    if job.study_module:
        importlib.import_module(job.study_module)
    config, evaluation = split_config(job.values)
    return config, evaluation, _dataset(config.data, job.row["data_path"], job.row["data_fingerprint"])


def missing_parts(job: Job, row: Row) -> list[str]:
    done = json.loads(row["evaluated"] or "{}")
    return [name for name, key in job.parts.items() if row["status"] == "done" and done.get(name) != key]


def execute(job: Job, report: Report, parallel: SingleProcess | None = None) -> Row:
    """Returns the outcome. A run that is already committed only gets the parts of its evaluation that it lacks."""
    store = Store(job.out)
    if (row := store.row(job.run_id)) is not None:
        return outcome(add_parts(job, row, store) if missing_parts(job, row) and not parallel else row)
    return outcome(_Attempt(job, store, parallel or SingleProcess()).finish(report))


def add_parts(job: Job, row: Row, store: Store) -> Row:
    config, settings, dataset = open_job(job)
    weights = Weights.from_bytes(store.read(weights_file(job.run_id)), f"{store}/{weights_file(job.run_id)}")
    run = Run(config, dataset, row["seed"], fresh=False)
    run.network.load_state_dict(weights.network)
    parts = missing_parts(job, row)
    blocks = _evaluate(job, Evaluation(run, _splits(job), settings.repeats, tuple(job.score_levels)), parts)
    row = row | {"evaluated": json.dumps(json.loads(row["evaluated"]) | {name: job.parts[name] for name in parts})}
    store.commit(row, blocks)
    return row


def record_failure(job: Job, cause: str) -> Row:
    """Commit a failed run, unless it had finished before. Its checkpoint stays for a retry."""
    store, row = Store(job.out), job.row | _stamp() | {"status": "failed", "error": cause}
    if store.row(job.run_id) is None:
        store.commit(row)
    return outcome(row)


def _splits(job: Job) -> tuple[str, ...]:
    """A search trial never sees the test split."""
    return ("val",) if job.row["role"] == "search" else ("val", "test")


def _evaluate(job: Job, evaluation: Evaluation, parts: list[str]) -> list[Block]:
    """Validation gets the per-level figures and the objectives. The costly rest is computed on the last split only."""
    for_validation = {"levels", *(part_for(parse_objective(label)[0]) for label in job.objectives)}
    splits = _splits(job)
    return [
        b
        for part in parts
        for split in (splits if part in for_validation else splits[-1:])
        for b in evaluation.blocks(part, split)
    ]


def _at_top_level(figures: list[tuple[str, int, float]], metric: str) -> float | None:
    return max(((level, value) for name, level, value in figures if name == metric), default=(0, None))[1]


@cache
def _environment() -> dict[str, str]:
    packages = ("cbmsweep", "torch", "timm", "ray", "optuna", "numpy")
    processor = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    return {
        "versions": json.dumps({"python": platform.python_version()} | {p: version(p) for p in packages}),
        "hardware": processor,
    }


def _stamp() -> dict[str, str]:
    return _environment() | {"finished": datetime.now(UTC).isoformat(timespec="milliseconds")}


class _Attempt:
    def __init__(self, job: Job, store: Store, parallel: SingleProcess) -> None:
        self.job, self.store, self.parallel = job, store, parallel
        self.started = self.saved = self.reported = time.monotonic()
        config, self.settings, dataset = open_job(job)
        self.run = Run(config, dataset, job.row["seed"], parallel)
        self.trainer = Trainer(self.run)
        self.log: dict[str, Any] = {"history": [], "rungs": {}, "seconds": 0.0, "train_seconds": 0.0}
        if store.exists(name := checkpoint_file(job.run_id)):
            try:
                tensors, self.log = unpack(store.read(name), name)
                self.trainer.restore(tensors)
            except UserError:  # A damaged checkpoint costs time, not correctness: start again.
                pass

    def finish(self, report: Report) -> Row:
        job, result = self.job, {"status": "done"}
        blocks: list[Block] = []
        try:
            if self._train(report):
                result = {"status": "pruned"}
            else:
                evaluation = Evaluation(self.run, _splits(job), self.settings.repeats, tuple(job.score_levels))
                if self.parallel.rank == 0:
                    blocks = [*_evaluate(job, evaluation, list(job.parts)), evaluation.ranking()]
                    result |= self._objectives(blocks) | {"evaluated": json.dumps(job.parts)}
                    if job.keep_weights:
                        self.store.write(weights_file(job.run_id), Weights.of(evaluation.observed["val"]).to_bytes())
        except Diverged as error:
            result = {"status": "diverged", "error": str(error)}
        row = job.row | _stamp() | result | {
            "seconds": self._seconds(),
            "train_seconds": self.log["train_seconds"],
            "epochs": self.trainer.done,
            "rungs": json.dumps(self.log["rungs"]),
            "workers": self.parallel.size,
        }  # fmt: skip
        if self.parallel.rank == 0:
            if self.log["history"]:
                blocks.append(
                    (
                        "history",
                        dict(zip(_HISTORY, map(list, zip(*self.log["history"], strict=True)), strict=True)),
                    )
                )
            self.store.commit(row, blocks)
            self.store.delete(checkpoint_file(job.run_id))
            self.store.delete(prune_flag(job.run_id))
        return row

    def _seconds(self) -> float:
        return self.log["seconds"] + time.monotonic() - self.started

    def _objectives(self, blocks: list[Block]) -> dict[str, Any]:
        validation = [columns for table, columns in blocks if table == "metrics" and columns["split"] == "val"]
        figures = [figure for c in validation for figure in zip(c["metric"], c["level"], c["value"], strict=True)]
        values = [_at_top_level(figures, parse_objective(label)[0]) for label in self.job.objectives]
        if self.job.row["role"] == "search" and not all(value is not None and math.isfinite(value) for value in values):
            raise Diverged(f"The objective {self.job.row['objective_name']} has no finite value on validation.")
        return dict(zip(("objective", "objective_2"), values, strict=False))

    def _train(self, report: Report) -> bool:
        """Returns whether the run was pruned."""
        job, trainer, log = self.job, self.trainer, self.log
        last = trainer.phases[-1].epochs
        before = trainer.total - last  # Until its last phase a model has no trained head to validate.
        ends = {math.ceil(last * share): step for step, share in RUNGS.items() if job.prunable}
        rungs = {before + end: step for end, step in ends.items() if end >= _EARLIEST_RUNG}
        for epoch in trainer.epochs():
            log["train_seconds"] += epoch.seconds
            log["history"] += [(epoch.number, "train", name, None, value) for name, value in epoch.losses.items()]
            message: dict[str, Any] = {"epoch": epoch.number, "epochs": trainer.total, **epoch.losses}
            is_due = (epoch.number - before) % self.settings.every == 0 or epoch.number == trainer.total
            if epoch.number > before and (is_due or epoch.number in rungs):
                figures = self._validate()
                log["history"] += [(epoch.number, "val", *figure) for figure in figures]
                message |= {f"val_{name}": value for name, _, value in figures}
                if epoch.number in rungs:
                    value = _at_top_level(figures, parse_objective(job.objectives[0])[0])
                    if value is None or not math.isfinite(value):
                        raise Diverged(f"The objective was {value} after epoch {epoch.number}.")
                    log["rungs"][str(rungs[epoch.number])] = value
                    message |= {"rung": rungs[epoch.number], "objective": value}
            if self.parallel.rank == 0 and time.monotonic() - self.saved >= job.checkpoint_seconds:
                self.store.write(checkpoint_file(job.run_id), pack(trainer.state(), log | {"seconds": self._seconds()}))
                self.saved = time.monotonic()
            if job.workers or "rung" in message or time.monotonic() - self.reported >= job.report_seconds:
                self.reported = time.monotonic()
                if report(message):
                    return True
        return False

    def _validate(self) -> list[tuple[str, int, float]]:
        self.run.calibrate(_CALIBRATION_ROWS)
        return list(level_figures(self.run.observe("val"), tuple(self.job.score_levels), full_head=False))
