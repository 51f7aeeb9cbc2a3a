"""What a Tune actor runs. It imports little, since every new actor pays for that."""

from dataclasses import replace
from functools import partial
from typing import Any

from ray import tune

from cbmcore.store.writer import Store, prune_flag
from sweeps.engine.execution.failures import message_for, require_gpu
from sweeps.engine.execution.heartbeat import heartbeat
from sweeps.engine.execution.messages import EpochReport, Failure, Message, Outcome, encode
from sweeps.engine.execution.packs import execute_pack
from sweeps.engine.execution.run_log import run_log
from sweeps.engine.execution.timing import time_steps
from sweeps.engine.execution.worker import execute
from sweeps.engine.planning.job import Job
from sweeps.engine.ray import internals

MESSAGE = "message"


def run_trial(config: dict[str, Any]) -> None:
    """Carry out a Tune trial's jobs. Errors are sent as messages; only a dead process makes Tune restart the trial."""
    job, *companions = map(Job.from_json, internals.get_value(tune.get_context().get_trial_id()).splitlines())
    try:
        message = _carry_out_pack([job, *companions]) if companions else _carry_out(job)
    except Exception as error:
        message = message_for(error, job)
    if isinstance(message, Failure):
        _send(message)
        # An error may leave the process unusable, as one in a CUDA kernel does. Tune reuses no actor that raised.
        raise RuntimeError(message.headline)
    _send(message, done=True, **(_objectives(job, message) if isinstance(message, Outcome) else {}))


def _send(message: Message, **shown: Any) -> None:
    """Send a message to the driver, and return once it has been seen."""
    tune.report({MESSAGE: encode(message)} | shown)


def _objectives(job: Job, outcome: Outcome) -> dict[str, float]:
    names = [f"val_{objective.metric.name}" for objective in job.objectives]
    values = dict(zip(names, outcome.run.objectives, strict=False)) | {"objective": outcome.run.objectives[0]}
    return {name: value for name, value in values.items() if value is not None}


def _report(job: Job, epoch: EpochReport) -> bool:
    _send(replace(epoch, run_id=job.run_id), epoch=epoch.epoch, **epoch.curves())
    return epoch.rung is not None and Store(job.out).exists(prune_flag(job.run_id))


def _carry_out(job: Job) -> Message:
    if job.is_on_train:
        from sweeps.engine.ray.train_workers import execute_with_train

        return execute_with_train(job, partial(_report, job), _send)
    require_gpu(job)
    with heartbeat(job), run_log([job]):
        return time_steps(job) if job.dispatch.is_timing else execute(job, partial(_report, job))


def _carry_out_pack(jobs: list[Job]) -> Message:
    """Carry out a pack. Every outcome but the last is sent at once, and the last ends the trial."""
    outcomes: list[Outcome] = []

    def tell(outcome: Outcome) -> None:
        outcomes.append(outcome)
        if len(outcomes) < len(jobs):
            _send(outcome)

    require_gpu(jobs[0])
    with heartbeat(jobs[0]), run_log(jobs):
        execute_pack(jobs, _report, tell)
    return outcomes[-1]
