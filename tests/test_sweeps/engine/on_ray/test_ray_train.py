import os

import psutil
import pytest
import safetensors.torch
import torch

import analysis
from sweeps import Arm, Study
from sweeps.engine.execution.worker import committed_outcome
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile
from sweeps.protocols import AS_PUBLISHED

from support import cli, sweep_here, wait_for


@pytest.mark.slow
def test_ray_train_resumes_a_dead_worker_and_gives_the_weights_of_a_single_one(faulty):
    faulty.arm("die")
    # Corrections in training are drawn by each worker for itself, so two workers can't repeat one's.
    pinned = AS_PUBLISHED | {"model.name": "matryoshka", "model.level_sampling": "random", "train.optimizer": "sgd"}
    flags = [word for key, value in pinned.items() for word in ("--set", f"{key}={value}")]
    cli(*faulty.arguments(["die"], "--workers", 2, *flags))
    (run,) = analysis.load(faulty.out).runs.to_dict("records")
    assert (run["status"], run["workers"], (faulty.folder / "die").exists()) == ("done", 2, False)
    assert faulty.steps("die") <= 2 * (9 * 4 + 2)

    keys = pinned | {key: run[key] for key in ("data.name", "train.epochs", "train.batch_size", "train.lr")}
    sweep_here(Study("?", [Arm("alone")], keys, seeds=1), faulty.folder / "alone", data=faulty.table)
    two, one = (
        safetensors.torch.load_file(next(folder.glob("weights/*"))) for folder in (faulty.out, faulty.folder / "alone")
    )
    torch.testing.assert_close(two, one, atol=1e-4, rtol=1e-4)
    assert analysis.load(faulty.out).metrics.query(
        "metric == 'samples' and split == 'test'"
    ).value.item() == pytest.approx(152)


@pytest.mark.slow
def test_a_pruned_train_run_frees_its_workers_for_the_next(faulty):
    """Each run takes every CPU, so the winner could not start if the pruned trial's worker stayed."""
    (faulty.folder / "two_rates.py").write_text(
        "from sweeps import Arm, LogUniform, Study\n"
        "keys = {'data.name': 'table', 'model.name': 'cbm', 'train.epochs': 9, 'train.lr': 0.05}\n"
        "STUDY = Study('?', [Arm('cbm', search={'train.lr': LogUniform(1e-300, 0.05)})], keys, seeds=1, samples=2)\n"
    )
    cli(
        "run",
        faulty.folder / "two_rates.py",
        "--data",
        faulty.table,
        "--out",
        faulty.out,
        "--workers",
        1,
        "--cpus",
        len(os.sched_getaffinity(0)),
    )
    runs = analysis.load(faulty.out).runs.sort_values("finished")
    assert list(zip(runs.status, runs.epochs, strict=True)) == [("done", 9), ("pruned", 3), ("done", 9)]


def test_a_run_whose_row_never_arrives_is_not_taken_for_done(table, tmp_path):
    study = Study("?", [Arm("cbm")], {"data.name": "table", "model.name": "cbm"})
    plan = Plan(StudyFile("test", study), "smoke", Options(data=table), str(tmp_path))
    with pytest.raises(analysis.ResultsError, match="doesn't arrive here"):
        committed_outcome(plan.jobs.make(plan.points[0], {}, 0))


@pytest.mark.slow
def test_ray_train_does_not_repeat_an_error_and_a_timeout_frees_its_workers(faulty):
    """Each run takes every CPU, so none could start if the worker of the one before it stayed."""
    faulty.arm("hang", "broken")
    flags = ["--workers", 1, "--cpus", len(os.sched_getaffinity(0)), "--run-timeout", 10]
    cli(*faulty.arguments(["hang", "broken", "poison"], *flags), expect=1)  # The last fault isn't armed.
    runs = analysis.load(faulty.out).runs.sort_values("finished")
    assert list(zip(runs.arm, runs.status, strict=True)) == [
        ("hang", "failed"),
        ("broken", "failed"),
        ("poison", "done"),
    ]
    assert "no sign of life" in runs.error.iloc[0]
    assert runs.error.iloc[1].startswith("OSError: Process")
    assert faulty.steps("hang") == faulty.steps("broken") == 14


@pytest.mark.slow
def test_two_workers_on_one_machine_listen_on_loopback_alone(faulty):
    faulty.arm("hang")
    driver = faulty.start(["hang"], "--workers", 2)
    wait_for(lambda: faulty.hanging() == 2)
    workers = [psutil.Process(int(file.name.partition("-")[2])) for file in faulty.folder.glob("hanging-*")]
    sockets = [found for worker in workers for found in worker.net_connections() if found.status == "LISTEN"]
    assert {found.laddr.ip.removeprefix("::ffff:") for found in sockets} == {"127.0.0.1"}
    (faulty.folder / "hang").unlink()
    assert "1 done" in driver.communicate(timeout=200)[0]
