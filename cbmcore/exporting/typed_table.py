"""Writing predictions as Parquet, in which numbers are numbers again. Every table is read as text."""

import io
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet


def are_numbers(texts: Iterable[str]) -> bool:
    return _as_numbers(pa.array(list(texts), pa.string())) is not None


def _as_numbers(texts: pa.Array) -> pa.Array | None:
    """Return None unless each text reads back the same. So `007` and `1.10` stay text, since they may be codes."""
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            numbers = texts.cast(kind)
            if numbers.cast(pa.string()).equals(pc.replace_substring_regex(texts, r"\.0$", "")):
                return numbers
    return None


def as_parquet(frame: pd.DataFrame, sources: list[Path], as_text: Collection[str]) -> bytes:
    """Return a frame as Parquet, with numbers as numbers.

    A column that came from one of the Parquet `sources` gets its type back. Those in `as_text` stay as they are.
    """
    types = {field.name: field.type for path in sources for field in pyarrow.parquet.read_schema(path)}
    columns = {}
    for name in frame:
        cells = pa.array(frame[name], from_pandas=True)
        columns[name] = cells
        if name in as_text or cells.type not in (pa.string(), pa.large_string()):
            continue
        texts = pc.if_else(pc.equal(cells, ""), None, cells).cast(pa.string())
        source_type = types.get(name.removeprefix("input:"))
        if source_type is not None:
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                columns[name] = cells if source_type == pa.string() else texts.cast(source_type)
        elif texts.null_count < len(texts):
            numbers = _as_numbers(texts)
            columns[name] = cells if numbers is None else numbers
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), file)
    return file.getvalue()
