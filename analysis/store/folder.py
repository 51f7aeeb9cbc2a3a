"""A results folder, on a disk or in an S3 or GCS bucket."""

import json
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from analysis.store.schema import FORMAT_VERSION, STATUS_FILE, VERSION_KEY, ResultsError


class NewerFormat(ResultsError):
    """Not damage, so the file must not be replaced."""


def without_credentials(text: str) -> str:
    """A URI, or a message that holds one, without its user name and password."""
    return re.sub(r"://[^?\s]*@", "://", text)


class Folder:
    root: str

    def __init__(self, location: str | Path) -> None:
        self.location = str(location) if "://" in str(location) else str(Path(location).expanduser().absolute())
        try:
            remote = "://" in self.location
            self.files, self.root = (
                fs.FileSystem.from_uri(self.location) if remote else (fs.LocalFileSystem(), self.location)
            )
        except (pa.ArrowException, OSError) as error:
            raise ResultsError(f"{self} can't be opened: {without_credentials(str(error))}") from None
        self.is_local = isinstance(self.files, fs.LocalFileSystem)

    def __str__(self) -> str:
        shown = without_credentials(self.location)
        return shown.partition("?")[0] if "://" in shown else shown

    def _path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}"

    def exists(self, name: str) -> bool:
        return self.files.get_file_info(self._path(name)).type != fs.FileType.NotFound

    def below(self, name: str) -> "Folder":
        path, mark, query = self.location.partition("?") if "://" in self.location else (self.location, "", "")
        return Folder(f"{path.rstrip('/')}/{name}{mark}{query}")

    def _listing(self, folder: str) -> list[fs.FileInfo]:
        try:
            found = self.files.get_file_info(fs.FileSelector(self._path(folder), allow_not_found=True))
        except OSError as error:
            raise ResultsError(f"{self} can't be read: {error}") from None
        return [info for info in found if not info.base_name.startswith(".")]

    def names(self, folder: str, folders: bool = False) -> list[str]:
        """The files in a subfolder, or the folders in it."""
        return sorted(info.base_name for info in self._listing(folder) if info.is_file != folders)

    def stores(self) -> list["Folder"]:
        """This folder if it holds runs, and otherwise the folders in it that do."""
        if self.is_local and not Path(self.root).is_dir():
            return []
        if self.run_ids():
            return [self]
        return [folder for folder in map(self.below, self.names("", folders=True)) if folder.run_ids()]

    def run_ids(self, table: str = "runs") -> list[str]:
        return [name.removesuffix(".parquet") for name in self.names(table) if name.endswith(".parquet")]

    def read(self, name: str) -> bytes:
        with self.files.open_input_stream(self._path(name)) as stream:
            return stream.read()

    def read_table(self, table: str, stem: str) -> pa.Table:
        name = f"{table}/{stem}.parquet"
        try:
            file = pq.ParquetFile(pa.BufferReader(self.read(name)), pre_buffer=False, page_checksum_verification=True)
            found = file.read(use_threads=False)
            version = int((found.schema.metadata or {})[VERSION_KEY])
        except (pa.ArrowException, OSError, KeyError) as error:
            raise ResultsError(f"{self}/{name} is missing or damaged ({str(error)[:90]}).") from None
        if version > FORMAT_VERSION:
            raise NewerFormat(f"{self}/{name} has format version {version}. Upgrade cbmsweep to read it.")
        return found

    def has_footer(self, table: str, stem: str) -> bool:
        """Whether a Parquet file exists and ends as one should. It costs far less than reading a large one."""
        try:
            with self.files.open_input_file(self._path(f"{table}/{stem}.parquet")) as file:
                pq.read_metadata(file)
        except (pa.ArrowException, OSError):
            return False
        return True

    def status(self) -> dict[str, Any] | None:
        """What the last sweep here said of its progress."""
        try:
            return json.loads(self.read(STATUS_FILE))
        except (OSError, ValueError):
            return None

    def write(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all. A bucket guarantees that by itself."""
        path = self._path(name)
        parent, base = path.rsplit("/", 1)
        target = f"{parent}/.{base}.{secrets.token_hex(4)}.tmp" if self.is_local else path
        try:
            if self.is_local:
                self.files.create_dir(parent)
            with self.files.open_output_stream(target, compression=None) as stream:
                stream.write(data)
            if self.is_local:
                self.files.move(target, path)
        except OSError as error:
            if self.is_local:
                with suppress(OSError):
                    self.files.delete_file(target)
            raise ResultsError(f"Could not write {name} in {self}: {str(error).rpartition('Detail: ')[2]}") from None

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
        self.write(f"{table}/{stem}.parquet", sink.getvalue().to_pybytes())

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of each file in a subfolder."""
        return {info.base_name: info.size for info in self._listing(folder) if info.is_file}

    def stamps(self, folder: str) -> dict[str, str]:
        """The size and time of each file in a subfolder."""
        return {info.base_name: f"{info.size} {info.mtime_ns}" for info in self._listing(folder) if info.is_file}

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.files.delete_file(self._path(name))
