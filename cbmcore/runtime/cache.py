"""The per-node cache, whose entries are built once and appear atomically."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from cbmcore.config.errors import UserError
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.progress import PULSE

DOWNLOADS_VARIABLE = "CBMSWEEP_DOWNLOADS"
PARTIAL_PREFIX = ".partial-"


def cache_root() -> Path:
    return Path(os.environ.get("CBMSWEEP_CACHE") or Path.home() / ".cache" / "cbmsweep")


def downloads_root() -> Path:
    """Where datasets are downloaded to. On a cluster it should be shared storage, so that one download serves all."""
    return Path(os.environ.get(DOWNLOADS_VARIABLE) or cache_root() / "downloads")


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """Return the path of the cache's entry `name`, after building it if it is missing."""
    return built_once(cache_root() / name, build)


def built_once(path: Path, build: Callable[[Path], object]) -> Path:
    """Return the path. If it is missing, one process builds it under another name while the others wait."""
    if path.exists():
        return path
    with locked(path):
        if not path.exists():
            partial = path.with_name(f"{PARTIAL_PREFIX}{path.name}")
            _remove(partial)  # A killed process may have left it.
            try:
                build(partial)
            except BaseException:
                _remove(partial)
                raise
            partial.replace(path)
    return path


def locked(path: Path) -> AbstractContextManager[object]:
    """Lock a cache entry against other processes. Waiting for the lock counts as progress, not as a hang."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock", is_singleton=True)
    while True:
        try:
            return lock.acquire(timeout=1)
        except Timeout:
            PULSE.beat()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _opened(entry: Path, read: Callable[[Path], Any]) -> Any:
    try:
        return read(entry)
    except (ValueError, EOFError) as error:
        raise UserError(f"{entry} is damaged ({error}). Delete it; it will be rebuilt.") from None


def cached_json(name: str, compute: Callable[[], Any]) -> Any:
    entry = cached(name, lambda path: path.write_text(json.dumps(compute())))
    return _opened(entry, lambda path: json.loads(path.read_text()))


def cached_rows(name: str, rows: int, chunks: Callable[[], Iterable[Array]]) -> Array:
    """Return a cached, memory-mapped array. It is written chunk by chunk, so that it never sits in memory."""

    def build(path: Path) -> None:
        with path.open("wb") as file:
            for chunk in chunks():
                if file.tell() == 0:
                    require_disk(path.parent, rows * chunk[0].nbytes, f"The cache entry {name}")
                    header = {"descr": np.lib.format.dtype_to_descr(chunk.dtype), "fortran_order": False}
                    np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, *chunk.shape[1:])})
                file.write(np.ascontiguousarray(chunk).data)
            file.flush()
            os.fsync(file.fileno())

    return open_rows(cached(name, build))


def open_rows(entry: Path) -> Array:
    # Read-only: Linux refuses a writable private mapping that is larger than memory and swap together.
    return _opened(entry, lambda path: np.load(path, mmap_mode="r"))


def require_disk(folder: Path, size: float, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise UserError(
            f"{what} needs {size / 1e6:,.1f} MB, but {folder} has {free / 1e6:,.1f} MB free. "
            "Free some space or use another disk."
        )
