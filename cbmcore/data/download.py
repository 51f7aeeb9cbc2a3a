"""Fetching a dataset into the cache, once."""

import shutil
import sys
import tarfile
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from cbmcore.base.cache import cached
from cbmcore.base.errors import UserError

_RETRIES = 3


def download(name: str, url: str, md5: str | None = None, unpack: bool = True, file_name: str = "") -> Path:
    """The folder that holds the download, unpacked. `md5` is the makers' checksum, where they give one."""
    file_name = file_name or url.rsplit("/", 1)[1]

    def build(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        try:
            if not unpack:
                _fetch(url, folder / file_name, md5)
                return
            with TemporaryDirectory(dir=folder.parent) as scratch:
                _fetch(url, archive := Path(scratch) / file_name, md5)
                # Before Python 3.12, pooch's own Untar lets an archive write outside its folder.
                shutil.unpack_archive(archive, folder, filter=None if archive.suffix == ".zip" else "data")
        except (OSError, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise UserError(
                f"Could not download {name} ({error}).\n"
                f"Get {url}{', unpack it' if unpack else ''} and pass its folder with --data."
            ) from None

    return cached(f"downloads/{name}", build)


def _fetch(url: str, file: Path, md5: str | None) -> None:
    import pooch

    files = pooch.Pooch(file.parent, "", {file.name: md5 and f"md5:{md5}"}, {file.name: url}, _RETRIES)
    downloader = pooch.HTTPDownloader(sys.stderr.isatty(), chunk_size=2**20, headers={"User-Agent": "cbmsweep"})
    files.fetch(file.name, downloader=downloader)
