"""Fetching a dataset into the cache, once."""

import math
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from cbmcore.config.errors import Unavailable
from cbmcore.runtime.cache import built_once, downloads_root
from cbmcore.runtime.progress import PULSE, ProgressLog

_RETRIES = 3


def download(name: str, url: str, md5: str | None = None, unpack: bool = True, file_name: str = "") -> Path:
    """Return the folder that holds the download, unpacked. `md5` is the makers' checksum, where they give one."""
    file_name = file_name or url.rsplit("/", 1)[1]

    def build(folder: Path) -> None:
        folder.mkdir()
        try:
            if unpack:
                _fetch_and_unpack(url, folder, file_name, md5)
            else:
                _fetch(url, folder / file_name, md5)
        except (OSError, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise Unavailable(
                f"Could not download {name} ({error}).\n"
                f"Get {url}{', unpack it' if unpack else ''} and pass its folder with --data."
            ) from None

    return built_once(downloads_root() / name, build)


def _fetch_and_unpack(url: str, folder: Path, file_name: str, md5: str | None) -> None:
    with TemporaryDirectory(dir=folder) as scratch:
        archive = Path(scratch) / file_name
        _fetch(url, archive, md5)
        if archive.suffix == ".zip":
            shutil.unpack_archive(archive, folder)
        else:
            _unpack_tar(archive, folder)


def _unpack_tar(archive: Path, folder: Path) -> None:
    """Unpack the regular files, and refuse one outside the folder. Python has filters for that only from 3.11.4."""
    with tarfile.open(archive) as tar:
        for member in tar:
            target = (folder / member.name).resolve()
            if not target.is_relative_to(folder.resolve()):
                raise tarfile.TarError(f"{member.name} lies outside the archive's folder")
            if not member.isfile():
                continue
            PULSE.beat()
            target.parent.mkdir(parents=True, exist_ok=True)
            content = tar.extractfile(member)
            assert content is not None
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)


class _DownloadLog(ProgressLog):
    """A progress log with the two further methods that pooch calls when a download ends."""

    def reset(self) -> None:
        self._next_line = math.inf

    def close(self) -> None:
        """There is no bar to close."""


def _fetch(url: str, file: Path, md5: str | None) -> None:
    import pooch

    files = pooch.Pooch(file.parent, "", {file.name: md5 and f"md5:{md5}"}, {file.name: url}, _RETRIES)
    bar = True if sys.stderr.isatty() else _DownloadLog(f"Downloading {file.name}")
    downloader = pooch.HTTPDownloader(bar, chunk_size=2**20, headers={"User-Agent": "cbmsweep"})
    files.fetch(file.name, downloader=downloader)
