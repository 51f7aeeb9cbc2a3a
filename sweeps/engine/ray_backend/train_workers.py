"""A job on several Ray Train workers, with DDP, seen from its Tune trial as an ordinary job."""

import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.util.queue import Empty, Queue

from cbmcore.training.parallel import DataParallel
from sweeps.engine.execution.failures import death, is_from_lost_peer, message_for, require_gpu
from sweeps.engine.execution.heartbeat import heartbeat
from sweeps.engine.execution.messages import EpochReport, Message, Paused, Report, Workers
from sweeps.engine.execution.worker import committed_outcome, needs_training, train_and_commit
from sweeps.engine.planning.job import RESTARTS, Job


def execute_with_train(job: Job, report: Report, tell: Callable[[Workers], None]) -> Message:
    """Ray Train would restart the workers after any error, also one that must recur. Here only a death does that."""
    for _ in range(RESTARTS + 1):
        if not needs_training(job):  # A worker may have died just after the commit.
            return committed_outcome(job)
        tell(Workers())
        try:
            return _attempt(job, report, tell) or committed_outcome(job)
        except ray.train.TrainingFailedError as error:
            failure = death(error, job)
    return failure


def _attempt(job: Job, report: Report, tell: Callable[[Workers], None]) -> Message | None:
    """Returns a worker's last message, if the run didn't come to its end."""
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=False
    )
    messages, verdicts = (Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here}) for _ in range(2))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        trainer = ray.train.torch.TorchTrainer(
            _worker,
            train_loop_config={"job": job.to_json(), "messages": messages, "verdicts": verdicts},
            scaling_config=ray.train.ScalingConfig(
                num_workers=job.request.workers,
                use_gpu=job.request.gpus > 0,
                resources_per_worker={"CPU": job.request.cpus},
            ),
            run_config=ray.train.RunConfig(job.run_id, scratch, failure_config=ray.train.FailureConfig(0)),
        )
        training = pool.submit(trainer.fit)
        try:
            return _relay(training, messages, verdicts, report, tell)
        finally:
            messages.shutdown()
            verdicts.shutdown()


def _relay(
    training: Future[Any], messages: Queue, verdicts: Queue, report: Report, tell: Callable[[Workers], None]
) -> Message | None:
    """Rank 0's epochs go to `report`, and its verdict back. A pruned run then ends by itself, which frees its
    workers."""
    last = None
    while not training.done() or not messages.empty():
        try:
            message = messages.get(timeout=0.2)
        except Empty:
            continue
        if isinstance(message, Workers):
            tell(message)
        elif isinstance(message, EpochReport):
            is_pruned = report(message)
            if message.rung:
                verdicts.put(is_pruned)
        else:
            last = last or message
    if last is None:
        training.result()
    return last


def _worker(config: dict[str, Any]) -> None:
    job, messages, verdicts = Job.from_json(config["job"]), config["messages"], config["verdicts"]
    parallel = DataParallel()

    def ask_the_driver(epoch: EpochReport) -> bool:
        messages.put(epoch)
        return epoch.rung is not None and verdicts.get()

    def report(epoch: EpochReport) -> bool:
        return parallel.leader_says(parallel.rank == 0 and ask_the_driver(epoch))

    try:
        require_gpu(job)
        if job.request.gpus:
            torch.cuda.set_device(ray.train.torch.get_device())
        if parallel.rank == 0:
            messages.put(Workers(ray.util.get_current_placement_group().id.hex()))
        with heartbeat(job):  # When one worker hangs, the others soon wait for it, and all fall silent.
            train_and_commit(job, report, parallel)
    except Exception as error:
        if is_from_lost_peer(error):
            raise
        messages.put(message := message_for(error, job))
        if not isinstance(message, Paused):  # The others may wait for this worker, so Ray Train must end them.
            raise
