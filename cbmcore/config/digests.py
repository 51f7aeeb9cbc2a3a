"""Short hashes of content, of which run ids and cache keys are made."""

import hashlib
import json
from functools import cache
from pathlib import Path

import numpy as np


def digest(*parts: object) -> str:
    """Hash arrays and JSON-like values into 16 hexadecimal digits."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(json.dumps(part, sort_keys=True, default=str).encode())
    return hasher.hexdigest()[:16]


def file_digest(path: Path) -> str:
    """Hash a file's bytes, or those of all files below a folder."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return digest([_content(file, file_stamp(file)) for file in files])


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    """Return a file's path, size and times, which change whenever its content does.

    A copy can restore the time of modification, but not that of the last change.
    """
    stat = path.stat()
    return str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@cache
def _content(path: Path, stamp: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def bytes_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
