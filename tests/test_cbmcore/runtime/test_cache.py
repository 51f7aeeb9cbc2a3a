import sys

import numpy as np
import psutil
import pytest

from cbmcore import UserError
from cbmcore.config.digests import digest
from cbmcore.runtime import keyed_rows
from cbmcore.runtime.cache import cache_root, cached_json, cached_rows
from cbmcore.runtime.keyed_rows import KeyedRows


def test_only_an_entry_that_does_not_open_is_called_damaged():
    def failing():
        yield np.zeros((1, 2))
        raise ValueError("the network's own complaint")

    with pytest.raises(ValueError, match=r"^the network's own complaint$"):
        cached_rows("opening/rows.npy", 2, failing)
    assert cached_rows("opening/rows.npy", 2, lambda: [np.ones((2, 2))]).sum() == 4
    for name, read in (
        ("rows.npy", lambda name: cached_rows(name, 2, list)),
        ("a.json", lambda name: cached_json(name, list)),
    ):
        (cache_root() / "opening" / name).write_text("{half")
        with pytest.raises(UserError, match="is damaged"):
            read(f"opening/{name}")


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files, and Linux's accounting of memory")
def test_an_entry_larger_than_memory_and_swap_opens():
    rows = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 2**20
    file = cache_root() / "huge.npy"
    file.parent.mkdir(exist_ok=True)
    with file.open("wb") as sparse:
        np.lib.format.write_array_header_1_0(sparse, {"descr": "|u1", "fortran_order": False, "shape": (rows, 2**20)})
        sparse.truncate(sparse.tell() + rows * 2**20)
    pixels = cached_rows("huge.npy", rows, list)
    assert not pixels[[0, rows - 1]].any()
    assert not pixels.flags.writeable
    file.unlink()


def test_keyed_rows_come_back_in_any_order_before_and_after_a_merge(tmp_path, monkeypatch):
    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path))
    rng, cache = np.random.default_rng(0), KeyedRows("rows")
    keys, rows = [digest(number) for number in range(50)], rng.random((50, 3), np.float32)
    for part in np.array_split(rng.permutation(40), 4):
        KeyedRows("rows").add([keys[i] for i in part], rows[part])
    assert cache.has(keys).tolist() == [True] * 40 + [False] * 10
    wanted = rng.integers(40, size=60)
    opened = cache.rows([keys[i] for i in wanted])
    cache.merge()
    assert len(list(tmp_path.glob("rows/*"))) == 1
    for found in (opened, KeyedRows("rows").rows([keys[i] for i in wanted])):
        assert np.array_equal(found[:], rows[wanted])


def test_a_merge_needs_little_room_and_clears_what_a_kill_left(tmp_path, monkeypatch):
    monkeypatch.setenv("CBMSWEEP_CACHE", str(tmp_path))
    monkeypatch.setattr(keyed_rows, "_MERGED_BYTES", 4 * 4008)
    cache = KeyedRows("rows")
    keys = [digest(number) for number in range(20)]
    rows = np.random.default_rng(0).random((20, 1000), np.float32)
    for key, row in zip(keys, rows, strict=True):
        cache.add([key], row[None])
    (tmp_path / "rows/.partial-0123.npy").write_bytes(b"half")

    sizes = []
    write = cache._write

    def measured(pieces):
        write(pieces)
        sizes.append(sum(file.stat().st_size for file in (tmp_path / "rows").iterdir()))

    monkeypatch.setattr(cache, "_write", measured)
    cache.merge()
    assert max(sizes) < 1.3 * rows.nbytes
    assert [file.suffix for file in (tmp_path / "rows").iterdir()] == [".npy"] * 5
    assert np.array_equal(cache.rows(keys)[:], rows)
