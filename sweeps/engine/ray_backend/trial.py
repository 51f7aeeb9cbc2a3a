"""What a Tune actor runs. It imports little, since every new actor pays for that."""

from typing import Any

from ray import tune

from cbmcore.store.writer import Store, prune_flag
from sweeps.engine import ray_internals
from sweeps.engine.execution.failures import message_for, require_gpu
from sweeps.engine.execution.heartbeat import heartbeat
from sweeps.engine.execution.messages import EpochReport, Failure, Message, Outcome, encode
from sweeps.engine.execution.rehearsal import rehearse
from sweeps.engine.execution.worker import execute
from sweeps.engine.planning.job import Job

MESSAGE = "message"


def run_trial(config: dict[str, Any]) -> None:
    """A run's own errors are reported as messages. A dead process reaches Tune, which then restarts the trial."""
    job = Job.from_json(ray_internals.get_value(tune.get_context().get_trial_id()))
    try:
        message = _carry_out(job)
    except Exception as error:
        message = message_for(error, job)
    if isinstance(message, Failure):
        _send(message)
        # An error may leave the process unusable, as one in a CUDA kernel does. Tune reuses no actor that raised.
        raise RuntimeError(message.headline)
    _send(message, done=True, **(_objectives(job, message) if isinstance(message, Outcome) else {}))


def _send(message: Message, **shown: Any) -> None:
    """Returns once the driver has seen it."""
    tune.report({MESSAGE: encode(message)} | shown)


def _objectives(job: Job, outcome: Outcome) -> dict[str, float]:
    names = [f"val_{objective.metric.name}" for objective in job.objectives]
    values = dict(zip(names, outcome.run.objectives, strict=False)) | {"objective": outcome.run.objectives[0]}
    return {name: value for name, value in values.items() if value is not None}


def _carry_out(job: Job) -> Message:
    store = Store(job.out)

    def report(epoch: EpochReport) -> bool:
        _send(epoch, epoch=epoch.epoch, **epoch.curves())
        return epoch.rung is not None and store.exists(prune_flag(job.run_id))

    if job.is_on_train:
        from sweeps.engine.ray_backend.train_workers import execute_with_train

        return execute_with_train(job, report, _send)
    require_gpu(job)
    with heartbeat(job):
        return rehearse(job) if job.dispatch.is_rehearsal else execute(job, report)
