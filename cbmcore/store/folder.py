"""A results folder, on a disk or in an S3 or GCS bucket."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from cbmcore.config.errors import Damaged, NewerFormat, ResultsError, without_credentials
from cbmcore.store.schema import FORMAT_VERSION, VERSION_KEY, table_file

T = TypeVar("T")
_SECONDS_BEFORE_RETRIES = (0.2, 1, 3)
_DAMAGED_FOLDER = "damaged"
_GCS_RETRY_SECONDS = 15
"""How long one request to GCS is retried. Its client would spend 15 minutes on bad credentials."""
_GCS_SECONDS_BETWEEN_WRITES = 1.1
"""GCS allows one write a second to a name."""


def _cause(error: OSError) -> str:
    return without_credentials(str(error).rpartition("Detail: ")[2])


def version_of(table: pa.Table) -> int:
    return int((table.schema.metadata or {})[VERSION_KEY])


def _file_system(location: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of a path or URI, and the path within it."""
    if "://" not in location:
        return fs.LocalFileSystem(), location
    if location.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in location:
        separator = "&" if "?" in location else "?"
        location = f"{location}{separator}retry_limit_seconds={_GCS_RETRY_SECONDS}"
    return fs.FileSystem.from_uri(location)


class Folder:
    """Files by name below a path or URI. A request that fails is tried again, and a write is whole or absent."""

    root: str

    def __init__(self, location: str | Path) -> None:
        self.location = str(location) if "://" in str(location) else str(Path(location).expanduser().absolute())
        try:
            self.files, self.root = _file_system(self.location)
        except (pa.ArrowException, OSError) as error:
            raise ResultsError(f"{self} can't be opened: {without_credentials(str(error))}") from None
        self.is_local = isinstance(self.files, fs.LocalFileSystem)
        self._written_at: dict[str, float] = {}

    def __str__(self) -> str:
        shown = without_credentials(self.location)
        return shown.partition("?")[0] if "://" in shown else shown

    def _path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}"

    def _patiently(self, name: str, read: Callable[[str], T]) -> T:
        """Read with retries, so that a passing network fault is never taken for a damaged file."""
        for seconds in (*_SECONDS_BEFORE_RETRIES, 0):
            try:
                return read(self._path(name))
            except FileNotFoundError:
                raise Damaged(f"{self}/{name} is missing.") from None
            except OSError as error:
                problem = without_credentials(str(error))
                time.sleep(seconds)
        raise ResultsError(f"{self}/{name} can't be read: {problem}. It was left as it is: try again.")

    def info(self, name: str) -> fs.FileInfo:
        return self._patiently(name, self.files.get_file_info)

    def exists(self, name: str) -> bool:
        return self.info(name).type != fs.FileType.NotFound

    def below(self, name: str) -> "Folder":
        path, mark, query = self.location.partition("?") if "://" in self.location else (self.location, "", "")
        return Folder(f"{path.rstrip('/')}/{name}{mark}{query}")

    def listing(self, folder: str) -> list[fs.FileInfo]:
        """List a subfolder's files and folders, without hidden ones."""
        found = self._patiently(folder, lambda path: self.files.get_file_info(fs.FileSelector(path, True)))
        return [info for info in found if not info.base_name.startswith(".")]

    def stores(self) -> list["Folder"]:
        """Return this folder if it holds runs, and otherwise the folders in it that do."""
        if self.is_local and not Path(self.root).is_dir():
            return []
        if self.run_ids():
            return [self]
        names = sorted(info.base_name for info in self.listing("") if not info.is_file)
        return [folder for folder in map(self.below, names) if folder.run_ids()]

    def required_stores(self) -> list["Folder"]:
        stores = self.stores()
        if not stores:
            raise ResultsError(f"{self} holds no finished runs. Give the folder that a sweep's --out named.")
        return stores

    def run_ids(self, table: str = "runs") -> list[str]:
        names = sorted(info.base_name for info in self.listing(table) if info.is_file)
        return [name.removesuffix(".parquet") for name in names if name.endswith(".parquet")]

    def read(self, name: str) -> bytes:
        def whole(path: str) -> bytes:
            with self.files.open_input_stream(path, compression=None) as stream:
                return stream.read()

        return self._patiently(name, whole)

    def read_table(self, table: str, stem: str) -> pa.Table:
        """Read a Parquet file as it is stored, in whatever format version."""
        name = table_file(table, stem)
        data = self.read(name)
        try:
            file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False, page_checksum_verification=True)
            found = file.read(use_threads=False)
            version = version_of(found)
        except (pa.ArrowException, OSError, KeyError) as error:
            raise Damaged(f"{self}/{name} is damaged ({str(error)[:90]}).") from None
        if version > FORMAT_VERSION:
            raise NewerFormat(f"{self}/{name} has format version {version}. Upgrade cbmsweep to read it.")
        return found

    def is_complete(self, table: str, stem: str) -> bool:
        """Whether a Parquet file exists and ends as one should. It costs far less than reading a large one."""

        def ending(path: str) -> bytes:
            with self.files.open_input_file(path) as file:
                return file.read_at(4, max(file.size() - 4, 0))

        try:
            return self._patiently(table_file(table, stem), ending) == b"PAR1"
        except Damaged:
            return False

    def write(self, name: str, data: bytes) -> None:
        """Write a file, which appears whole or not at all. A bucket guarantees that by itself."""
        write = self._write_and_rename if self.is_local else self._upload
        try:
            self._retried(partial(write, data), self._path(name))
        except OSError as error:
            raise ResultsError(f"Could not write {name} in {self}: {_cause(error)}") from None

    def _write_and_rename(self, data: bytes, path: str) -> None:
        parent, base = path.rsplit("/", 1)
        temporary = f"{parent}/.{base}.{secrets.token_hex(4)}.tmp"
        try:
            self.files.create_dir(parent or "/")
            with self.files.open_output_stream(temporary, compression=None) as stream:
                stream.write(data)
            self.files.move(temporary, path)
        except OSError:
            with suppress(OSError):
                self.files.delete_file(temporary)
            raise

    def _upload(self, data: bytes, path: str) -> None:
        if self.files.type_name == "gcs" and path in self._written_at:
            time.sleep(max(self._written_at[path] + _GCS_SECONDS_BETWEEN_WRITES - time.monotonic(), 0))
        with self.files.open_output_stream(path, compression=None) as stream:
            stream.write(data)
        self._written_at[path] = time.monotonic()

    def write_table(self, table: str, stem: str, rows: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        # Class probabilities never repeat, so they pack best byte by byte. All else is mostly repeats.
        unique = {"probabilities.list.element": "BYTE_STREAM_SPLIT"} if table == "predictions" else {}
        repeating = [f"{f.name}.list.element" if pa.types.is_list(f.type) else f.name for f in rows.schema]
        pq.write_table(
            rows,
            sink,
            compression="zstd" if len(rows) > 1 else "none",
            use_dictionary=len(rows) > 1 and [name for name in repeating if name not in unique],
            column_encoding=unique or None,
            write_statistics=False,
            write_page_checksum=True,
        )
        self.write(table_file(table, stem), sink.getvalue().to_pybytes())

    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""
        try:
            self._retried(self._delete_if_present, self._path(name))
        except OSError as error:
            raise ResultsError(f"Could not delete {name} in {self}: {_cause(error)}") from None

    def _delete_if_present(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.files.delete_file(path)

    def _retried(self, change: Callable[[str], None], path: str) -> None:
        """Apply a change to a path. In a bucket, one that fails is tried again a few times."""
        for seconds in () if self.is_local else _SECONDS_BEFORE_RETRIES:
            try:
                return change(path)
            except OSError:
                time.sleep(seconds)
        change(path)

    def check_rights(self) -> None:
        """Write, read, list and delete a file, so that a missing right shows before any work depends on it."""
        name = f"checkpoints/.probe-{secrets.token_hex(8)}"
        self.write(name, b"probe")
        self.read(name)
        self.listing("checkpoints")
        self.delete(name)

    def set_aside(self, name: str) -> None:
        """Move a file, if it exists, to where nothing reads or replaces it."""
        if self.exists(name):
            self.write(f"{_DAMAGED_FOLDER}/{name}.{secrets.token_hex(4)}", self.read(name))
            self.delete(name)
