"""What a Tune actor runs. It imports little, since every new actor pays for that."""

import errno
import traceback

from ray import tune

from analysis.store.schema import ResultsError
from sweeps.engine.execution.messages import EpochReport, Message, Outcome, StoreProblem, encode
from sweeps.engine.execution.worker import execute, needs_training, record_failure
from sweeps.engine.planning.job import Job
from sweeps.engine.storage.store import Store, prune_flag


def run_trial(config: dict[str, str]) -> None:
    """A run's own errors are recorded. Only a dead process reaches Tune, which then restarts the trial."""
    message: Message
    try:
        message = _outcome(Job.from_json(config["job"]))
    except ResultsError as error:
        message = StoreProblem(str(error))
    tune.report({"message": encode(message), "done": True})


def _outcome(job: Job) -> Outcome:
    store = Store(job.out)

    def report(epoch: EpochReport) -> bool:
        # This returns once the driver has seen it, and has raised the flag if it prunes.
        tune.report({"message": encode(epoch), "epoch": epoch.epoch} | epoch.curves())
        return epoch.rung is not None and store.exists(prune_flag(job.run_id))

    try:
        if job.request.workers and needs_training(job):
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
