"""A sweep that can't go on usefully stops, and says why. All on real Ray."""

import os
import re
import signal
import sys

import pytest

import analysis

from support import cli, processes_of, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ALL_CPUS = ("--cpus", len(os.sched_getaffinity(0)))


def test_a_config_that_does_not_fit_in_memory_stops_the_sweep_before_any_run(faulty):
    output = cli(*faulty.arguments(["plain", "too_big"]), expect=2)
    assert "arm too_big" in output
    assert "ran out of memory" in output
    assert "raise train.accumulation (now 1)" in output
    assert "lower train.batch_size (now 100)" in output
    assert not list(faulty.out.glob("runs/*"))


@pytest.mark.slow
def test_failures_in_a_row_stop_the_sweep_and_a_poisoned_process_is_not_reused(faulty):
    faulty.arm("poison", "broken")
    output = cli(*faulty.arguments(["poison"], "--seeds", 2, *ALL_CPUS), expect=1)
    runs = analysis.load(faulty.out).runs.sort_values("seed")
    assert runs.status.tolist() == ["failed", "done"]
    assert "device-side assert" in runs.error.iloc[0]
    assert re.search(r"Expected time: \d+ (s|minutes), .*\n.*Expected storage: [\d.]+ MB", output)

    output = cli(*faulty.arguments(["broken"], "--seeds", 9, "--max-failures", 2, *ALL_CPUS), expect=1)
    assert re.search(r"2 runs in a row failed .* The cause of all of them: OSError: Process \d+ lost its disk", output)
    assert faulty.steps("broken") == 2 * 14


@pytest.mark.slow
def test_a_hanging_run_is_reported_and_timed_out_but_a_slow_one_is_not(faulty):
    faulty.arm("hang")
    soon = "from sweeps.engine.scheduling import liveness; liveness.SILENT_AFTER_SECONDS = 4; "
    # The slow arm's one epoch takes 12 s, so only its heartbeat shows that it lives.
    flags = ["--run-timeout", 8, "--set", "train.epochs=2", "--set", "train.batch_size=30"]
    driver = faulty.start(["hang", "slow"], *flags, prelude=soon)
    output = driver.communicate(timeout=200)[0]
    runs = analysis.load(faulty.out).runs.set_index("arm")
    assert (driver.returncode, runs.status.to_dict()) == (1, {"hang": "failed", "slow": "done"}), output
    assert "no sign of life for 8 s" in runs.error["hang"]
    assert faulty.steps("hang") == 14
    assert re.findall(r"The run (\w+)-\w+ has shown no sign of life for 4 s", output) == ["hang"]


@pytest.mark.slow
@pytest.mark.parametrize(("placement", "processes"), [(ALL_CPUS, 1), (("--workers", 2), 2)])
def test_the_hours_run_out_at_a_checkpoint_and_the_sweep_resumes(placement, processes, faulty):
    flags = ["--seeds", 2, "--set", "train.epochs=6", "--checkpoint-seconds", 3600, *placement]
    # The sweep's clock is put forward once the first run is under way, however long Ray takes to start.
    clock = (
        "import pathlib, time, types; from sweeps.engine.scheduling import limits; "
        f"steps = pathlib.Path({str(faulty.folder / 'steps-slow')!r}); "
        "limits.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 7200 * steps.exists()); "
    )
    driver = faulty.start(["slow"], *flags, "--max-hours", 2, prelude=clock)
    output = driver.communicate(timeout=200)[0]
    assert driver.returncode == 0, output
    assert "The time is up (--max-hours 2).\nThe same command resumes it." in output, output
    assert "0 done, 0 failed, 0 running, 2 waiting" in output
    assert "stopped" in cli("status", faulty.out)
    assert [file.suffix for file in faulty.out.glob("checkpoints/*")] == [".safetensors"]
    assert 0 < faulty.steps("slow") < processes * 6 * 4

    faulty.arm("hurry")
    assert "2 done" in cli(*faulty.arguments(["slow"], *flags, "--max-hours", 2))
    assert faulty.steps("slow") == processes * 2 * 6 * 4


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)])
def test_a_signal_ends_a_sweep_as_ctrl_c_does_and_a_confined_sweep_keeps_to_its_cpus(stop, faulty):
    """Also with a TMPDIR that is too long for a socket's path."""
    long = faulty.folder / ("long" * 20)
    long.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "RAY_TMPDIR"} | {"TMPDIR": str(long)}
    one_cpu = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); "
    faulty.arm("hang")
    driver = faulty.start(["hang"], "--seeds", 2, "--pack", 1, "--address", "local", prelude=one_cpu, env=environment)
    wait_for(lambda: faulty.hanging() or driver.poll() is not None)
    wait_for(lambda: "1 running, 1 waiting" in cli("status", faulty.out), 30)
    (os.killpg if stop == signal.SIGHUP else os.kill)(driver.pid, stop)  # A closing terminal tells the whole group.
    output = driver.communicate(timeout=90)[0]
    assert "Interrupted. The same command resumes the sweep." in output
    assert "Traceback" not in output
    assert driver.returncode == 130
    wait_for(lambda: not processes_of(driver.pid), 60)
    assert "stopped" in cli("status", faulty.out)
    assert not list(faulty.out.glob("runs/*"))


@pytest.mark.slow
def test_a_failed_download_is_tried_again_and_fails_no_run(faulty):
    faulty.arm("offline")
    assert "1 done, 0 failed" in cli(*faulty.arguments(["offline"]))
    assert not (faulty.folder / "offline").exists()
