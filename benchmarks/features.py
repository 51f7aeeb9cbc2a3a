"""ResNet-50 features in fp32, from JPEG files: against the last release, after adding 1% more, and on two nodes."""

import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.harness import released, workloads
from benchmarks.harness.measuring import CBMSWEEP, process

IMAGES = 1024
_BACKBONE = "resnet50.a1_in1k"
_TRAIN = f"""
import sys, time, timm, cbmcore
config = {{"data.name": "table", "model.name": "cbm", "train.epochs": 1, "backbone.name": "{_BACKBONE}"}}
for table in sys.argv[1:]:
    started = time.perf_counter()
    cbmcore.train(config | {{"train.precision": "fp32"}}, table)
    print(time.perf_counter() - started)
"""
_CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster
cluster, small = Cluster(), {"num_cpus": 1, "object_store_memory": 10**8, "dashboard_agent_listen_port": 0}
for core, cache in zip(sorted(os.sched_getaffinity(0)), sys.argv[1:]):
    os.sched_setaffinity(0, {core})
    os.environ["CBMSWEEP_CACHE"] = cache
    cluster.add_node(include_dashboard=False, no_monitor=True, **small)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
_BARE = """
import os, sys, time, timm, torch
os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[int(sys.argv[1])]})
torch.set_num_threads(1)
network, images = timm.create_model("resnet50").eval().requires_grad_(False), torch.randn(8, 3, 224, 224)
started = time.perf_counter()
for _ in range(16):
    network(images)
print(time.perf_counter() - started)
"""


def _table(scratch: Path, images: int) -> Path:
    """Of CUB's photographs, or else of generated ones of their size."""
    folder = workloads.cub_folder()
    paths = sorted(folder.rglob("*.jpg"))[:images] if folder else [scratch / f"{i}.jpg" for i in range(images)]
    for i, path in enumerate([] if folder else paths):
        pixels = np.random.default_rng(i).integers(256, size=(38, 50, 3), dtype="u1")
        Image.fromarray(pixels).resize((500, 380)).save(path)
    rows = np.arange(images)
    table = scratch / f"{images}.csv"
    pd.DataFrame({"image": paths, "label": rows % 2, "c": rows // 2 % 2}).to_csv(table, index=False)
    return table


def _cached_rows(cache: Path) -> int:
    with suppress(FileNotFoundError):  # They are being merged.
        return sum(len(np.load(file, mmap_mode="r")) for file in cache.glob("features/*/[!.]*.npy"))
    return 0


def _seconds(code: Path, cache: Path, *tables: Path) -> list[float]:
    """For each table in turn, starting from an empty cache."""
    shutil.rmtree(cache, ignore_errors=True)
    output = process(*released.python_of(code, f"CBMSWEEP_CACHE={cache}"), "-c", _TRAIN, *tables)[2]
    return list(map(float, output.split()))


@contextmanager
def _cluster(home: Path, caches: list[Path]) -> Iterator[tuple[str, dict[str, str]]]:
    """Nodes on loopback, each with its own core and cache. The settings keep Ray from contacting anything else."""
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {
        "HOME": str(home),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }
    command = [sys.executable, "-c", _CLUSTER, *map(str, caches)]
    environment = os.environ | settings
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as cluster:
        assert cluster.stdout is not None
        yield cluster.stdout.readline().strip(), environment


def _seconds_to_fill(table: Path, folder: Path, nodes: int) -> float:
    """From the line that says that the nodes are being prepared, until each one's cache has the features."""
    caches = [folder / f"cache-{nodes}-{i}" for i in range(nodes)]
    with _cluster(folder / f"home-{nodes}", caches) as (address, environment):
        flags = ["--arm", "cbm", "--preset", "smoke", "--address", address]
        flags += ["--set", f"backbone.name={_BACKBONE}", "--set", "train.precision=fp32"]
        command = [*CBMSWEEP, "run", "custom", "--data", str(table), "--out", str(folder / f"out-{nodes}"), *flags]
        environment |= {"PYTHONUNBUFFERED": "1", "CBMSWEEP_CACHE": str(caches[0])}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as sweep:
            next(line for line in sweep.stdout or () if line.startswith("Preparing"))
            started = time.perf_counter()
            while min(map(_cached_rows, caches)) < IMAGES and sweep.poll() is None:
                time.sleep(0.1)
            seconds = time.perf_counter() - started
            sweep.terminate()
            sweep.communicate()
    assert all(_cached_rows(cache) == IMAGES for cache in caches)
    return seconds


def _gain_of_a_second_core() -> float:
    """For bare networks that share no work. It is well below 2 where the two are threads of one physical core."""

    def seconds(core: int) -> float:
        return float(process(sys.executable, "-c", _BARE, core)[2])

    with ThreadPoolExecutor() as pool:
        return 2 * seconds(0) / fmean(pool.map(seconds, (0, 1)))


def run(scratch: Path) -> Iterator[str]:
    table = _table(scratch, IMAGES)
    larger = _table(scratch, round(1.01 * IMAGES))
    old, new = released.sides(scratch).values()
    cache = scratch / "cache"
    rounds = [[*_seconds(old, cache, table), *_seconds(new, cache, table, larger)] for _ in range(3)]
    before, now, again = np.median(rounds, axis=0)
    yield f"{IMAGES / now:.1f} images/s, against {IMAGES / before:.1f} at {released.COMMIT} ({before / now:.2f}x)"
    yield f"after adding 1% more images: {again:.1f} s, against {now:.1f} s the first time ({again / now:.3f} of it)"
    one, two = (_seconds_to_fill(table, scratch, nodes) for nodes in (1, 2))
    yield f"{IMAGES} images on two one-CPU nodes: {two:.0f} s, against {one:.0f} s on one ({one / two:.2f}x)"
    yield f"for comparison, a second core gives bare networks {_gain_of_a_second_core():.2f}x"
