"""Every name that we use and that Ray doesn't promise to keep. Check this file before allowing a newer Ray.

Ray is imported inside the functions, since it reads its settings when it is first imported.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

HEAD_RESOURCE = "node:__internal_head__"
_NAMESPACE = "cbmsweep"


@contextmanager
def clusters_disabled() -> Iterator[None]:
    """Make a Ray that starts meanwhile listen on loopback, even if Ray was imported before its settings were made."""
    from ray._private import ray_constants

    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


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


def first_pending_trial(tune_controller: Any) -> Any:
    return next((trial for trial in tune_controller.get_live_trials() if trial.status == trial.PENDING), None)


def forbid_restart(trial: Any) -> None:
    trial.max_failures = 0


def actor_of(trial: Any) -> Any:
    return trial.temporary_state.ray_actor
