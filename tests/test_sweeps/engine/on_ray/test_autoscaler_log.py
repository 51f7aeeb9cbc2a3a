import subprocess
import sys
from pathlib import Path

from sweeps.engine.ray.autoscaler_log import AutoscalerLog


def autoscaler(folder, event):
    subprocess.run([sys.executable, Path(__file__).with_name("autoscaler_failures.py"), folder, event], check=True)


def test_the_reason_comes_from_rays_own_log_and_old_failures_do_not_count(tmp_path):
    log = AutoscalerLog(tmp_path)
    assert log.failure() is None

    autoscaler(tmp_path, "refuse")
    assert "could not start a node of type gpu" in log.failure()
    assert "(MaxSpotInstanceCountExceeded): Max spot instance count exceeded." in log.failure()
    assert AutoscalerLog(tmp_path).failure() is None

    autoscaler(tmp_path, "launch")
    assert log.failure() is None

    autoscaler(tmp_path, "setup")
    assert "setup failed at `test -d /no/such/share`" in log.failure()
    log.forget()
    assert log.failure() is None
