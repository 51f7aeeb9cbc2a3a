"""Fetching a dataset into the cache, once."""

import hashlib
import shutil
import tarfile
import zipfile
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

from cbmcore.base.cache import cached
from cbmcore.base.errors import UserError
from cbmcore.base.progress import progress

_CHUNK = 1 << 20


def download(name: str, url: str, md5: str | None = None, unpack: bool = True, file_name: str = "") -> Path:
    """The folder that holds the download, unpacked. `md5` is the makers' checksum, where they give one."""

    def build(folder: Path) -> None:
        with TemporaryDirectory(dir=folder.parent) as scratch:
            file = Path(scratch) / (file_name or url.rsplit("/", 1)[1])
            folder.mkdir(exist_ok=True)
            try:
                _fetch(url, file, md5)
                if not unpack:
                    file.replace(folder / file.name)
                elif file.suffix == ".zip":
                    shutil.unpack_archive(file, folder)
                else:
                    shutil.unpack_archive(file, folder, filter="data")
            except (OSError, HTTPException, tarfile.TarError, zipfile.BadZipFile) as error:
                raise UserError(
                    f"Could not download {name} ({error}).\n"
                    f"Get {url}{', unpack it' if unpack else ''} and pass its folder with --data."
                ) from None

    return cached(f"downloads/{name}", build)


def _fetch(url: str, file: Path, md5: str | None) -> None:
    hasher = hashlib.md5(usedforsecurity=False)
    with urlopen(Request(url, headers={"User-Agent": "cbmsweep"}), timeout=30) as reply, file.open("wb") as out:
        size = int(reply.headers.get("Content-Length", 0))
        chunks = iter(lambda: reply.read(_CHUNK), b"")
        for chunk in progress(chunks, f"Downloading {file.name}", size // _CHUNK + 1 if size else None):
            hasher.update(chunk)
            out.write(chunk)
    if size and file.stat().st_size != size:
        raise OSError(f"got {file.stat().st_size:,} of {size:,} bytes")
    if md5 and hasher.hexdigest() != md5:
        raise OSError(f"its MD5 is {hasher.hexdigest()}, not {md5}")
