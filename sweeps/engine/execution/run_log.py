"""Keeping what a run prints and warns of, in `OUT/logs/RUN_ID.log`."""

import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

from cbmcore.config.errors import ResultsError
from cbmcore.store.schema import log_file
from cbmcore.store.writer import Store
from sweeps.engine.planning.job import Job

KEPT_CHARACTERS = 100_000
"""A longer log keeps its start and its end, half of this each."""
_GAP = "\n[The middle of this log was left out.]\n"
_SECONDS_BETWEEN_WRITES = 10


def _shortened(text: str) -> str:
    half = KEPT_CHARACTERS // 2
    return text if len(text) <= KEPT_CHARACTERS + len(_GAP) else text[:half] + _GAP + text[-half:]


class _Log(io.TextIOBase):
    """A stream that adds its text to the logs of some runs."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
        self._unsaved = ""
        self._guard = threading.Lock()

    def write(self, text: str) -> int:
        with self._guard:
            self._unsaved += text
            if len(self._unsaved) > 2 * KEPT_CHARACTERS:
                self._unsaved = _shortened(self._unsaved)
        return len(text)

    def save(self) -> None:
        with self._guard:
            text = self._unsaved
            self._unsaved = ""
        for job in self._jobs if text else ():
            store = Store(job.out)
            name = log_file(job.run_id)
            with suppress(ResultsError):  # A log is never worth a run, whose own next write reports the problem.
                earlier = store.read(name).decode(errors="replace") if store.exists(name) else ""
                store.write(name, _shortened(earlier + text).encode(errors="backslashreplace"))


@contextmanager
def run_log(jobs: Sequence[Job]) -> Iterator[None]:
    """Send this process's prints and warnings to the logs of these jobs. A run that prints nothing gets no file."""
    log = _Log([job for job in jobs if not job.dispatch.is_timing])
    stop = threading.Event()

    def save_now_and_then() -> None:
        while not stop.wait(_SECONDS_BETWEEN_WRITES):
            log.save()

    def show_warning(message: Warning | str, category: type[Warning], file: str, line: int, *_: object) -> None:
        log.write(warnings.formatwarning(message, category, file, line))

    thread = threading.Thread(target=save_now_and_then, daemon=True)
    thread.start()
    try:
        # Entering `catch_warnings` makes Python show again a warning that an earlier run of this worker has had.
        with redirect_stdout(log), redirect_stderr(log), warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield
    finally:
        stop.set()
        thread.join()
        log.save()
