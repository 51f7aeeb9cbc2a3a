"""What cbmsweep needs of its machine. `make test-oldest` runs this with the lowest version of each dependency."""

import json
import subprocess
import sys
from importlib import metadata

import cbmcore
from sweeps.engine.execution import worker
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import find_study

from support import cli


def test_timm_knows_every_backbone_of_the_main_job():
    for preset in ("quick", "paper"):
        plan = Plan(find_study("mcbm_cub"), preset, Options(dry_run=True), "")
        assert all(setup.config.backbone.family == "timm" for setup in plan.setups())


def test_a_sweep_runs_on_ray_and_is_reported(table, tmp_path):
    assert "0 failed" in cli("run", "custom", "--data", table, "--preset", "smoke", "--arm", "cbm", "--out", tmp_path)
    subprocess.run([sys.executable, "-m", "analysis.report", tmp_path], check=True)
    assert (tmp_path / "report/index.html").is_file()


def test_a_worker_needs_no_installed_cbmsweep(monkeypatch):
    def version(package):
        return metadata.version("not-installed" if package == "cbmsweep" else package)

    monkeypatch.setattr(worker, "version", version)
    assert json.loads(worker._environment.__wrapped__()["versions"])["cbmsweep"] == cbmcore.__version__


def test_windows_is_refused_with_the_way_round():
    code = "import sys; sys.platform = 'win32'; import cbmcore"
    assert "Install it in WSL" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
