"""A run's signs of life between its epochs."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cbmcore.config.errors import ResultsError
from cbmcore.runtime.progress import PULSE
from cbmcore.store.writer import Store, heartbeat_file
from sweeps.engine.planning.job import Job


@contextmanager
def heartbeat(job: Job) -> Iterator[None]:
    """Rewrite a small file in the store at intervals, but only while the work advances. A short run writes none."""
    store = Store(job.out)
    name = heartbeat_file(job.run_id)
    stop = threading.Event()

    def beat() -> None:
        seen = PULSE.count
        with suppress(ResultsError, OSError):  # The run's own next write reports it.
            while not stop.wait(job.dispatch.heartbeat_seconds):
                if seen < PULSE.count:
                    seen = PULSE.count
                    store.write(name, str(time.time()).encode())
            store.delete(name)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
