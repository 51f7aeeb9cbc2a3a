import numpy as np
import pytest

from cbmcore import UserError
from cbmcore.base.cache import cache_root, cached_json, cached_rows


def test_only_an_entry_that_does_not_open_is_called_damaged():
    def failing():
        yield np.zeros((1, 2))
        raise ValueError("the network's own complaint")

    with pytest.raises(ValueError, match=r"^the network's own complaint$"):
        cached_rows("test/rows.npy", 2, failing)
    assert cached_rows("test/rows.npy", 2, lambda: [np.ones((2, 2))]).sum() == 4
    for name, read in (
        ("rows.npy", lambda name: cached_rows(name, 2, list)),
        ("a.json", lambda name: cached_json(name, list)),
    ):
        (cache_root() / "test" / name).write_text("{half")
        with pytest.raises(UserError, match="is damaged"):
            read(f"test/{name}")
