import os
import shutil
import sys
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import cbmcore.api  # noqa: F401  Creates the registries.
from cbmcore.config.registry import REGISTRIES

from edited_project import Project
from support import blobs


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """A cache of its own, and no way to find a Ray cluster that the developer has running."""
    torch.set_num_threads(1)
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short,
    ):
        patch.setenv("CBMSWEEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RAY_TMPDIR", short)  # Ray's socket paths must be short.
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(autouse=True)
def own_definitions_are_forgotten(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # A test may edit a study twice within a second.
    for registry in REGISTRIES.values():
        monkeypatch.setattr(registry, "entries", dict(registry.entries))


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("blobs") / "table.csv"
    blobs().to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CBMSWEEP_TEST_DATA"):
        pytest.skip("set CBMSWEEP_TEST_DATA to a folder with cub/, lad/, awa2/ and cifar10/")
    return Path(os.environ["CBMSWEEP_TEST_DATA"])


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """The folder of a small generated copy of a dataset, in its real format."""
    import generated_data

    root = tmp_path_factory.mktemp("generated")

    def folder(name):
        if not (root / name).exists():
            (root / name).mkdir()
            getattr(generated_data, name)(root / name)
        return root / name

    return folder


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def hub(monkeypatch):
    """Lets a test download published weights. The library reads its setting once, when it is imported."""
    from huggingface_hub import constants

    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` on loopback. It answers 503 while its `failures` last."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            started.failures -= 1
            return self.send_error(503) if started.failures >= 0 else super().do_GET()

    started = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path))
    started.failures, started.url = 0, f"http://127.0.0.1:{started.server_port}"
    threading.Thread(target=started.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    yield started
    started.shutdown()
    started.server_close()


@pytest.fixture(scope="module")
def browser():
    """The machine's own Chromium, which can reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[rules, "--no-proxy-server", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A laptop's window. Its page may ask for nothing from outside, and raise no error."""
    problems = []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        inside = ("file:", "data:", "blob:", "http://127.0.0.1")
        context.on("request", lambda request: request.url.startswith(inside) or problems.append(request.url))
        context.on("weberror", lambda error: problems.append(error.error))
        yield context.new_page()
    assert problems == []


@pytest.fixture
def bucket(monkeypatch):
    """The URI of a folder in a mock S3 server on loopback."""
    import boto3
    from moto.server import ThreadedMotoServer

    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in (keys | {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "127.0.0.1:{1}".format(*server.get_host_and_port())
    boto3.client("s3", endpoint_url=f"http://{endpoint}").create_bucket(Bucket="results")
    yield f"s3://test:hidden@results/sweep?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    server.stop()
