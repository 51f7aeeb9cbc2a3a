"""How long a run has gone without a sign of life: a report, or a change of its heartbeat file."""

import time
from contextlib import suppress

from cbmcore.config.errors import ResultsError
from cbmcore.store.writer import Store, heartbeat_file
from sweeps.engine.planning.job import Job

SILENT_AFTER_SECONDS = 300


class Liveness:
    """The time since one run's last sign of life.

    Only this machine's clock is read, so the nodes' clocks needn't agree.
    """

    def __init__(self, job: Job, store: Store) -> None:
        self._job = job
        self._store = store
        self._heartbeat = b""
        self._last_sign = time.monotonic()
        self._last_look = self._last_sign

    def note_sign(self) -> None:
        self._last_sign = time.monotonic()
        self._last_look = self._last_sign

    def silent_seconds(self) -> float:
        if time.monotonic() - self._last_look >= self._job.dispatch.heartbeat_seconds:
            self._last_look = time.monotonic()
            with suppress(ResultsError):  # There is no file before the first beat.
                heartbeat = self._store.read(heartbeat_file(self._job.run_id))
                if heartbeat != self._heartbeat:
                    self._heartbeat = heartbeat
                    self.note_sign()
        return time.monotonic() - self._last_sign
