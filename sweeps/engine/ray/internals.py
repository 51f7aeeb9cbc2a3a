"""Every name that we use and that Ray doesn't promise to keep. Check this file before allowing a newer Ray.

Ray is imported inside the functions, since it reads its settings when it is first imported.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from sweeps.engine.process_state import environment_with

HEAD_RESOURCE = "node:__internal_head__"
_NAMESPACE = "cbmsweep"


@contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}  # It raises if Ray has renamed one.
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def clusters_disabled() -> AbstractContextManager[None]:
    """Make a Ray that starts meanwhile listen on loopback, even if Ray was imported before its settings were made."""
    from ray._private import ray_constants

    return _replaced(ray_constants, ENABLE_RAY_CLUSTER=False)


def dashboard_at_home(folder: Path) -> AbstractContextManager[None]:
    """Give the dashboard of a Ray that starts meanwhile this home folder. The workers keep the user's."""
    from ray._private.node import Node

    start = Node.start_api_server

    def start_there(node: Any, **settings: Any) -> None:
        with environment_with({"HOME": str(folder)}):
            start(node, **settings)

    return _replaced(Node, start_api_server=start_there)


@contextmanager
def no_monitors() -> Iterator[None]:
    """Start Ray without the three processes that feed a dashboard, and with its smallest agent.

    Ray starts them even when the dashboard is off, and they take longer than all the rest of it.
    """
    from ray._private import utils
    from ray._private.node import Node

    def skip(node: Any, **settings: Any) -> None:
        node._webui_url = None

    with (
        _replaced(Node, start_api_server=skip, start_monitor=skip, start_log_monitor=skip),
        _replaced(utils, get_dashboard_dependency_error=ImportError),
    ):
        yield


def prompt_start() -> AbstractContextManager[None]:
    """A Ray that starts asks only once a second whether its raylet is up. This asks far more often."""
    from ray._private import services
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    get_node = services.get_node

    def get_it_promptly(address: str, node_id: str) -> Any:
        client = GcsClient(address=address)
        deadline = time.monotonic() + 5
        while not client.get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)
        return get_node(address, node_id)

    return _replaced(services, get_node=get_it_promptly)


def actors_from_idle_workers() -> AbstractContextManager[None]:
    """Tune gives its actors a runtime environment, so each needs a new process. On a Ray that we started, the workers
    have inherited the same variables."""
    from ray.tune.execution import class_cache

    return _replaced(class_cache, DEFAULT_ENV_VARS={}, ENV_VARS_TO_PROPAGATE=set())


def no_census_of_callbacks() -> AbstractContextManager[None]:
    """To count its callbacks for usage statistics, Tune imports MLflow and W&B, even when statistics are off."""
    from ray.air._internal import usage

    return _replaced(usage, tag_callbacks=lambda callbacks: False)


def put_value(key: str, value: str) -> None:
    """Write to the head's key-value store, which every node can read."""
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, value, namespace=_NAMESPACE)


def get_value(key: str) -> str:
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def delete_value(key: str) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)


def autoscaler_status() -> Any:
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    return get_cluster_status(ray.get_runtime_context().gcs_address, timeout=5)


def logs_folder() -> Path:
    """Return the folder of this node's Ray logs. On the head it holds the autoscaler's."""
    from ray._private import worker

    return Path(worker._global_node.get_logs_dir_path())


def torch_config(timeout_seconds: int) -> Any:
    """Return a `TorchConfig` whose workers meet through a file if they share a node.

    Torch's usual rendezvous listens on every interface, whatever address it is given.
    """
    import ray
    from ray.train.torch import config

    class FileBackend(config._TorchBackend):
        """Sets up the process group of the workers on one node, and leaves other groups to Ray."""

        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            nodes = worker_group.execute(lambda: ray.get_runtime_context().get_node_id())
            if len(set(nodes)) > 1:
                super().on_start(worker_group, backend_config)
                return
            file = worker_group.execute_single(0, lambda: logs_folder() / f"rendezvous-{secrets.token_hex(8)}")
            worker_group.execute(config._set_torch_distributed_env_vars)
            settings = {
                "backend": "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo",
                "world_size": len(nodes),
                "init_method": f"file://{file}",
                "timeout_s": backend_config.timeout_s,
            }
            ray.get(
                [
                    worker_group.execute_single_async(
                        rank, config._setup_torch_process_group, world_rank=rank, **settings
                    )
                    for rank in range(len(nodes))
                ]
            )

    class FileConfig(config.TorchConfig):
        """A `TorchConfig` with that backend."""

        backend_cls = FileBackend

    return FileConfig(timeout_s=timeout_seconds)


def first_pending_trial(tune_controller: Any) -> Any:
    return next((trial for trial in tune_controller.get_live_trials() if trial.status == trial.PENDING), None)


def forbid_restart(trial: Any) -> None:
    trial.max_failures = 0


def actor_of(trial: Any) -> Any:
    return trial.temporary_state.ray_actor
