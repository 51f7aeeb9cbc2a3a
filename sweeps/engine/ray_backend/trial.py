"""What a Tune actor runs. It imports little, since every new actor pays for that."""

import errno
import json
import traceback
from typing import Any

from ray import tune

from analysis.store.schema import ResultsError
from sweeps.engine.execution.worker import execute, record_failure
from sweeps.engine.planning.job import Job
from sweeps.engine.storage.store import Row, Store, prune_flag


def run_trial(config: dict[str, str]) -> None:
    """A run's own errors are recorded. Only a dead process reaches Tune, which then restarts the trial."""
    result: dict[str, Any]
    try:
        result = {"outcome": _outcome(Job.from_json(config["job"]))}
    except ResultsError as error:
        result = {"store_error": str(error)}
    tune.report({"result": json.dumps(result), "done": True})


def _outcome(job: Job) -> Row:
    store = Store(job.out)

    def report(message: dict[str, Any]) -> bool:
        tune.report(message)  # Returns once the driver has seen it, and has raised the flag if it prunes.
        return "rung" in message and store.exists(prune_flag(job.run_id))

    try:
        if job.workers and not store.exists(f"runs/{job.run_id}.parquet"):
            from sweeps.engine.ray_backend.train_workers import execute_with_train

            return execute_with_train(job, report)
        return execute(job, report)
    except ResultsError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise ResultsError(f"A disk is full: {error}.") from None
        return record_failure(job, _cause(error))


def _cause(error: BaseException) -> str:
    """The exception's own line first, then where it came from."""
    inner = next(iter(getattr(error, "worker_failures", {}).values()), error)
    lines = traceback.format_exception_only(inner)[-1].strip().splitlines()
    headline = lines[-1] if inner is not error else " ".join(lines[:3])
    return f"{headline[:400]}\n\n{''.join(traceback.format_exception(error))[-3000:]}"
