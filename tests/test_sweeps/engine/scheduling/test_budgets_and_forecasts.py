"""Budgets, forecasts and checkpoint spacing, without Ray."""

import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import yaml

import analysis
from cbmcore import UserError
from cbmcore.store.writer import Store
from cbmcore.training.loop import Trainer
from sweeps import Arm, LogUniform, Study
from sweeps.engine.execution import training
from sweeps.engine.execution.failures import death, is_from_lost_peer, message_for
from sweeps.engine.execution.messages import Timing
from sweeps.engine.execution.timing import time_steps
from sweeps.engine.execution.training import checkpoint_interval
from sweeps.engine.execution.worker import execute, record_failure
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile
from sweeps.engine.scheduling.forecast import TimingQueue
from sweeps.engine.scheduling.limits import Limits
from sweeps.engine.scheduling.schedule import Schedule

import support
from support import ROOT, invoke, sweep_here

KEYS = {"data.name": "table", "model.name": "cbm", "train.epochs": 2, "eval.policies": ""}
SEARCH = Study("?", [Arm("a", search={"train.lr": LogUniform(1e-3, 0.1)})], KEYS, seeds=1, samples=3)


def schedule_of(study, table, out, **options):
    return Schedule(Plan(StudyFile("test", study), "quick", Options(data=table, **options), str(out)), Store(out))


@pytest.mark.parametrize(
    ("error", "failing", "trials"),
    [
        (OSError("a lost disk"), {0, 2}, 5),
        (torch.OutOfMemoryError("CUDA"), {0, 2}, 3),
        (UserError("too wide"), {1}, 3),
        (OSError("a lost disk"), range(99), 6),
    ],
)
def test_a_failed_trial_spends_budget_only_if_its_config_was_at_fault(
    error, failing, trials, table, tmp_path, monkeypatch
):
    def fail_some(job, report):
        return record_failure(job, message_for(error, job)) if job.labels.trial in failing else execute(job, report)

    monkeypatch.setattr(support, "execute", fail_some)
    sweep_here(SEARCH, tmp_path, data=table)
    assert (analysis.load(tmp_path).runs.role == "search").sum() == trials
    assert sweep_here(SEARCH, tmp_path, data=table).trained == []
    monkeypatch.undo()
    sweep_here(SEARCH, tmp_path, data=table, retry=True)
    assert analysis.load(tmp_path).runs.query("role == 'search'").status.tolist() == ["done"] * 3


def test_only_failures_in_a_row_count():
    limits = Limits(Options(max_failures=3))
    for status, error in [("failed", "a"), ("failed", "a"), ("diverged", "nan"), ("failed", "GPU 1"), ("failed", "b")]:
        limits.count(SimpleNamespace(status=status, error=error))
        assert limits.reached() is None
    limits.count(SimpleNamespace(status="failed", error="GPU 2\nits traceback"))
    assert limits.reached().endswith("The cause of 2 of them: GPU 1")


def test_kinds_of_failure(table, tmp_path):
    job = schedule_of(SEARCH, table, tmp_path).peek()
    assert death(RuntimeError("killed due to the node running low on memory"), job).cause == "memory"
    assert death(RuntimeError("its node left"), job).cause == "other"
    assert is_from_lost_peer(RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer"))
    assert not is_from_lost_peer(RuntimeError("mat1 and mat2 shapes cannot be multiplied"))


def test_each_shape_is_timed_once_and_the_forecast_counts_every_run(table, tmp_path):
    grid = {"train.epochs": [2, 6], "model.dropout": [0, 0.5], "train.batch_size": [32, 64]}
    study = replace(SEARCH, arms=[*SEARCH.arms, Arm("b", grid=grid)], seeds=2)
    rehearsals = TimingQueue(schedule_of(study, table, tmp_path))
    assert sorted(job.config["train.batch_size"] for job in rehearsals.waiting) == [32, 64, 128]
    for job in rehearsals.waiting:
        rehearsals.add(job, Timing(10 * job.config["train.epochs"], 1000, 10**9, 100))
    forecast = rehearsals.forecast(lambda job: 4)
    epochs = (3 + 2) * 2 + 2 * 4 * (2 + 6)
    assert (forecast.run_seconds, forecast.sweep_seconds) == pytest.approx((10 * epochs, 10 * epochs / 4))
    assert (forecast.results_bytes, forecast.checkpoint_seconds) == (pytest.approx(18 * 1100), 1800)

    sweep_here(study, tmp_path, data=table)
    assert not TimingQueue(schedule_of(study, table, tmp_path, pinned={"eval.metrics": "cka"})).waiting


def test_a_timing_stores_nothing_and_counts_the_steps_of_each_phase(table, tmp_path, monkeypatch):
    keys = KEYS | {"train.mode": "sequential", "train.head_epochs": 5, "train.batch_size": 100}
    job = schedule_of(Study("?", [Arm("a")], keys, seeds=1), table, tmp_path).peek()
    take_steps = Trainer.seconds_per_step
    monkeypatch.setattr(Trainer, "seconds_per_step", lambda *given: take_steps(*given) and 1000)
    found = time_steps(job)
    assert found.seconds == pytest.approx((2 + 5) * 4 * 1000, rel=0.01)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert found.weights_bytes > 4 * 176
    assert found.checkpoint_bytes > found.weights_bytes


@pytest.mark.parametrize(("size", "to_write"), [(1e6, 0.01), (175e6, 2), (690e6, 7), (5e6, 30)])
def test_checkpoints_take_under_2_percent_of_the_time_and_2_gb_an_hour(size, to_write):
    interval = checkpoint_interval(size, to_write)
    assert interval >= 60
    assert to_write / (interval + to_write) < 0.02
    assert size * 3600 / interval <= 2.001e9


def test_a_run_spaces_its_checkpoints_by_how_long_they_take(table, tmp_path, monkeypatch):
    now, saved, write = [0.0], [], Store.write

    def slowly(store, name, data):
        if name.endswith(".safetensors") and name.startswith("checkpoints"):
            saved.append(now[0])
            now[0] += 4
        write(store, name, data)

    def half_a_minute(epoch):
        now[0] += 30
        return False

    clock = SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr(training, "time", clock)
    monkeypatch.setattr("sweeps.engine.execution.worker.time", clock)
    monkeypatch.setattr(Store, "write", slowly)
    job = schedule_of(Study("?", [Arm("a")], KEYS | {"train.epochs": 18}, seeds=1), table, tmp_path).peek()
    execute(job.dispatched(report_seconds=0), half_a_minute)
    assert saved == [60, 60 + 4 + 210, 60 + 2 * (4 + 210)]


def test_the_rayjob_example_states_its_clusters_size_and_gets_the_paper_preset(tmp_path):
    spec = yaml.safe_load((ROOT / "examples/rayjob.yaml").read_text())["spec"]
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = group["template"]["spec"]["containers"]
    gpus = group["maxReplicas"] * int(container["resources"]["limits"]["nvidia.com/gpu"])
    output = invoke(*shlex.split(spec["entrypoint"])[1:], "--out", tmp_path, "--dry-run")
    assert f"preset paper (the cluster has or can start GPUs), on a cluster with 32 CPUs and {gpus} GPUs" in output
