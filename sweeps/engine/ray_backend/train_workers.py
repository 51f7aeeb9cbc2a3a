"""A job on several Ray Train workers, with DDP, seen from its Tune trial as an ordinary job."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.util.queue import Empty, Queue

from analysis.store.schema import ResultsError
from cbmcore.training.parallel import DataParallel
from sweeps.engine.execution.messages import EpochReport, Outcome, Report, StoreProblem
from sweeps.engine.execution.worker import committed_outcome, needs_training, train_and_commit
from sweeps.engine.planning.job import RESTARTS, Job


@dataclass(frozen=True)
class _Verdict:
    step: int
    is_pruned: bool


def execute_with_train(job: Job, report: Report) -> Outcome:
    """Rank 0's epochs are relayed to `report`, and its verdict back. A pruned run then ends by itself, which frees
    its workers; stopping the Tune trial from outside would leave them running."""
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
            run_config=ray.train.RunConfig(job.run_id, scratch, failure_config=ray.train.FailureConfig(RESTARTS)),
        )
        training = pool.submit(trainer.fit)
        try:
            _relay(training, messages, verdicts, report)
        finally:
            messages.shutdown()
            verdicts.shutdown()
    return committed_outcome(job)


def _relay(training: Future[Any], messages: Queue, verdicts: Queue, report: Report) -> None:
    problem = None
    while not training.done() or not messages.empty():
        try:
            message = messages.get(timeout=0.2)
        except Empty:
            continue
        if isinstance(message, StoreProblem):
            problem = message
            continue
        is_pruned = report(message)
        if message.rung:
            verdicts.put(_Verdict(message.rung.step, is_pruned))
    if problem:
        raise ResultsError(problem.text)
    training.result()


def _worker(config: dict[str, Any]) -> None:
    job, messages, verdicts = Job.from_json(config["job"]), config["messages"], config["verdicts"]
    device, parallel = ray.train.torch.get_device(), DataParallel()
    if device.type == "cuda":
        torch.cuda.set_device(device)

    def ask_the_driver(epoch: EpochReport) -> bool:
        messages.put(epoch)
        if epoch.rung is None:
            return False
        verdict = verdicts.get()
        while verdict.step != epoch.rung.step:  # A restarted worker may find the answer to its predecessor first.
            verdict = verdicts.get()
        return verdict.is_pruned

    def report(epoch: EpochReport) -> bool:
        is_pruned = torch.tensor([float(parallel.rank == 0 and ask_the_driver(epoch))], device=device)
        parallel.follow_leader([is_pruned])
        return bool(is_pruned)

    try:
        if needs_training(job):  # A worker may have died just after the commit.
            train_and_commit(job, report, parallel)
    except ResultsError as error:
        messages.put(StoreProblem(str(error)))
        raise
