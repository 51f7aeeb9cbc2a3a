"""What Tune's callbacks and the tools built on them see of a sweep."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from tensorboard.util.tensor_util import make_ndarray

import analysis

SCRIPT = """
import json, sys
from ray import tune
from sweeps import Arm, LogUniform, Study


class Collecting(tune.Callback):
    seen = {}

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.seen.setdefault(str(trial), {"config": trial.config, "results": []})["results"].append(result)


class Failing(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        raise ConnectionError("the server is down")


keys = {"data.name": "table", "model.name": "cbm", "train.epochs": 3}
study = Study("?", [Arm("cbm", search={"train.lr": LogUniform(0.001, 0.05)})], keys, seeds=1, samples=2, name="logged")
study.run(data=sys.argv[1], out="out", dashboard=True, log=["mlflow", "wandb"], callbacks=[Failing(), Collecting()])
open("seen.json", "w").write(json.dumps(Collecting.seen, default=str))
"""
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
ONLY_LOOPBACK = ["unshare", "--net", "--map-root-user", sys.executable, "-c"]
LOOPBACK_UP = """
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running.
"""


@pytest.mark.slow
def test_callbacks_tensorboard_mlflow_and_wandb_see_each_runs_keys_and_objective(table, tmp_path):
    if sys.platform != "linux" or subprocess.run([*ONLY_LOOPBACK, LOOPBACK_UP], capture_output=True).returncode:
        pytest.skip("needs a network namespace, so that no tracker can reach out")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))}
    environment |= OFFLINE | {"HOME": str(tmp_path)}
    command = [*ONLY_LOOPBACK, LOOPBACK_UP + SCRIPT, table]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (
        "Failing.on_trial_result raised ConnectionError: the server is down. The sweep goes on without" in done.stdout
    )
    assert done.stdout.count("Warning") == 3, done.stdout

    out = tmp_path / "out"
    runs = analysis.load(out).runs
    expected = {f"cbm-{row['run_id']}": (row["train.lr"], row["objective"]) for row in runs.to_dict("records")}
    assert runs.status.tolist() == ["done"] * 3

    seen = json.loads((tmp_path / "seen.json").read_text())
    assert {name: (s["config"]["train.lr"], s["results"][-1]["objective"]) for name, s in seen.items()} == expected
    for trial in seen.values():
        assert [result["training_iteration"] for result in trial["results"]] == [1, 2, 3, 3]
        assert {"loss", "val_accuracy", "val_score"} <= trial["results"][-1].keys()
        assert "message" not in trial["results"][-1]

    assert sorted(folder.name for folder in (out / "tensorboard").iterdir()) == sorted(expected)
    for name, values in expected.items():
        events = EventAccumulator(str(out / "tensorboard" / name)).Reload()
        (start,) = events.PluginTagToContent("hparams").values()
        rate = parse_session_start_info_plugin_data(start).hparams["train.lr"].number_value
        assert (rate, make_ndarray(events.Tensors("objective")[-1].tensor_proto)) == pytest.approx(values)

    with closing(sqlite3.connect(out / "mlflow.db")) as database:
        logged = database.execute(
            "select name, p.value, m.value from runs join params p using (run_uuid) join metrics m using (run_uuid) "
            "where p.key = 'train.lr' and m.key = 'objective' and status = 'FINISHED'"
        )
        assert {name: (float(rate), objective) for name, rate, objective in logged} == expected

    files = [file.read_bytes() for file in out.glob("wandb/offline-run-*/*.wandb")]
    for name, (rate, objective) in expected.items():
        (own,) = (file for file in files if name.encode() in file)
        assert b"train.lr" in own
        assert str(rate).encode() in own
        assert str(objective).encode() in own


def test_ray_stays_on_loopback_even_if_a_callback_imported_it_first():
    code = (
        "import ray.tune; from sweeps.engine.cluster import confined_to_this_machine\n"
        "with confined_to_this_machine(): assert ray.util.get_node_ip_address() == '127.0.0.1'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_mlflow_takes_a_metric_with_an_at_sign(tmp_path):
    code = """
from unittest.mock import MagicMock
from sweeps.engine.ray.mlflow import MlflowLogger
logger = MlflowLogger("sqlite:///mlflow.db", experiment_name="study")
logger.setup()
trial = MagicMock(config={})
logger.log_trial_start(trial)
logger.log_trial_result(0, trial, {"training_iteration": 1, "val_accuracy@8": 0.5})
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | OFFLINE, check=True)
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
        assert ("val_accuracy_at_8", 0.5) in database.execute("select key, value from metrics").fetchall()
