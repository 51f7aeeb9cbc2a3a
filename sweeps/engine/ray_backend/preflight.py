"""Checks and preparation before any training: data, caches, weights, the store and the disk."""

import secrets
from collections.abc import Iterable
from pathlib import Path

from analysis.store.schema import ResultsError
from cbmcore.base.cache import digest, require_disk
from cbmcore.base.errors import UserError
from cbmcore.data.dataset import Dataset
from cbmcore.models.parts.backbones import Backbone, trained_parameters
from cbmcore.training.config import RunConfig
from cbmcore.training.network import sketch_model
from cbmcore.training.run import prepare_caches
from sweeps.engine.execution.worker import open_job
from sweeps.engine.planning.job import Job
from sweeps.engine.storage.store import Store


def sharing_caches(jobs: Iterable[Job]) -> list[Job]:
    """One job for each set of inputs that runs share."""
    shared = (
        "data.",
        "backbone.",
        "train.precision",
        "model.phrases",
        "model.clip",
        "model.similarities",
        "model.order",
    )
    return list({digest({k: v for k, v in job.config.items() if k.startswith(shared)}): job for job in jobs}.values())


def prepare(config: RunConfig, dataset: Dataset) -> None:
    """Fill this node's caches, and make sure that the backbone's weights can be had."""
    prepare_caches(config, dataset)
    if not config.backbone.frozen:
        Backbone.for_inputs(config.backbone, dataset.inputs)


def check_disk(store: Store, runs: list[tuple[RunConfig, Dataset]], kept: int, at_once: int) -> None:
    """Kept weights take 4 bytes a parameter. A running run's checkpoint, with Adam's moments, takes 12, twice over
    while it is being replaced."""
    if not store.is_local:
        return
    parameters = max(_parameters(*run) for run in runs)
    what = (
        f"Storing {kept} weight files and {at_once} checkpoints, ({kept} x 4 + {at_once} x 24) bytes x {parameters:,} "
        "parameters,"
    )
    require_disk(Path(store.root), (4 * kept + 24 * at_once) * parameters, what)


def _parameters(config: RunConfig, dataset: Dataset) -> int:
    own = sum(parameter.numel() for parameter in sketch_model(config, dataset).parameters())
    return own + trained_parameters(config.backbone, dataset.inputs)


def check_nodes(jobs: list[Job], store: Store, use_gpus: bool) -> None:
    """On every live node: read the data, write the store, and, where runs will train, fill the caches.

    A node that the autoscaler adds later fills its caches in its first run, while its other runs wait.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    pending = {}
    for node in (node for node in ray.nodes() if node["Alive"]):
        cpus = int(node["Resources"].get("CPU", 0))
        trains = node["Resources"].get("GPU" if use_gpus else "CPU", 0) > 0
        task = ray.remote(max_calls=1)(_check_node).options(
            num_cpus=1 if trains and cpus else 0,
            num_gpus=0.01 if trains and use_gpus else 0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        )
        probe = f"checkpoints/.probe-{secrets.token_hex(8)}"
        name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        pending[probe] = name, task.remote([job.to_json() for job in jobs], probe, cpus if trains else 0)
    for probe, (name, answer) in pending.items():
        try:
            problem = ray.get(answer)
        except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
            continue  # The node has left, as spot nodes do.
        if problem is None and not store.exists(probe):
            problem = f"what it writes to {store} doesn't arrive here. --out must be shared storage or a bucket."
        store.delete(probe)
        if problem:
            raise UserError(f"Node {name}: {problem}")


def _check_node(jobs: list[str], probe: str, threads: int) -> str | None:
    import torch

    try:
        for job in map(Job.from_json, jobs):
            config, _, dataset = open_job(job)
            config = config.resolve(dataset)
            Store(job.out).write(probe, b"")
            if threads:
                torch.set_num_threads(threads)
                prepare(config, dataset)
    except (UserError, ResultsError, ImportError, OSError) as error:
        return str(error)
    return None
