"""The one writer of everything that a user asks for by path: tables, descriptions, exports and reports.

It never replaces one of the command's inputs. It replaces or deletes only a file that cbmsweep wrote and that is
unchanged since, unless it is told to overwrite.
"""

import hashlib
import json
import secrets
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError, some
from cbmcore.runtime.cache import cache_root

if TYPE_CHECKING:  # It needs pyarrow, which an export doesn't.
    from cbmcore.store.folder import Folder

_MANIFEST = ".files.json"
_COMMITTED = ".replacing"


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _receipt(path: Path, data: bytes) -> Path:
    """Return the empty file in the cache which says that we wrote these bytes to this path."""
    return cache_root() / "written" / digest(str(path.resolve()), _hash(data))


def is_ours(path: Path) -> bool:
    """Return whether cbmsweep wrote this file, and it is unchanged since."""
    return _receipt(path, path.read_bytes()).exists()


def _keep_receipt(path: Path, data: bytes) -> None:
    with suppress(OSError):  # Without one, the next write is refused, which is safe.
        receipt = _receipt(path, data)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def committed_file(folder: Path, name: str) -> Path:
    """Return where to read a file that `write_folder` wrote, even if that was killed while replacing it."""
    waiting = folder / _COMMITTED / name
    return waiting if waiting.exists() else folder / name


@dataclass(frozen=True)
class Output:
    """What one command may write over."""

    overwrite: bool = False
    inputs: Collection[Path] = ()
    """The files that the command reads, and folders all of whose files it may read."""

    def check(self, path: Path) -> None:
        """Refuse now if the file can't be written, so that no work is done in vain."""
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file.")
        if not path.exists():
            return
        is_foreign = not is_ours(path)
        for given in (given for given in self.inputs if given.exists()):
            if path.samefile(given) or (is_foreign and any(map(given.samefile, path.resolve().parents))):
                raise UserError(f"{path} is an input of this command, and is never replaced. Write to another path.")
        if is_foreign:
            self._refuse([str(path)])

    def _refuse(self, names: list[str]) -> None:
        if names and not self.overwrite:
            raise UserError(
                f"cbmsweep didn't write {some(names)}, or it has changed since. Nothing was written. Write to another "
                "path, or add --overwrite (in Python, overwrite=True)."
            )

    def write_file(self, path: Path, data: bytes) -> None:
        self.check(path)
        _keep_receipt(path, data)
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
        try:
            partial.write_bytes(data)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def write_folder(self, folder: Path, files: Mapping[str, bytes], stale: Iterable[str] = ()) -> None:
        """Replace these files all at once, and delete the others that `stale` names. Any further file stays."""
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file. Name a folder.")
        _finish_replacing(folder)
        leftovers = [folder / name for name in stale if name not in files]
        for path in (*(folder / name for name in files), *leftovers):
            self.check(path)
        is_new = not folder.exists()
        staging = (folder.parent if is_new else folder) / f".partial-{secrets.token_hex(4)}"
        staging.mkdir(parents=True)
        try:
            for name, data in files.items():
                _keep_receipt(folder / name, data)
                (staging / name).write_bytes(data)
            for path in leftovers:  # First, so that none ever lies beside the new files.
                path.unlink(missing_ok=True)
            staging.rename(folder if is_new else folder / _COMMITTED)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _finish_replacing(folder)

    def write_report(self, out: "Folder", files: Mapping[str, bytes], studies: Collection[str]) -> None:
        """Replace an earlier report of these studies, which may be in a bucket. A manifest lists its files."""
        earlier_studies, hashes = _read_manifest(out)
        if earlier_studies and set(earlier_studies).isdisjoint(studies) and not self.overwrite:
            raise UserError(
                f"{out} holds the report of {some(earlier_studies)}. Give another --out, or add --overwrite."
            )
        present = [name for name in {**hashes, **files} if out.exists(name)]
        self._refuse([f"{out}/{name}" for name in present if _hash(out.read(name)) not in hashes.get(name, ())])

        # Until all are written, a file is ours in its old form and in its new one.
        new = {name: [_hash(data)] for name, data in files.items()}
        _write_manifest(out, studies, hashes | {name: [*hashes.get(name, ()), *new[name]] for name in new})
        for name, data in files.items():
            out.write(name, data)
        for name in present:
            if name not in files:  # A table must not outlive the results behind it.
                out.delete(name)
        _write_manifest(out, studies, new)


def _finish_replacing(folder: Path) -> None:
    committed = folder / _COMMITTED
    if committed.is_dir():
        for file in committed.iterdir():
            file.replace(folder / file.name)
        committed.rmdir()


def _write_manifest(out: "Folder", studies: Collection[str], hashes: Mapping[str, list[str]]) -> None:
    out.write(_MANIFEST, json.dumps({"format_version": 2, "studies": sorted(studies), "files": hashes}).encode())


def _read_manifest(out: "Folder") -> tuple[list[str], dict[str, list[str]]]:
    """The studies of the report here, and the hashes that each of its files may have."""
    if not out.exists(_MANIFEST):
        return [], {}
    try:
        manifest = json.loads(out.read(_MANIFEST))
        if isinstance(manifest, list):  # Version 1 was written last, and had names alone.
            written = out.info(_MANIFEST).mtime_ns
            unchanged = {name for name in manifest if ".." not in name and (out.info(name).mtime_ns or 0) <= written}
            hashes = {
                name: [_hash(out.read(name))] if name in unchanged and out.exists(name) else [] for name in manifest
            }
            manifest = {
                "studies": [name.split("/")[0] for name in manifest if name.endswith("/runs.csv")],
                "files": hashes,
            }
        return manifest["studies"], {name: found for name, found in manifest["files"].items() if ".." not in name}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise UserError(
            f"{out}/{_MANIFEST} isn't the list of a report's files. Delete it, or give another --out."
        ) from None
