"""Packs in a sweep: each run keeps its own result, whatever becomes of its companions."""

import os
import signal
import subprocess

import pandas as pd
import pytest

import analysis
from cbmcore.store.writer import Store
from sweeps import Arm, LogUniform, Study
from sweeps.engine.execution.packs import execute_pack
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile
from sweeps.engine.scheduling.packing import Packer
from sweeps.engine.scheduling.schedule import Schedule

from support import CBMSWEEP, cli, processes_of, sweep_here, wait_for

STUDY = """
import os, pathlib, time

import torch

import cbmcore
from cbmcore.training.packs.pack import Pack
from sweeps import Arm, LogUniform, Study

HERE, train_epoch = pathlib.Path(os.environ["FAULTS"]), Pack.train_epoch


def with_faults(pack):
    with (HERE / "sizes").open("a") as log:
        print(len(pack.trainers), file=log)
    if pack.trainers[0].done == 3 and (HERE / "hang").exists():
        (HERE / "hanging").touch()
        time.sleep(600)
    if len(pack.trainers) > 3 and (HERE / "small").exists():
        raise torch.OutOfMemoryError("CUDA out of memory")
    train_epoch(pack)


Pack.train_epoch = with_faults
STUDY = Study(
    "?",
    [
        Arm("grid", grid={"train.lr": [0.01, 0.02, 0.03, 1e30]}),
        Arm("search", {"model.name": "minimal"}, search={"train.lr": LogUniform(1e-5, 0.1)}),
    ],
    {"data.name": "table", "model.name": "cbm", "train.epochs": 18, "train.optimizer": "sgd", "eval.metrics": ""},
    seeds=3,
    samples=6,
)
"""


@pytest.mark.slow
def test_a_killed_pack_resumes_and_one_without_memory_is_split(table, tmp_path, monkeypatch):
    from cbmcore.training.packs.pack import Pack

    monkeypatch.setenv("FAULTS", str(tmp_path))
    monkeypatch.setattr(Pack, "train_epoch", Pack.train_epoch)
    study = tmp_path / "packed_study.py"
    study.write_text(STUDY)
    command = ["run", study, "--data", table, "--out", tmp_path / "out", "--checkpoint-seconds", 0, "--preset", "quick"]
    (tmp_path / "hang").touch()
    with subprocess.Popen([*CBMSWEEP, *map(str, command)], stdout=subprocess.DEVNULL, start_new_session=True) as sweep:
        try:
            wait_for((tmp_path / "hanging").exists)
            wait_for(lambda: len(list(tmp_path.glob("out/checkpoints/*.safetensors"))) > 2)  # A second pack may lag.
        finally:
            for process in processes_of(sweep.pid):
                os.kill(process, signal.SIGKILL)
    (tmp_path / "hang").rename(tmp_path / "small")
    cli(*command)
    sizes = set(map(int, (tmp_path / "sizes").read_text().split()))
    assert max(sizes) > 3
    assert sizes & {2, 3}

    packed = analysis.load(tmp_path / "out")
    statuses = packed.runs.groupby("arm").status.value_counts()
    assert statuses["grid"].to_dict() == {"done": 9, "diverged": 3}
    assert set(statuses["search"].index) <= {
        "done",
        "pruned",
    }
    sweep_here(study, tmp_path / "alone", "quick", data=table, arms=("grid",))
    alone = analysis.load(tmp_path / "alone")
    for table_name, keys in (
        ("metrics", ["split", "metric", "level"]),
        ("history", ["epoch", "split", "metric", "level"]),
    ):
        ours, theirs = (getattr(results, table_name) for results in (packed, alone))
        theirs = theirs[theirs.run_id.isin(alone.runs.query("status == 'done'").run_id)]
        both = pd.merge(ours, theirs, on=["run_id", *keys])
        assert len(both) == len(theirs)
        assert both.value_x.tolist() == pytest.approx(both.value_y.tolist(), abs=2e-3)


def pack_sizes(arms, table, folder, workers, checkpoint_bytes=10**5, **options):
    study = Study("?", arms, {"data.name": "table", "model.name": "cbm"}, seeds=4, samples=16)
    schedule = Schedule(
        Plan(StudyFile("s", study), "quick", Options(data=table, **options), str(folder)), Store(folder)
    )
    packer, sizes = Packer(schedule), []
    while (job := schedule.peek()) and len(sizes) < 8:
        sizes.append(len([schedule.start(member) for member in packer.pack_for(job, workers, checkpoint_bytes, False)]))
    return sizes


def test_packs_leave_no_worker_idle_and_stay_within_their_limits(table, tmp_path):
    def grid(points):
        return [Arm("a", grid={"train.lr": [(1 + point) / 100 for point in range(points)]})]

    assert pack_sizes(grid(6), table, tmp_path, 2) == [12, 12]
    assert pack_sizes(grid(10), table, tmp_path, 2) == [10] * 4
    assert pack_sizes(grid(2), table, tmp_path, 8) == pack_sizes(grid(2), table, tmp_path, 2, pack=1) == [1] * 8
    assert pack_sizes(grid(2), table, tmp_path, 2, checkpoint_bytes=10**8) == [1] * 8
    assert pack_sizes([Arm("a", grid={"model.head_hidden": [0, 8]})], table, tmp_path, 1) == [4, 4]
    assert pack_sizes([Arm("a", search={"train.lr": LogUniform(1e-3, 0.1)})], table, tmp_path, 2)[0] == 4


def test_runs_of_one_seed_are_packed_together(table, tmp_path):
    arms = [Arm("a", grid={"train.lr": [0.01, 0.02, 0.03]})]
    study = Study("?", arms, {"data.name": "table", "model.name": "cbm"}, seeds=2)
    schedule = Schedule(Plan(StudyFile("s", study), "quick", Options(data=table), str(tmp_path)), Store(tmp_path))
    assert [job.labels.seed for job in Packer(schedule).pack_for(schedule.peek(), 2, 10**5, False)] == [0, 0, 0]


@pytest.mark.parametrize("model", ["cbm", "hard"])
def test_runs_of_a_pack_that_stop_early_at_different_epochs_end_as_they_do_alone(model, table, tmp_path):
    stopping = {"train.schedule": "plateau", "train.plateau_epochs": 1, "train.patience": 3, "train.min_delta": 0.01}
    base = {"data.name": "table", "model.name": model, "train.optimizer": "sgd", "train.keep": "best"} | stopping
    arms = [Arm("rates", grid={"train.lr": [0.03, 0.1, 1.0]})]
    study = Study("?", arms, base | {"eval.metrics": "", "eval.policies": "", "eval.predictions": False}, seeds=1)
    sweep_here(study, tmp_path / "alone", data=table)
    plan = Plan(StudyFile("test", study), "smoke", Options(data=table), str(tmp_path / "packed"))
    execute_pack([plan.jobs.make(point, {}, 0) for point in plan.points], lambda *_: False, lambda _: None)

    def stored(folder):
        runs = pd.read_parquet(folder / "runs").set_index("run_id")[["epochs", "best_epoch"]]
        return runs.sort_index(), pd.read_parquet(folder / "metrics").sort_values(["run_id", "split", "metric"]).value

    (runs, values), (packed_runs, packed_values) = stored(tmp_path / "alone"), stored(tmp_path / "packed")
    assert runs.epochs.nunique() > 1
    pd.testing.assert_frame_equal(packed_runs, runs)
    assert packed_values.tolist() == pytest.approx(values.tolist(), abs=1e-3)
