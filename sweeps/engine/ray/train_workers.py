"""A job on several Ray Train workers, with DDP, seen from its Tune trial as an ordinary job.

Starting the workers takes far longer than a small run, so they stay for the next job of the same Tune actor.
"""

import secrets
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray.train
import ray.train.torch
from ray.util.queue import Empty, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cbmcore.training.parallel import DataParallel, SingleProcess
from sweeps.engine.execution.failures import death, is_from_lost_peer, message_for, require_gpu
from sweeps.engine.execution.heartbeat import heartbeat
from sweeps.engine.execution.messages import IDLE_SECONDS, EpochReport, Message, Paused, Report, Workers
from sweeps.engine.execution.run_log import run_log
from sweeps.engine.execution.timing import time_steps
from sweeps.engine.execution.worker import committed_outcome, needs_training, train_and_commit
from sweeps.engine.planning.job import RESTARTS, Job, Request
from sweeps.engine.ray import internals

# The other workers wait in a collective while the first evaluates, which can outlast Ray's default of 30 minutes. A
# dead worker is found by Ray, and a hanging one by its heartbeat.
_COLLECTIVE_TIMEOUT_SECONDS = 7 * 24 * 3600
_worker_groups: dict[Request, "_WorkerGroup"] = {}


def execute_with_train(job: Job, report: Report, tell: Callable[[Workers], None]) -> Message:
    """Carry out a job on Ray Train's workers.

    They are restarted after a death, but not after an error that would recur.
    """
    deaths = 0
    while job.dispatch.is_timing or needs_training(job):  # A worker may have died just after the commit.
        tell(Workers())
        if job.dispatch.request not in _worker_groups or _worker_groups[job.dispatch.request].ended.done():
            _worker_groups[job.dispatch.request] = _WorkerGroup(job.dispatch.request)
        try:
            message = _worker_groups[job.dispatch.request].carry_out(job, report, tell)
            if message:
                return message
        except ray.train.TrainingFailedError as error:
            deaths += 1
            if job.dispatch.is_timing or deaths > RESTARTS:
                return death(error, job)
    return committed_outcome(job)


class _WorkerGroup:
    """The workers of one `TorchTrainer`. They take one job after another, and end after an error or a short wait."""

    def __init__(self, request: Request) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": here}
        self._orders = Queue(actor_options=options)
        self._messages = Queue(actor_options=options)
        self.ended: Future[None] = Future()
        threading.Thread(target=self._fit, args=[request], daemon=True).start()

    def _fit(self, request: Request) -> None:
        scaling = ray.train.ScalingConfig(
            num_workers=request.workers, use_gpu=request.gpus > 0, resources_per_worker={"CPU": request.cpus}
        )
        try:
            with tempfile.TemporaryDirectory() as scratch:
                settings = ray.train.RunConfig(secrets.token_hex(8), scratch, failure_config=ray.train.FailureConfig(0))
                queues = {"orders": self._orders, "messages": self._messages}
                ray.train.torch.TorchTrainer(
                    _worker,
                    train_loop_config=queues,
                    torch_config=internals.torch_config(_COLLECTIVE_TIMEOUT_SECONDS),
                    scaling_config=scaling,
                    run_config=settings,
                ).fit()
            self.ended.set_result(None)
        except BaseException as error:
            self.ended.set_exception(error)

    def carry_out(self, job: Job, report: Report, tell: Callable[[Workers], None]) -> Message | None:
        """Give the workers a job, and relay rank 0's epochs to `report` and its verdicts back.

        Return the job's last message, or None if the workers left before they took it. It is returned at once, since
        Ray Train may take a quarter of a minute to end after an error, and the run would seem to hang.
        """
        self._orders.put(job.to_json())
        while not self.ended.done() or not self._messages.empty():
            try:
                message = self._messages.get(timeout=0.2)
            except Empty:
                continue
            if isinstance(message, Workers):
                tell(message)
            elif isinstance(message, EpochReport):
                is_pruned = report(message)
                if message.rung:
                    self._orders.put(is_pruned)
            else:
                return message
        self.ended.result()
        return None


def _worker(config: dict[str, Any]) -> None:
    orders = config["orders"]
    messages = config["messages"]
    parallel = DataParallel() if ray.train.get_context().get_world_size() > 1 else SingleProcess()
    while True:
        order = None
        if parallel.rank == 0:
            with suppress(Empty):
                order = orders.get(timeout=IDLE_SECONDS)
        order = parallel.broadcast(order)
        if order is None:
            return
        job = Job.from_json(order)
        try:
            ending = _carry_out(job, parallel, orders, messages)
        except Exception as error:
            if is_from_lost_peer(error):
                raise
            ending = message_for(error, job)
            if not isinstance(ending, Paused):
                messages.put(ending)
                raise  # The others may wait for this worker, so Ray Train must end them.
        if parallel.rank == 0:  # It alone knows when the outcome or the checkpoint is stored.
            messages.put(ending)


def _carry_out(job: Job, parallel: SingleProcess, orders: Queue, messages: Queue) -> Message | None:
    """Run one job in a worker. Only rank 0 returns the outcome."""

    def ask_the_driver(epoch: EpochReport) -> bool:
        messages.put(epoch)
        return epoch.rung is not None and orders.get()

    def report(epoch: EpochReport) -> bool:
        return parallel.broadcast(parallel.rank == 0 and ask_the_driver(epoch))

    require_gpu(job)
    if parallel.rank == 0:
        messages.put(Workers(ray.util.get_current_placement_group().id.hex()))
    # When one worker hangs, the others soon wait for it, and all heartbeats stop.
    with heartbeat(job), run_log([job] if parallel.rank == 0 else []):
        if job.dispatch.is_timing:
            found = time_steps(job)
            parallel.wait_for_all()
            return found
        train_and_commit(job, report, parallel)
        return committed_outcome(job) if parallel.rank == 0 else None
