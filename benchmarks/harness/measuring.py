"""Timing the sides of a comparison in turn, so that a busy moment hits them alike."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

import torch

CBMSWEEP = [sys.executable, "-c", "from sweeps.cli.app import main; main()"]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def medians(sides: list[Callable[[], object]], rounds: int) -> list[float]:
    times = [[seconds(side) for side in sides] for _ in range(rounds)]
    return [median(column) for column in zip(*times, strict=True)]


def process(*command: object) -> tuple[float, float, str]:
    """A command's seconds, its own peak memory in GB (Linux), and its output."""
    started = time.perf_counter()
    peak = 0.0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ) as child:
        while True:
            peak = max(peak, _high_water_mark(child.pid))
            try:
                output = child.communicate(timeout=0.2)[0]
                break
            except subprocess.TimeoutExpired:
                continue
    if child.returncode:
        raise RuntimeError(f"{command} failed:\n{output[-2000:]}")
    return time.perf_counter() - started, peak, output


def _high_water_mark(pid: int) -> float:
    try:
        with open(f"/proc/{pid}/status") as status:
            return next((int(line.split()[1]) / 1e6 for line in status if line.startswith("VmHWM")), 0.0)
    except OSError:
        return 0.0


def call(function: Callable[..., object], *arguments: object) -> tuple[float, float, str]:
    """`process` for a module's function with text arguments."""
    code = f"import sys; from {function.__module__} import {function.__name__} as f; f(*sys.argv[1:])"
    return process(sys.executable, "-c", code, *arguments)
