"""A job on several Ray Train workers, with DDP, seen from its Tune trial as an ordinary job."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray.train
import ray.train.torch
import torch
from ray.util.queue import Empty, Queue

from analysis.store.schema import ResultsError
from cbmcore.training.parallel import DataParallel
from sweeps.engine.execution.worker import Report, execute
from sweeps.engine.planning.job import RESTARTS, Job
from sweeps.engine.storage.store import Row, Store, outcome


def execute_with_train(job: Job, report: Report) -> Row:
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
                num_workers=job.workers, use_gpu=job.gpus > 0, resources_per_worker={"CPU": job.cpus}
            ),
            run_config=ray.train.RunConfig(job.run_id, scratch, failure_config=ray.train.FailureConfig(RESTARTS)),
        )
        training = pool.submit(trainer.fit)
        store_error = None
        try:
            while not training.done() or not messages.empty():
                try:
                    message = messages.get(timeout=0.2)
                except Empty:
                    continue
                store_error = message.get("store_error", store_error)
                if "epoch" in message:
                    pruned = report(message)
                    if "rung" in message:
                        verdicts.put((message["rung"], pruned))
            if store_error:
                raise ResultsError(store_error)
            training.result()
        finally:
            messages.shutdown()
            verdicts.shutdown()
    return outcome(Store(job.out).row(job.run_id) or job.row | {"status": "done"})


def _worker(config: dict[str, Any]) -> None:
    device, parallel = ray.train.torch.get_device(), DataParallel()
    if device.type == "cuda":
        torch.cuda.set_device(device)

    def report(message: dict[str, Any]) -> bool:
        pruned = torch.zeros(1, device=device)
        if parallel.rank == 0:
            config["messages"].put(message)
            rung = None
            while rung != message.get("rung"):  # A restarted worker may find the answer to its predecessor first.
                rung, pruned[0] = config["verdicts"].get()
        parallel.follow_leader([pruned])
        return bool(pruned)

    try:
        execute(Job.from_json(config["job"]), report, parallel)
    except ResultsError as error:
        config["messages"].put({"store_error": str(error)})
        raise
