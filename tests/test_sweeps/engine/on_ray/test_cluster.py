import json
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import analysis
from analysis.report import command as report
from cbmcore.store.folder import Folder

from support import cli, figures_of, undisturbed, wait_for


@contextmanager
def quiet_cluster(faulty, monkeypatch, *arguments):
    """A head with one CPU. `tell` gives quiet_cluster.py a command."""
    home = faulty.folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    }
    for name, value in (
        quiet | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16), "HOME": str(home)}
    ).items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, Path(__file__).with_name("quiet_cluster.py"), *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=home, start_new_session=True
    ) as cluster:
        faulty.sessions.append(cluster.pid)
        address, dashboard = cluster.stdout.readline().split(" ")

        def tell(command):
            print(command, file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == "done\n"

        yield SimpleNamespace(address=address, dashboard=dashboard.strip(), tell=tell)


@pytest.fixture
def nodes(faulty, monkeypatch):
    with quiet_cluster(faulty, monkeypatch) as cluster:
        yield cluster


@pytest.mark.slow
def test_a_sweep_on_two_nodes_writes_to_s3_and_survives_losing_one(faulty, bucket, nodes):
    nodes.tell("add 0")
    faulty.arm("hang")
    driver = faulty.start(["hang"], "--seeds", 2, "--address", nodes.address, out=bucket)
    wait_for(lambda: faulty.hanging() == 2)  # One on each node.
    wait_for(lambda: "2 running" in cli("status", bucket))
    nodes.tell("kill")
    wait_for(lambda: faulty.hanging() == 1)
    (faulty.folder / "hang").unlink()
    output = driver.communicate(timeout=200)[0]
    assert (driver.returncode, "on 2 node(s)" in output) == (0, True), output
    assert "hidden" not in output
    assert f"Next: cbmsweep report 's3://{bucket.partition('@')[2]}'" in output

    results = analysis.load(bucket)
    assert results.runs.status.tolist() == ["done", "done"]
    assert faulty.steps("hang") == 2 * 9 * 4 + 2
    assert figures_of(results, results.runs.query("seed == 0").run_id.item()) == undisturbed(faulty, "hang")
    assert report.main([bucket]) == 0
    assert b"Selection score" in Folder(bucket).read("report/index.html")
    for command in (["evaluate", bucket, "--metric", "cka", "--study", faulty.study], ["clean", bucket]):
        assert "hidden" not in cli(*command)
    assert len(analysis.load(bucket).metrics.query("metric == 'cka'")) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that torch can't use")
@pytest.mark.slow
def test_a_gpu_that_never_comes_and_one_that_torch_cannot_use(faulty, nodes):
    nodes.tell("refuse")
    # Eight shapes of config, each asking for a whole GPU. Only one is asked for until a rehearsal has passed.
    flags = ["--address", nodes.address, "--cluster-gpus", 8, "--runs-per-gpu", 1]
    flags += ["--grid", "train.batch_size=" + ",".join(map(str, range(50, 58)))]
    output = cli(*faulty.arguments(["plain"], *flags, "--node-timeout", 3), expect=2)
    assert "Gave up waiting for 1 GPU after 3 s" in output
    assert "MaxSpotInstanceCountExceeded" not in output, "that refusal is older than the sweep"

    driver = faulty.start(["plain"], *flags)
    wait_for(lambda: (faulty.out / "status.json").exists() and "waiting for 1 GPU" in cli("status", faulty.out))
    nodes.tell("refuse")
    wait_for(lambda: "MaxSpotInstanceCountExceeded" in cli("status", faulty.out))
    assert "0 running" in cli("status", faulty.out)
    nodes.tell("add 1")
    output = driver.communicate(timeout=200)[0]
    assert driver.returncode == 2, output
    assert "Ray gave this worker a GPU that torch can't use" in output, output
    assert not list(faulty.out.glob("runs/*"))


@pytest.mark.slow
def test_a_submitted_job_runs_a_users_study_and_its_results_outlast_it(faulty, monkeypatch):
    project = faulty.folder / "project"
    project.joinpath("studies").mkdir(parents=True)
    shutil.copy(faulty.study, project / "studies")
    shutil.copy(faulty.table, project / "table.csv")
    with quiet_cluster(faulty, monkeypatch, "dashboard") as cluster:
        submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", f"http://{cluster.dashboard}"]
        submit += [
            "--working-dir",
            project,
            "--runtime-env-json",
            json.dumps({"env_vars": {"RAY_USAGE_STATS_ENABLED": "0"}}),
        ]
        sweep = [Path(sys.executable).with_name("cbmsweep"), "run", "studies/faulty_study.py", "--data", "table.csv"]
        done = subprocess.run([*submit, "--", *sweep, "--arm", "nan"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 done" in done.stdout, done.stdout + done.stderr
    assert analysis.load(Path.home() / "results/faulty_study").runs.status.tolist() == ["done"]


@pytest.mark.slow
def test_an_actor_with_its_own_environment_keeps_the_drivers_wandb_server(faulty, nodes, monkeypatch):
    """Ray starts W&B's logging actors so, with the key alone."""
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_ENTITY", "lab")
    code = f"""
import os
from sweeps.engine.cluster import connected
with connected({nodes.address!r}):
    import ray
    read = ray.remote(runtime_env={{"env_vars": {{"WANDB_API_KEY": "key"}}}})(lambda: dict(os.environ))
    seen = ray.get(read.remote())
print(seen["WANDB_BASE_URL"], seen["WANDB_ENTITY"])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-2:] == [
        "http://127.0.0.1:9",
        "lab",
    ]
