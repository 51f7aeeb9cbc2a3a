"""Joining a Ray cluster, or starting one that stays on this machine. Ray is imported only once its settings are
made."""

import json
import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from cbmcore.config.errors import UserError
from cbmcore.runtime.cache import DOWNLOADS_VARIABLE
from sweeps.engine.planning.capacity import Capacity
from sweeps.engine.planning.source_text import OUR_PACKAGES
from sweeps.engine.process_state import environment_with
from sweeps.engine.ray import internals, watchdog

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # Otherwise a worker that is given no GPU sees all of its node's.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # It would send a run's prints to Ray's log, past the run's own.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}
_FORWARDED = (DOWNLOADS_VARIABLE, "WANDB_BASE_URL", "WANDB_ENTITY")
"""The driver's variables that a cluster's workers need too. Ray forwards W&B's key, but not its server."""
_LONGEST_TEMP_FOLDER = 25  # A socket's path may have 103 bytes, and Ray adds nearly 80.


def existing_address(given: str | None) -> str | None:
    """Return the cluster to join: `--address`, else `RAY_ADDRESS`, else one that is running on this machine."""
    address = given or os.environ.get("RAY_ADDRESS")
    if address == "local":
        return None
    if address and address != "auto":
        if "://" in address or not _answers(address):
            raise UserError(f"No Ray head answers at {address}. Give the HOST:PORT that `ray start --head` printed.")
        return address
    marker = Path(_temp_folder()) / "ray" / "ray_current_cluster"
    marked = marker.read_text().strip() if os.access(marker, os.R_OK) else ""
    if marked and _answers(marked):
        return marked
    if address:
        raise UserError("No Ray cluster is running on this machine. Start one, or leave --address out.")
    return None


def _temp_folder() -> str:
    """Return the temporary folder that Ray uses."""
    return os.environ.get("RAY_TMPDIR") or (os.environ.get("TMPDIR") if sys.platform == "linux" else None) or "/tmp"


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


def local_capacity() -> Capacity:
    import torch

    return Capacity(((_allowed_cpus(), torch.cuda.device_count()),))


def _allowed_cpus() -> int:
    """Count the CPUs that this process may use. Ray doesn't notice the limit that `taskset` or Slurm sets."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def live_capacity() -> Capacity:
    from sweeps.engine.ray import nodes  # Imports Ray, which must wait for its settings.

    return nodes.live_capacity()


def require_local_raylet() -> None:
    """Stop the sweep if the local Ray's only node has died, since no autoscaler will replace it."""
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            if process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE:
                return
    raise UserError("Ray's raylet on this machine has died. Something killed it, perhaps for want of memory.")


def job_environment() -> dict[str, Any]:
    """The runtime environment that `ray job submit` gave this process, if it started it."""
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})


def lasting_location(out: str) -> str:
    """Return where `--out` points.

    In a Ray job, whose working directory is deleted, it is relative to the home folder.
    """
    if "working_dir" not in job_environment() or "://" in out:
        return out
    folder = Path.home() / Path(out).expanduser()
    if folder.resolve().is_relative_to(Path.cwd().resolve()):
        raise UserError(f"--out {out} is in this job's working directory, which Ray deletes. Choose shared storage.")
    return str(folder)


@contextmanager
def connected(
    address: str | None, stage: Callable[[Path], None] | None = None, dashboard: bool = False, preload: bool = False
) -> Iterator[list[str]]:
    """Join a cluster or start a local Ray, and yield lines on how to reach the dashboard.

    `stage` fills a folder of code.

    With `preload`, a Ray that starts here has a worker for each CPU import what a trial needs, without waiting for one.
    """
    os.environ.update(_SETTINGS)
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise UserError("This process is already connected to Ray. Call ray.shutdown(), and give its address instead.")
    with (
        nullcontext() if address else confined_to_this_machine(),
        tempfile.TemporaryDirectory(prefix="cbmsweep-") as folder,
    ):
        scratch = Path(folder)
        code = scratch / "code"
        code.mkdir()
        if stage:
            stage(code)
        others = set(psutil.Process().children(recursive=True))
        hints = _join(address, code) if address else _start_quietly(scratch, code, dashboard, preload)
        import ray

        with watchdog.watching(list(set(psutil.Process().children(recursive=True)) - others)):
            try:
                with internals.actors_from_idle_workers() if preload else nullcontext():
                    yield hints
            finally:
                ray.shutdown()


def _join(address: str, code: Path) -> list[str]:
    import ray

    # The workers run this very copy of the project, whatever is installed on them.
    packages = [str(Path(import_module(package).__file__ or "").parent) for package in OUR_PACKAGES]
    job = job_environment()
    variables = _SETTINGS | {name: os.environ[name] for name in _FORWARDED if name in os.environ}
    environment: dict[str, Any] = {"py_modules": [*packages, *job.get("py_modules", [])], "env_vars": variables}
    os.environ["RAY_OVERRIDE_JOB_RUNTIME_ENV"] = "1"  # Ray otherwise refuses a key that the job has set too.
    if "working_dir" in job:  # It stays, since the data may be in it.
        environment["py_modules"] += map(str, code.iterdir())
    elif any(code.iterdir()):
        environment["working_dir"] = str(code)
    try:
        context = ray.init(address, runtime_env=environment, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"Could not join Ray at {address}: {str(error).splitlines()[0]}") from None
    where = f"http://{context.dashboard_url} on the head" if context.dashboard_url else "not running on this cluster"
    return [f"Ray dashboard: {where}. From your own machine: ray dashboard cluster.yaml"]


@contextmanager
def confined_to_this_machine() -> Iterator[None]:
    """Keep a Ray that starts meanwhile on loopback, even if a user's callback has imported Ray already."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with internals.clusters_disabled():
        yield


@cache
def _token() -> str:
    """Return this process's one token, since Ray keeps the first that it is given."""
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)


def _start_quietly(scratch: Path, code: Path, dashboard: bool, preload: bool) -> list[str]:
    """Start a Ray that sends nothing off this machine.

    A bare `ray.init()` listens on the machine's outside address, and its dashboard asks the clouds' metadata
    services who they are unless `~/ray_bootstrap_config.yaml` names a provider.
    """
    os.environ["RAY_AUTH_TOKEN"] = _token()
    (scratch / "token").write_text(_token())
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    if len(os.fsencode(_temp_folder())) > _LONGEST_TEMP_FOLDER:
        os.environ["RAY_TMPDIR"] = "/tmp"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    # The workers inherit these. As a runtime environment, they would make Ray start each worker twice.
    variables = {
        "PYTHONPATH": os.pathsep.join([str(code), *filter(None, sys.path)]),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if preload:
        variables |= {
            "RAY_preload_python_modules": "sweeps.engine.ray.preload",
            "RAY_idle_worker_killing_time_threshold_ms": "60000",  # They idle until Tune has reserved their CPUs.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),  # Ray would set it too late for torch.
        }
    import ray

    with (
        environment_with(variables),
        internals.prompt_start(),
        internals.dashboard_at_home(scratch) if dashboard else internals.no_monitors(),
    ):
        context = ray.init(
            "local",
            num_cpus=_allowed_cpus() if _allowed_cpus() != os.cpu_count() else None,  # Ray reads a container's limit.
            include_dashboard=dashboard,
            dashboard_host="127.0.0.1",
            object_store_memory=200 * 2**20,  # Data reaches the workers through files.
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    return [f"Ray dashboard: http://{context.dashboard_url}  (its token: cat {scratch / 'token'})"]
