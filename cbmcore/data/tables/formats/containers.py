"""Getting at a table's bytes or rows: in a compressed file, an archive or a workbook, within the limits on size."""

import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from cbmcore.config.errors import UserError, some

MAX_BYTES = 4_000_000_000
_COMPRESSED = (".gz", ".bz2", ".zst", ".zip")


def format_of(path: Path) -> str:
    """Return the suffix that says what a file holds, such as `.csv` for `labels.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _archive_of(path: Path) -> Path | None:
    """Return the zip file that a path leads into, as `data.zip/train.csv` does, if there is one."""
    return next((place for place in (path, *path.parents) if place.suffix.lower() == ".zip" and place.is_file()), None)


def exists(path: Path) -> bool:
    archive = _archive_of(path)
    if archive is None or archive == path or not zipfile.is_zipfile(archive):
        return path.is_file()
    with zipfile.ZipFile(archive) as opened:
        return path.relative_to(archive).as_posix() in opened.namelist()


def check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES / 1e9:g} GB, unpacked. Use a sample of its rows.")


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    archive = _archive_of(path)
    if archive is None:
        check_bytes(path, path.stat().st_size)
        with pa.input_stream(str(path)) as stream:
            yield stream
        return
    with zipfile.ZipFile(archive) as opened:
        members = [name for name in opened.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if archive == path and len(members) != 1:
            raise UserError(f"{path} holds {len(members)} files: {some(members)}. Name one, as {path.name}/FILE.")
        member = opened.getinfo(members[0] if archive == path else path.relative_to(archive).as_posix())
        check_bytes(path, member.file_size)
        with opened.open(member) as stream:
            yield stream


def chunks(path: Path) -> Iterator[bytes]:
    """Yield a file's unpacked bytes, and refuse one past the limit."""
    size = 0
    with _opened(path) as stream:
        for chunk in iter(partial(stream.read, 1 << 24), b""):
            size = size + len(chunk)
            check_bytes(path, size)
            yield chunk


def sheets(path: Path) -> dict[str, list[tuple[Any, ...]]]:
    """Return a workbook's rows, by sheet."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        check_bytes(path, sum(member.file_size for member in archive.infolist()))
    found = {}
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()
            found[sheet.title] = list(sheet.iter_rows(values_only=True))
    return found
