"""`make test-install`: from a wheel and from a git URL, each in a new venv, run from an unrelated folder."""

import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_sweeps_and_reports(source, tmp_path):
    def run(*command):
        return subprocess.run(
            list(map(str, command)), cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    run(
        "venv/bin/pip",
        "install",
        "-q",
        "-c",
        ROOT / "constraints.txt",
        *(tmp_path.glob("dist/*.whl") if source == "wheel" else [f"git+{ROOT.as_uri()}"]),
    )
    assert run("venv/bin/cbmsweep", "--version").startswith("cbmsweep 0.")
    assert "0 failed" in run("venv/bin/cbmsweep", "run", "demo", "--preset", "smoke")
    run("venv/bin/python", "-m", "analysis.report")
    assert list((tmp_path / "results/report").glob("*/tables/*.md"))
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    checked_in = run("git", "-C", ROOT, "ls-files", "cbmcore", "sweeps", "analysis").splitlines()
    assert [name for name in checked_in if not (packages / name).exists()] == []
    check = "from analysis.stats.papers import published_ranking as r; assert len(r('cub')) == 112"
    run("venv/bin/python", "-c", check)
    subprocess.run(["rm", "-rf", tmp_path / "venv"], check=True)  # It takes several GB.
