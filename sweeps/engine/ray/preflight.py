"""Checks and preparation before any training: data, caches, weights, the store and the disk."""

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError
from cbmcore.data.dataset import Dataset
from cbmcore.models.encoders.pipeline import trained_parameters
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import require_disk
from cbmcore.store.writer import Store
from cbmcore.training.config import RunConfig
from cbmcore.training.features import Extraction
from cbmcore.training.network import sketch_model
from cbmcore.training.run import extractions, prepare_caches
from sweeps.engine.execution.worker import open_job
from sweeps.engine.planning.job import Job

_PROBLEMS = (UserError, ImportError, OSError)


def sharing_caches(jobs: Iterable[Job]) -> list[Job]:
    """Return one job for each set of cached inputs that the jobs share."""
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


def check_disk(store: Store, runs: list[tuple[RunConfig, Dataset]], kept: int, at_once: int) -> None:
    """Refuse a sweep whose weights and checkpoints wouldn't fit on the disk.

    Kept weights take 4 bytes a parameter. A checkpoint with Adam's moments takes 12, twice over while it is being
    replaced.
    """
    if not store.is_local:
        return
    parameters = max(_parameters(*run) for run in runs)
    what = (
        f"Storing {kept} weight files and {at_once} checkpoints, ({kept} x 4 + {at_once} x 24) bytes x {parameters:,} "
        "parameters,"
    )
    require_disk(Path(store.root), (4 * kept + 24 * at_once) * parameters, what)


def _parameters(config: RunConfig, dataset: Dataset) -> int:
    in_model = sum(parameter.numel() for parameter in sketch_model(config, dataset).parameters())
    return in_model + trained_parameters(config.backbone, dataset.inputs)


def check_nodes(jobs: list[Job], store: Store, use_gpus: bool) -> None:
    """Check that every live node can read the data and write the store, and fill the caches where runs will train.

    A node that the autoscaler adds later fills its caches in its first run, while its other runs wait.
    """
    import ray

    from sweeps.engine.ray.shared_features import share_out

    actors = {name: _actor_on(node, use_gpus) for name, node in _live_nodes().items()}
    probes = {name: f"checkpoints/.probe-{secrets.token_hex(8)}" for name in actors}
    texts = [job.to_json() for job in jobs]
    try:
        caches = _answers({name: actor.check.remote(texts, probes[name]) for name, actor in actors.items()})
        for name in caches:
            if not store.exists(probes[name]):
                raise UserError(
                    f"Node {name}: what it writes to {store} doesn't arrive here. --out must be shared storage or a "
                    "bucket."
                )
        for key, cache in {key: cache for of_node in caches.values() for key, cache in of_node.items()}.items():
            share_out(
                key,
                cache.starts,
                {actors[name]: of_node[key].missing for name, of_node in caches.items() if key in of_node},
            )
        _answers({name: actors[name].prepare.remote() for name in caches})
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, _PROBLEMS):
            raise UserError(str(error.cause)) from None
        raise
    finally:
        for name, actor in actors.items():
            ray.kill(actor)
            store.delete(probes[name])


def _live_nodes() -> dict[str, dict[str, Any]]:
    import ray

    nodes = [node for node in ray.nodes() if node["Alive"]]
    return {f"{n['NodeManagerHostname']} ({n['NodeManagerAddress']}, {n['NodeID'][:6]})": n for n in nodes}


def _actor_on(node: dict[str, Any], use_gpus: bool) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    cpus = int(node["Resources"].get("CPU", 0))
    trains = node["Resources"].get("GPU" if use_gpus else "CPU", 0) > 0
    actor = ray.remote(_OnNode).options(
        num_cpus=1 if trains and cpus else 0,
        num_gpus=0.01 if trains and use_gpus else 0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
    )
    return actor.remote(cpus if trains else 0)


def _answers(asked: dict[str, Any]) -> dict[str, Any]:
    """Collect each node's answer. A node that has left, as spot nodes do, gives none."""
    import ray

    from sweeps.engine.ray.shared_features import NODE_LOST

    answers = {}
    for name, answer in asked.items():
        try:
            answers[name] = ray.get(answer)
        except NODE_LOST:
            continue
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, _PROBLEMS):
                raise UserError(f"Node {name}: {error.cause}") from None
            raise
    return answers


class _FeatureCache(NamedTuple):
    """The shards of one feature cache, and those that a node lacks."""

    starts: range
    missing: set[int]


class _OnNode:
    """An actor that checks and prepares one node. `threads` is 0 on a node where no run will train."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._runs: list[tuple[RunConfig, Dataset]] = []
        self._extractions: dict[str, Extraction] = {}

    def check(self, jobs: list[str], probe: str) -> dict[str, _FeatureCache]:
        for job in map(Job.from_json, jobs):
            config, _, dataset = open_job(job)
            config = config.resolve(dataset)
            Store(job.out).write(probe, b"")
            if self._threads:
                torch.set_num_threads(self._threads)
                self._runs.append((config, dataset))
        self._extractions = extractions(self._runs)
        return {
            key: _FeatureCache(extraction.starts, set(extraction.missing_shards()))
            for key, extraction in self._extractions.items()
        }

    def shard(self, key: str, start: int) -> dict[str, Array]:
        return self._extractions[key].shard(start)

    def keep(self, key: str, start: int, features: dict[str, Array]) -> None:
        self._extractions[key].shard(start, features)

    def prepare(self) -> None:
        prepare_caches(self._runs)
