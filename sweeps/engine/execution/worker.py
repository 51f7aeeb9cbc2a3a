"""Carrying out one job: train, evaluate, commit. The same code runs in one process and under Ray Train."""

import importlib
import json
import math
import platform
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from itertools import groupby

import torch

from cbmcore import __version__
from cbmcore.config.errors import ResultsError
from cbmcore.data.dataset import Dataset
from cbmcore.evaluation.evaluator import EvalConfig, Evaluation
from cbmcore.evaluation.outputs.concept_order import ranking_rows
from cbmcore.exporting.weights import Weights
from cbmcore.parents import load_parent
from cbmcore.store.rows import Row, Rows
from cbmcore.store.runs import StoredRun, part_columns, tables_of
from cbmcore.store.schema import checkpoint_file, weights_file
from cbmcore.store.specs import encode_specs
from cbmcore.store.writer import Store, prune_flag
from cbmcore.swept import Stored, planned_dataset
from cbmcore.training.config import RunConfig, all_section_types
from cbmcore.training.loop import Diverged
from cbmcore.training.parallel import SingleProcess
from cbmcore.training.run import Run
from sweeps.engine.execution.measuring import add_parts, measure, splits_of, value_of
from sweeps.engine.execution.messages import EpochReport, Failure, Outcome, Report
from sweeps.engine.execution.training import Training
from sweeps.engine.planning.job import Job, split_config


def open_job(job: Job) -> tuple[RunConfig, EvalConfig, Dataset]:
    """Return a job's config, its evaluation settings and its data. A reused actor keeps the data loaded."""
    for module in job.modules:
        importlib.import_module(module)
    config, evaluation = split_config(job.values)
    return config, evaluation, planned_dataset(config.data, job.facts.data_path, job.facts.data_fingerprint)


def needs_training(job: Job) -> bool:
    row = Store(job.out).row(job.run_id)
    return job.needs_training(None if row is None else StoredRun.of(row))


def execute(job: Job, report: Report) -> Outcome:
    """Carry out a job. A run that is already committed only gets the parts of its evaluation that it lacks."""
    store = Store(job.out)
    row = store.row(job.run_id)
    if row is None or job.needs_training(StoredRun.of(row)):
        row = train_and_commit(job, report, SingleProcess())
    elif job.dispatch.is_replay:
        _replay(store, row, report)
    elif job.missing_parts(StoredRun.of(row)):
        missing = job.missing_parts(StoredRun.of(row))
        config, _, dataset = open_job(job)
        run = Stored(store, row).weights().restore(config, dataset, job.labels.seed, Run)
        # A name or the operating point may have changed, and an export must follow.
        store.write(weights_file(job.run_id), Weights.of(run).to_bytes())
        row = add_parts(store, row, run, {name: job.parts[name] for name in missing}, job.score_levels, job.objectives)
    return Outcome(StoredRun.of(row))


def _replay(store: Store, row: Row, report: Report) -> None:
    """Report the epochs that the run had in a pack. Of several levels, the top one is stored last."""
    points = store.read_table("history", row["run_id"]).to_pylist() if "history" in tables_of(row) else []
    for epoch, of_epoch in groupby(points, lambda point: point["epoch"]):
        values: dict[str, dict[str, float]] = {"train": {}, "val": {}}
        for point in of_epoch:
            values[point["split"]][point["metric"]] = point["value"]
        report(EpochReport(epoch, row["train.epochs"], values["train"], values["val"]))


def committed_outcome(job: Job) -> Outcome:
    store = Store(job.out)
    row = store.row(job.run_id)
    if row is None:
        raise ResultsError(f"Run {job.run_id} has ended, but what its workers write to {store} doesn't arrive here.")
    return Outcome(StoredRun.of(row))


def record_failure(job: Job, failure: Failure) -> Outcome:
    """Commit a failed run, unless it had finished before. Its checkpoint stays for a retry."""
    store = Store(job.out)
    earlier = store.row(job.run_id)
    if earlier is not None:
        return Outcome(StoredRun.of(earlier), failure=failure.text)
    blame = "config" if failure.cause in ("memory", "config") else "other"
    row = _first_row(job) | {"status": "failed", "error": failure.text, "blame": blame}
    store.commit(row, all_section_types())
    return Outcome(StoredRun.of(row))


def train_and_commit(job: Job, report: Report, parallel: SingleProcess) -> Row:
    """Train a run on all its workers. Only the first writes, and only its row is complete."""
    return finish_and_commit(start_training(job, parallel), report)


def start_training(job: Job, parallel: SingleProcess) -> Training:
    started = time.monotonic()
    config, settings, dataset = open_job(job)
    parent = load_parent(job.parent) if job.parent else None
    run = Run(config, dataset, job.labels.seed, parallel, parent=parent)
    return Training(job, Store(job.out), run, settings.every, started)


def finish_and_commit(training: Training, report: Report) -> Row:
    job = training.job
    store = training.store
    parallel = training.run.parallel
    ending = _train_and_evaluate(training, report)
    training.count_time()
    log = training.log
    row = _first_row(job) | ending.columns
    row |= {"seconds": log.seconds, "train_seconds": log.train_seconds, "epochs": training.trainer.trained}
    row |= {"rungs": json.dumps(log.rungs), "workers": parallel.size, "best_epoch": training.trainer.kept_epoch}
    if parallel.rank == 0:
        _commit(job, store, row, ending, log.rows())
    return row


def _commit(job: Job, store: Store, row: Row, ending: "_Ending", history: list[Rows]) -> None:
    if job.redo:  # No crash may leave new tables or weights under the old row.
        store.forget(job.run_id)
        store.delete(weights_file(job.run_id))
    if ending.weights:
        store.write(weights_file(job.run_id), ending.weights.to_bytes())
    store.commit(row, all_section_types(), [*ending.rows, *history])
    store.delete(checkpoint_file(job.run_id))
    store.delete(prune_flag(job.run_id))


@dataclass(frozen=True)
class _Ending:
    """What a run has to store once it has ended."""

    columns: Row
    rows: list[Rows] = field(default_factory=list)
    weights: Weights | None = None


def _train_and_evaluate(training: Training, report: Report) -> _Ending:
    try:
        if not training.to_the_end(report):
            return _Ending({"status": "pruned"})
        return _evaluate(training.job, training.run)
    except Diverged as error:
        return _Ending({"status": "diverged", "error": str(error)})
    except Exception:
        if training.trainer.done == training.trainer.total:  # A mistake in a metric must not cost the training.
            with suppress(ResultsError):
                training.save()
        raise


def _evaluate(job: Job, run: Run) -> _Ending:
    evaluation = Evaluation(run, splits_of(job.labels.role), tuple(job.score_levels))
    if run.parallel.rank > 0:
        return _Ending({"status": "done"})
    measured = measure(evaluation, job.labels.role, job.parts)
    values = [value_of(objective, measured.results) for objective in job.objectives]
    if job.is_trial and not all(value is not None and math.isfinite(value) for value in values):
        raise Diverged(f"The objective {job.labels.objective_name} has no finite value on validation.")
    specs = {objective.metric.name: objective.metric for objective in job.objectives} | measured.specs()
    columns = {"status": "done", "metric_specs": encode_specs(specs)} | part_columns(measured.states)
    columns |= zip(("objective", "objective_2"), values, strict=False)
    weights = Weights.of(run, evaluation.observed["val"]) if job.keep_weights else None
    return _Ending(columns, [*measured.rows(), ranking_rows(run)], weights)


def _first_row(job: Job) -> Row:
    """Return the columns that a run has however it ends."""
    specs = {objective.metric.name: objective.metric for objective in job.objectives}
    finished = datetime.now(UTC).isoformat(timespec="milliseconds")
    return job.row() | _environment() | {"finished": finished, "metric_specs": encode_specs(specs)}


@cache
def _environment() -> Row:
    """The versions and the processor. A worker may have only a shipped copy of cbmsweep, which isn't installed."""
    versions = {"python": platform.python_version(), "cbmsweep": __version__}
    versions |= {package: version(package) for package in ("torch", "timm", "ray", "optuna", "numpy")}
    processor = torch.cuda.get_device_name() if torch.cuda.is_initialized() else f"{platform.machine()} CPU"
    return {"versions": json.dumps(versions), "hardware": processor}
