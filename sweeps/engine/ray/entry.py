"""Where a new Tune actor enters our code."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any


def start_trial(config: dict[str, Any]) -> None:
    imported_trial()(config)


@cache
def imported_trial() -> Callable[[dict[str, Any]], None]:
    """Import the trial with garbage collection off, since scanning torch's many new objects takes over a second."""
    gc.disable()
    try:
        from sweeps.engine.ray.trial import run_trial
    finally:
        gc.freeze()
        gc.enable()
    return run_trial
