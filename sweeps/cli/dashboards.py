"""The views of a sweep in progress: TensorBoard, optuna-dashboard, MLflow and Weights & Biases."""

import os
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from cbmcore.config.errors import UserError
from cbmcore.store.lease import JOURNAL_FILE
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan

_EVENTS = "tensorboard"
_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # While a logger waits for its server, so do the runs.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}


def fresh_journal(folder: Path) -> JournalStorage:
    """Start an empty Optuna journal. Searches rebuild their studies from the store, so an old one can go."""
    for name in (JOURNAL_FILE, f"{JOURNAL_FILE}.lock"):
        (folder / name).unlink(missing_ok=True)
    return JournalStorage(JournalFileBackend(str(folder / JOURNAL_FILE)))


def require_loggers(options: Options) -> None:
    for name in options.log:
        if find_spec(name) is None:
            raise UserError(f"--log {name} needs its extra. In cbmsweep's folder, run: pip install '.[{name}]'")


def commands(options: Options, folder: Path) -> list[str]:
    """Return the command that opens each viewer."""
    lines = []
    if options.dashboard:
        lines.append(f"TensorBoard:   {shlex.join(['tensorboard', '--logdir', str(folder / _EVENTS)])}")
        lines.append(f"Optuna:        {shlex.join(['optuna-dashboard', str(folder / JOURNAL_FILE)])}")
    if "mlflow" in options.log and "MLFLOW_TRACKING_URI" not in os.environ:
        lines.append(f"MLflow:        {shlex.join(['mlflow', 'ui', '--backend-store-uri', _mlflow_store(folder)])}")
    return lines


def _mlflow_store(folder: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder / 'mlflow.db'}"


def callbacks(plan: Plan, folder: Path) -> list[Any]:
    """Build the Tune callbacks that the options ask for. Ray must have started."""
    options = plan.options
    study = plan.file.name
    found = list(options.callbacks)
    if options.dashboard:
        from sweeps.engine.ray.viewers import NamedTasks, TensorBoard

        varied = dict.fromkeys(key for point in plan.selected_points for key in (*point.place, *point.searched_keys))
        found += [TensorBoard(folder / _EVENTS, ["arm", "role", "seed", *varied]), NamedTasks()]
    if "mlflow" in options.log:
        os.environ.update(_MLFLOW_DEFAULTS | os.environ)
        from sweeps.engine.ray.mlflow import MlflowLogger

        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", study)
        found.append(MlflowLogger(_mlflow_store(folder), experiment_name=experiment))
    if "wandb" in options.log:
        from ray.air.integrations.wandb import WandbLoggerCallback

        # Its logging processes don't inherit this one's environment on a cluster.
        settings = {"mode": os.environ.get("WANDB_MODE"), "dir": os.environ.get("WANDB_DIR", str(folder))}
        project = os.environ.get("WANDB_PROJECT", "cbmsweep")
        found.append(WandbLoggerCallback(project, group=study, upload_timeout=120, **settings))
    return found
