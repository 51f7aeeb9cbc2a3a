"""Ends a local Ray's processes when their driver is gone. After `kill -9`, Ray's own agents would linger."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def watching(processes: list[psutil.Process]) -> Iterator[None]:
    command = [sys.executable, "-m", __name__, *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _watch(pids: list[str]) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # It remembers the start time, so a reused id is safe.
    sys.stdin.read()  # Returns when the driver closes the pipe or dies.
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _watch(sys.argv[1:])
