"""One writer per store, and the status file through which others watch it."""

import hashlib
import json
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from analysis.store import version_1
from analysis.store.folder import Folder
from analysis.store.schema import STATUS_FILE, ResultsError

FORMAT_VERSION = 2
_SECONDS_BETWEEN_WRITES, _BEAT_SECONDS, _STALE_SECONDS = 0.5, 5, 60


def work_folder(store: Folder) -> Path:
    """Where the files go that need a real disk: the lock, Optuna's journal and TensorBoard's events."""
    if store.is_local:
        return Path(store.root)
    from cbmcore.base.cache import cache_root

    return cache_root() / "stores" / hashlib.sha256(str(store).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class RunNote:
    run_id: str
    arm: str
    text: str


@dataclass(frozen=True)
class Activity:
    """What the writer is doing. The study's record has everything that lasts."""

    study: str = ""
    running: tuple[RunNote, ...] = ()
    """Each with its role."""
    failed_evaluations: tuple[RunNote, ...] = ()
    """Finished runs that could not be given a part of their evaluation, each with the cause."""
    concerns: tuple[str, ...] = ()
    """What holds the sweep up just now."""

    @classmethod
    def of(cls, status: dict[str, Any]) -> Self:
        stored = status.get("activity")
        if not stored:
            return cls()
        running, failed = (tuple(RunNote(**note) for note in stored[key]) for key in ("running", "failed_evaluations"))
        return cls(stored["study"], running, failed, tuple(stored.get("concerns", ())))


def is_live(status: dict[str, Any]) -> bool:
    if not status.get("active") or time.time() - status["updated"] > _STALE_SECONDS:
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
        self._activity = self._activity_written = Activity()
        self._version_1: dict[str, Any] = {}

    def update(self, activity: Activity) -> None:
        self._activity = activity
        self._write_if_due()

    def _write_if_due(self) -> None:
        wait = _BEAT_SECONDS if self._activity == self._activity_written else _SECONDS_BETWEEN_WRITES
        if time.monotonic() - self._written > wait:
            self._write(active=True)

    def _write(self, active: bool) -> None:
        with self._guard:
            self._activity_written = self._activity
            status = {
                "format_version": FORMAT_VERSION,
                "host": platform.node(),
                "pid": os.getpid(),
                "updated": time.time(),
                "active": active,
                "activity": asdict(self._activity_written),
                version_1.STATUS_KEY: self._version_1,
            }
            self._store.write(STATUS_FILE, json.dumps(status).encode())
            self._written = time.monotonic()

    @contextmanager
    def held(self) -> Iterator["Lease"]:
        try:
            folder = work_folder(self._store)
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / ".lock", timeout=0)
            lock.acquire()
        except Timeout:
            raise self._refusal(self._store.status() or {}) from None
        except OSError as error:
            raise ResultsError(f"Could not write in {self._store}: {error.strerror}. Choose another --out.") from None
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(_SECONDS_BETWEEN_WRITES):
                with suppress(ResultsError):  # The sweep's own next write reports it.
                    self._write_if_due()

        try:
            status = self._store.status() or {}
            if is_live(status) and status["host"] != platform.node():
                raise self._refusal(status)
            self._version_1 = version_1.last_status(self._store)
            self._write(active=True)
            heart = threading.Thread(target=beat, daemon=True)
            heart.start()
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
        who = f" (process {status['pid']} on {status['host']})" if "pid" in status else ""
        return ResultsError(f"Another sweep is writing to {self._store}{who}. Wait for it, or choose another --out.")
