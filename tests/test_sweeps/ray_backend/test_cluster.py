import secrets
import subprocess
import sys
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

import analysis
from analysis import report
from analysis.store.folder import Folder

from support import cli, figures_of, undisturbed, wait_for


@pytest.fixture
def bucket(monkeypatch):
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in (keys | {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = "127.0.0.1:{1}".format(*server.get_host_and_port())
    boto3.client("s3", endpoint_url=f"http://{endpoint}").create_bucket(Bucket="results")
    yield f"s3://test:hidden@results/sweep?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    server.stop()


@pytest.fixture
def nodes(faulty, bucket, monkeypatch):
    (home := faulty.folder / "home").mkdir()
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
    command = [sys.executable, Path(__file__).with_name("two_nodes.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=home, start_new_session=True
    ) as cluster:
        faulty.sessions.append(cluster.pid)
        cluster.address = cluster.stdout.readline().strip()
        yield cluster


def test_a_sweep_on_two_nodes_writes_to_s3_and_survives_losing_one(faulty, bucket, nodes):
    faulty.arm("hang")
    driver = faulty.start(["hang"], "--seeds", 2, "--address", nodes.address, out=bucket)
    wait_for(lambda: faulty.hanging() == 2)  # One on each node.
    assert "2 running" in cli("status", bucket)
    print("kill", file=nodes.stdin, flush=True)
    wait_for(lambda: faulty.hanging() == 1)
    (faulty.folder / "hang").unlink()
    output = driver.communicate(timeout=200)[0]
    assert (driver.returncode, "on 2 node(s)" in output) == (0, True), output
    assert "hidden" not in output and bucket.partition("@")[2] in output.splitlines()[-1]

    results = analysis.load(bucket)
    assert results.runs.status.tolist() == ["done", "done"]
    assert faulty.steps("hang") == 2 * 9 * 4 + 2
    assert figures_of(results, results.runs.query("seed == 0").run_id.item()) == undisturbed(faulty, "hang")
    assert report.main([bucket]) == 0
    assert b"The best config per model" in Folder(bucket).read("report/index.html")
    for command in (["evaluate", bucket, "--metric", "cka", "--study", faulty.study], ["clean", bucket]):
        assert "hidden" not in cli(*command)
    assert len(analysis.load(bucket).metrics.query("metric == 'cka'")) == 2
