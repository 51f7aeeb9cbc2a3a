import io
import tarfile

import pytest

from cbmcore.config.errors import Unavailable
from cbmcore.data.sources.download import download
from cbmcore.runtime import progress


def write_archive(file, name):
    with tarfile.open(file, "w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size = 4
        archive.addfile(member, io.BytesIO(b"data"))


@pytest.fixture(autouse=True)
def shared(tmp_path, monkeypatch):
    monkeypatch.setenv("CBMSWEEP_DOWNLOADS", str(tmp_path / "shared"))


def test_nodes_with_caches_of_their_own_share_one_download(server, tmp_path, monkeypatch, capsys):
    write_archive(tmp_path / "set.tgz", "set/a.txt")
    monkeypatch.setattr(progress, "SECONDS_TO_FIRST_LINE", 0)
    folder = download("set", f"{server.url}/set.tgz")
    assert [str(file.relative_to(tmp_path)) for file in folder.rglob("*.*")] == ["shared/set/set/a.txt"]
    assert "Downloading set.tgz: 100%, ETA 0:00:00" in capsys.readouterr().err

    server.failures = 100
    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path / "another node"))
    assert download("set", f"{server.url}/set.tgz") == folder


def test_an_archive_cannot_write_outside_its_folder(server, tmp_path):
    write_archive(tmp_path / "set.tgz", "../outside.txt")
    with pytest.raises(Unavailable, match="lies outside"):
        download("set", f"{server.url}/set.tgz")
    assert [file.name for file in (tmp_path / "shared").iterdir() if file.suffix != ".lock"] == []
