"""One writer per store, and the status file through which others watch it."""

import hashlib
import json
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from analysis.store.folder import Folder
from analysis.store.schema import STATUS_FILE, ResultsError

FORMAT_VERSION = 1
_BEAT_SECONDS, _STALE_SECONDS = 5, 60


def work_folder(store: Folder) -> Path:
    """Where the files go that need a real disk: the lock, Optuna's journal and TensorBoard's events."""
    if store.is_local:
        return Path(store.root)
    from cbmcore.base.cache import cache_root

    return cache_root() / "stores" / hashlib.sha256(str(store).encode()).hexdigest()[:16]


def is_live(status: dict[str, Any]) -> bool:
    if not status["active"] or time.time() - status["updated"] > _STALE_SECONDS:
        return False
    if status["host"] == platform.node():
        try:
            os.kill(status["pid"], 0)
        except OSError as error:
            return isinstance(error, PermissionError)
    return True


class Lease:
    """A file lock keeps out this machine's other processes. A heartbeat in the status file keeps out other machines."""

    def __init__(self, store: Folder) -> None:
        self._store, self._guard, self._written = store, threading.Lock(), 0.0
        self.status: dict[str, Any] = {}

    def update(self, **fields: Any) -> None:
        self.status = self.status | fields
        if time.monotonic() - self._written > 0.5:
            self._write(active=True)

    def _write(self, active: bool) -> None:
        who = {
            "format_version": FORMAT_VERSION,
            "host": platform.node(),
            "pid": os.getpid(),
            "updated": time.time(),
        }
        with self._guard:
            self._store.write(STATUS_FILE, json.dumps(self.status | who | {"active": active}).encode())
            self._written = time.monotonic()

    @contextmanager
    def held(self) -> Iterator["Lease"]:
        try:
            (folder := work_folder(self._store)).mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / ".lock", timeout=0)
            lock.acquire()
        except Timeout:
            raise self._refusal(self._store.status() or {}) from None
        except OSError as error:
            raise ResultsError(f"Could not write in {self._store}: {error.strerror}. Choose another --out.") from None
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(_BEAT_SECONDS):
                with suppress(ResultsError):  # The sweep's own next write reports it.
                    self._write(active=True)

        try:
            self.status = self._store.status() or {}
            if self.status and self.status["host"] != platform.node() and is_live(self.status):
                raise self._refusal(self.status)
            self._write(active=True)
            (heart := threading.Thread(target=beat, daemon=True)).start()
            try:
                yield self
            finally:
                stop.set()
                heart.join()
                with suppress(ResultsError):
                    self._write(active=False)
        finally:
            lock.release()

    def _refusal(self, status: dict[str, Any]) -> ResultsError:
        who = f" (process {status['pid']} on {status['host']})" if status else ""
        return ResultsError(f"Another sweep is writing to {self._store}{who}. Wait for it, or choose another --out.")
