"""Real Ray, real processes, real signals."""

import json
import os
import re
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest

import analysis
from cbmcore.config.errors import ResultsError
from cbmcore.store.folder import Folder
from cbmcore.store.lease import Lease
from cbmcore.store.reading import read_status

from support import cli, figures_of, processes_of, undisturbed, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.slow
def test_an_interrupted_or_killed_driver_loses_and_repeats_nothing(faulty):
    arms, committed = ["plain", "hang searched"], {}
    faulty.arm("hang")
    for stop in (signal.SIGINT, signal.SIGKILL):
        driver = faulty.start(arms)
        wait_for(lambda: faulty.hanging() and list(faulty.out.glob("runs/*.parquet")))
        if stop == signal.SIGKILL:
            resumed = r"running: hang searched \w+ \(search, epoch \d/9, loss [\d.]+, validation score [\d.]+, resumed"
            wait_for(lambda resumed=resumed: re.search(resumed, cli("status", faulty.out)))
            assert "Another sweep is writing" in cli(*faulty.arguments(arms), expect=2)
        (os.killpg if stop == signal.SIGINT else os.kill)(
            driver.pid, stop
        )  # A terminal sends Ctrl-C to the whole group.
        assert "Traceback" not in driver.communicate(timeout=90)[0]
        wait_for(lambda driver=driver: not processes_of(driver.pid), 60)
        assert "stopped" in cli("status", faulty.out)
        committed |= {
            file: file.stat().st_mtime_ns for file in faulty.out.glob("runs/*.parquet") if file not in committed
        }
        # The next attempt resumes in the fourth epoch, so its own 14th step comes in the seventh.

    (search,) = faulty.out.glob("search/*.json")
    proposed = json.loads(search.read_text())["proposals"]
    (faulty.folder / "hang").unlink()
    output = cli(*faulty.arguments(arms))
    assert "0 failed, 0 running, 0 waiting" in output
    assert "resumed after epoch" in output
    assert {file: file.stat().st_mtime_ns for file in committed} == committed
    assert json.loads(search.read_text())["proposals"][: len(proposed)] == proposed
    results = analysis.load(faulty.out)
    assert len(results.runs) == 1 + 4 + 1
    assert sorted(results.runs.trial.dropna()) == [0, 1, 2, 3]
    assert not results.history.duplicated(["run_id", "epoch", "split", "metric", "level"]).any()
    assert not list(faulty.out.glob("checkpoints/*"))
    # An epoch has four steps. A run repeats only the two that it took after its last checkpoint, each time it hung.
    epochs = results.runs.epochs[results.runs.arm == "hang searched"].sum()
    hangs = sum(file.stat().st_size for file in faulty.folder.glob("hanging-*"))
    unsaved = faulty.steps("hang") - 4 * epochs - 2 * hangs
    assert hangs >= 2
    assert 0 <= unsaved <= 2 * 4


@pytest.mark.slow
def test_a_dead_worker_nan_and_out_of_memory(faulty):
    arms = ["die", "nan", "memory", "always_die"]
    faulty.arm(*arms)
    assert "2 run(s) failed" in cli(*faulty.arguments(arms), expect=1)
    results = analysis.load(faulty.out)
    runs = results.runs.set_index("arm")
    assert runs.status.to_dict() == {"die": "done", "nan": "diverged", "memory": "failed", "always_die": "failed"}
    assert "The loss term 'fault' was nan at step 2 of 4 in epoch 4" in runs.error["nan"]
    assert "died 4 times" in runs.error["always_die"]
    assert "allocate memory" in cli("status", faulty.out)
    assert faulty.steps("die") == 9 * 4 + 2  # Only the two steps after the last checkpoint were taken twice.
    assert figures_of(results, runs.run_id["die"]) == undisturbed(faulty, "die")

    (faulty.folder / "memory").unlink()
    cli(*faulty.arguments(["memory"], "--retry"))
    assert analysis.load(faulty.out).runs.set_index("arm").status["memory"] == "done"
    assert faulty.steps("memory") == 9 * 4 + 2


@pytest.mark.slow
def test_a_full_disk_stops_the_sweep_and_the_store_still_opens(faulty):
    disk = faulty.folder / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        (faulty.folder / "fill").write_text(str(disk / "filler"))
        arguments = faulty.arguments(["plain", "fill"], "--cpus", len(os.sched_getaffinity(0)), out=disk / "out")
        output = cli(*arguments, expect=2)
        assert "No space left on device" in output
        assert "Once that is mended, this resumes it:\ncbmsweep run" in output
        assert pd.read_parquet(disk / "out/runs").arm.tolist() == ["plain"]
        assert analysis.load(disk / "out").problems == []
    finally:
        subprocess.run(["umount", "-l", disk], check=True)


def test_a_sweep_on_another_machine_keeps_the_store_until_its_heartbeat_stops(tmp_path):
    with Lease(Folder(tmp_path)).held():
        status = read_status(Folder(tmp_path)) | {"host": "elsewhere"}
    (tmp_path / "status.json").write_text(json.dumps(status))
    with pytest.raises(ResultsError, match="on elsewhere"), Lease(Folder(tmp_path)).held():
        pass
    (tmp_path / "status.json").write_text(json.dumps(status | {"updated": status["updated"] - 61}))
    with Lease(Folder(tmp_path)).held():
        assert read_status(Folder(tmp_path))["host"] != "elsewhere"


def test_a_dead_raylet_stops_a_local_sweep_at_once(faulty):
    faulty.arm("hang")
    driver = faulty.start(["hang"])
    wait_for(faulty.hanging)
    (raylet,) = (process for process in psutil.Process(driver.pid).children() if process.name() == "raylet")
    raylet.kill()
    output, _ = driver.communicate(timeout=120)
    assert driver.returncode == 2
    assert "raylet on this machine has died" in output
    assert f"this resumes it:\ncbmsweep run {faulty.study} --data {faulty.table} --preset quick --arm hang" in output
