"""When a sweep stops before its end: its hours are up, or its runs keep failing."""

import re
import time
from collections import Counter

from sweeps.engine.execution.messages import Outcome
from sweeps.engine.planning.options import Options


class Limits:
    """Counts a sweep's hours and its failures in a row."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._started = time.monotonic()
        self._failures: list[str] = []

    def count(self, outcome: Outcome) -> None:
        if outcome.status == "failed":
            self._failures.append((outcome.error or "").partition("\n")[0])
        else:
            self._failures.clear()

    def reached(self) -> str | None:
        """The reason to stop, if there is one."""
        hours = self._options.max_hours
        most = self._options.max_failures
        if most and len(self._failures) >= most:
            return f"{len(self._failures)} runs in a row failed (--max-failures {most}). {self._common_cause()}"
        if hours and time.monotonic() - self._started >= 3600 * hours:
            return f"The time is up (--max-hours {hours:g})."
        return None

    def _common_cause(self) -> str:
        """Name the commonest cause of the failures. Messages that differ only in their numbers count as one."""
        kinds = [re.sub(r"\d+", "", line) for line in self._failures]
        ((kind, count),) = Counter(kinds).most_common(1)
        share = "all of them" if count == len(kinds) else f"{count} of them"
        return f"The cause of {share}: {self._failures[kinds.index(kind)]}"
