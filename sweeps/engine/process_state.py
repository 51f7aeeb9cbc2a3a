"""Leaving the calling process as it was found. Ray, and the libraries that a sweep imports, all change it."""

import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def use_our_analysis() -> None:
    """Make `import analysis` give our package, even if the user has an `analysis.py` earlier on the import path."""
    file = Path(__file__).parents[2] / "analysis" / "__init__.py"
    if getattr(sys.modules.get("analysis"), "__file__", None) == str(file):
        return
    spec = spec_from_file_location("analysis", file)
    assert spec
    assert spec.loader
    sys.modules["analysis"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["analysis"])


@contextmanager
def process_state_kept() -> Iterator[None]:
    with ExitStack() as stack:
        for kept in (_environment, _import_path_and_hooks, _logging, _signal_handlers, warnings.catch_warnings):
            stack.enter_context(kept())
        yield


@contextmanager
def ending_like_ctrl_c() -> Iterator[None]:
    """Turn SIGTERM, as from Slurm or Kubernetes, and SIGHUP, as from a closed terminal, into KeyboardInterrupt."""

    def interrupt(number: int, frame: object) -> None:
        for ending in caught:  # A second signal mustn't cut the clean-up short.
            signal.signal(ending, signal.SIG_IGN)
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    caught = [number for number in _ENDINGS if is_main and signal.getsignal(number) != signal.SIG_IGN]  # See nohup.
    with _signal_handlers():
        for number in caught:
            signal.signal(number, interrupt)
        yield


@contextmanager
def _environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def environment_with(variables: dict[str, str]) -> Iterator[None]:
    """Set these variables for a while. What else is set meanwhile stays."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _import_path_and_hooks() -> Iterator[None]:
    path = list(sys.path)
    excepthook = sys.excepthook
    try:
        yield
    finally:
        sys.path[:] = path
        sys.excepthook = excepthook


@contextmanager
def _logging() -> Iterator[None]:
    """Restore the existing loggers afterwards. One that an imported library creates meanwhile keeps its set-up."""
    existing = [logger for logger in logging.root.manager.loggerDict.values() if isinstance(logger, logging.Logger)]
    before = {logger: (logger.level, list(logger.handlers), logger.propagate) for logger in (logging.root, *existing)}
    factory = logging.getLogRecordFactory()
    try:
        yield
    finally:
        logging.setLogRecordFactory(factory)
        for logger, (level, handlers, propagate) in before.items():
            logger.setLevel(level)
            logger.handlers = handlers
            logger.propagate = propagate


@contextmanager
def _signal_handlers() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, *_ENDINGS)}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
