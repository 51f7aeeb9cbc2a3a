"""A cache of rows of numbers, each under a key of the content that it was computed from."""

import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import PARTIAL_PREFIX, cache_root, cached_rows, locked, open_rows

_MERGED_BYTES = 64 * 2**20


class ScatteredRows:
    """Rows that lie in several memory-mapped files, and that are read by indexing as a [N, width] array is."""

    def __init__(self, files: list[Array], file_of_row: Array, place_of_row: Array) -> None:
        self._files = files
        self._file_of_row = file_of_row
        self._place_of_row = place_of_row
        self.shape = len(file_of_row), files[0]["row"].shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> Array:
        file_of_row = self._file_of_row[rows]
        places = self._place_of_row[rows]
        values = np.empty((len(places), self.shape[1]), np.float32)
        for number in np.unique(file_of_row):
            is_here = file_of_row == number
            values[is_here] = self._files[number]["row"][places[is_here]]
        return values


class JoinedRows:
    """Several sets of N rows side by side, which are read by indexing as one [N, width] array is."""

    def __init__(self, parts: Sequence["Array | ScatteredRows | JoinedRows"]) -> None:
        self.parts = parts
        self.shape: tuple[int, int] = len(parts[0]), sum(part.shape[1] for part in parts)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> Array:
        pieces = [part[rows] for part in self.parts]
        return pieces[0] if len(pieces) == 1 else np.hstack(pieces)


class KeyedRows:
    """A folder of cached rows. Each addition is a file of its own, and `merge` joins the small files."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._folder = cache_root() / name
        self._opened: dict[Path, tuple[Array, Array]] = {}
        """Each file's records, and a copy of their keys."""

    def locked(self) -> AbstractContextManager[object]:
        """Lock the folder.

        Hold the lock from finding rows missing until they are added, so that they are computed once.
        """
        return locked(self._folder)

    def _files(self) -> dict[Path, tuple[Array, Array]]:
        """Open the folder's files, and let go of those that are gone, which frees their room on the disk."""
        with self.locked():
            paths = sorted(self._folder.glob("[!.]*.npy"))
            self._opened = {path: self._opened.get(path) or _open(path) for path in paths}
        return self._opened

    def has(self, keys: Sequence[str]) -> Array:
        """Return whether each key has a row [N]."""
        stored = [file_keys for _, file_keys in self._files().values()]
        return np.isin(_as_numbers(keys), np.concatenate([_as_numbers([]), *stored]))

    def add(self, keys: Sequence[str], rows: Array) -> None:
        records = np.empty(len(keys), [("key", np.uint64), ("row", np.float32, rows.shape[1:])])
        records["key"] = _as_numbers(keys)
        records["row"] = rows
        self._write([records])

    def _write(self, pieces: list[Array]) -> None:
        with self.locked():
            path = self._folder / f"{secrets.token_hex(8)}.npy"
            cached_rows(f"{self._name}/{path.name}", sum(map(len, pieces)), lambda: pieces)
            Path(f"{path}.lock").unlink(missing_ok=True)

    def merge(self) -> None:
        """Join the small files, a few at a time so that it needs little room, and delete what killed writers left.

        A process that has one of the small files open can go on reading it.
        """
        with self.locked():
            for leftover in [*self._folder.glob(f"{PARTIAL_PREFIX}*"), *self._folder.glob("*.lock")]:
                leftover.unlink()
            group = self._next_to_merge()
            while len(group) > 1:
                self._write([self._opened[path][0] for path in group])
                for path in group:
                    path.unlink()
                group = self._next_to_merge()

    def _next_to_merge(self) -> list[Path]:
        """Return the smallest files, as many as fit into one merged file."""
        sizes = {path: records.nbytes for path, (records, _) in self._files().items()}
        by_size = sorted(sizes, key=sizes.__getitem__)
        totals = np.cumsum([sizes[path] for path in by_size])
        return by_size[: int((totals <= _MERGED_BYTES).sum())]

    def rows(self, keys: Sequence[str]) -> ScatteredRows:
        """Return the rows of these keys, which must all be cached."""
        files, keys_by_file = zip(*self._files().values(), strict=True)
        stored = np.concatenate(keys_by_file)
        starts = np.cumsum([0, *map(len, files)])
        order = np.argsort(stored, kind="stable")
        positions = order[np.searchsorted(stored, _as_numbers(keys), sorter=order)]
        file_of_row = np.searchsorted(starts, positions, side="right") - 1
        return ScatteredRows(list(files), file_of_row, positions - starts[file_of_row])


def _open(path: Path) -> tuple[Array, Array]:
    records = open_rows(path)
    return records, np.array(records["key"])


def _as_numbers(keys: Sequence[str]) -> Array:
    """Convert keys of 16 hexadecimal digits to integers."""
    return np.frombuffer(bytes.fromhex("".join(keys)), ">u8").astype(np.uint64)
