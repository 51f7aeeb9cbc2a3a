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

from cbmcore.config.errors import Damaged, NewerFormat, ResultsError
from cbmcore.runtime.cache import cache_root
from cbmcore.store.folder import Folder
from cbmcore.store.reading import read_status, unwritten_records
from cbmcore.store.record import write_record
from cbmcore.store.schema import FORMAT_VERSION, STATUS_FILE

JOURNAL_FILE = "optuna.log"
_SECONDS_BETWEEN_WRITES = 0.5
_SECONDS_BETWEEN_UPLOADS = 2
_BEAT_SECONDS = 5
_STALE_SECONDS = 60


def work_folder(store: Folder) -> Path:
    """Return the folder for the files that need a real disk: the lock, Optuna's journal and TensorBoard's events."""
    if store.is_local:
        return Path(store.root)
    return cache_root() / "stores" / hashlib.sha256(str(store).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class RunNote:
    """A few words on one run."""

    run_id: str
    arm: str
    text: str


@dataclass(frozen=True)
class Activity:
    """What the writer is doing. The study's record has everything that lasts."""

    study: str = ""
    running: tuple[RunNote, ...] = ()
    """Each with its role, and its last epoch."""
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


def _is_our_run(store: Folder, run_id: str) -> bool:
    """Whether a file under `runs/` carries our format version. A user's own Parquet files may lie there."""
    try:
        store.read_table("runs", run_id)
    except NewerFormat:
        return True
    except Damaged:
        return False
    return True


class Lease:
    """The right to write to a store.

    A file lock keeps out this machine's other processes. A heartbeat in the status file keeps out other machines.
    """

    def __init__(self, store: Folder, overwrite: bool = False) -> None:
        self._overwrite = overwrite
        self._store = store
        self._guard = threading.Lock()
        self._written = 0.0
        self._activity = Activity()
        self._activity_written = self._activity

    def update(self, activity: Activity) -> None:
        self._activity = activity
        self._write_if_due()

    def _write_if_due(self) -> None:
        wait: float = _BEAT_SECONDS
        if self._activity != self._activity_written:
            wait = _SECONDS_BETWEEN_WRITES if self._store.is_local else _SECONDS_BETWEEN_UPLOADS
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
            }
            self._store.write(STATUS_FILE, json.dumps(status).encode())
            self._written = time.monotonic()

    @contextmanager
    def held(self) -> Iterator["Lease"]:
        self._refuse_others_files()
        try:
            folder = work_folder(self._store)
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / ".lock", timeout=0)
            lock.acquire()
        except Timeout:
            raise self._refusal(read_status(self._store)) from None
        except OSError as error:
            raise ResultsError(f"Could not write in {self._store}: {error.strerror}. Choose another --out.") from None
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(_SECONDS_BETWEEN_WRITES):
                with suppress(ResultsError):  # The sweep's own next write reports it.
                    self._write_if_due()

        try:
            status = read_status(self._store)
            if is_live(status) and status["host"] != platform.node():
                raise self._refusal(status)
            for record in unwritten_records(self._store):  # They depend on the status file, which is replaced now.
                write_record(self._store, record)
            if not status:
                self._store.set_aside(STATUS_FILE)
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

    def _refuse_others_files(self) -> None:
        """Refuse to replace a status file or a journal in a folder that shows no sign of being ours."""
        store = self._store
        if self._overwrite or read_status(store) or any(_is_our_run(store, name) for name in store.run_ids()):
            return
        for name in (STATUS_FILE, JOURNAL_FILE):
            if store.exists(name):
                raise ResultsError(
                    f"{store}/{name} wasn't written by cbmsweep, and a sweep would replace it. Choose another --out, "
                    "or add --overwrite."
                )

    def _refusal(self, status: dict[str, Any]) -> ResultsError:
        who = f" (process {status['pid']} on {status['host']})" if "pid" in status else ""
        return ResultsError(f"Another sweep is writing to {self._store}{who}. Wait for it, or choose another --out.")
