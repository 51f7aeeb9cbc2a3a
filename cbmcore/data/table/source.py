"""The keys of a user's own table."""

from pathlib import Path
from typing import Literal

from cbmcore.data.dataset import Dataset
from cbmcore.data.source import DataSource, register_dataset


@register_dataset("table")
class Table(DataSource):
    target: str = "label"
    """The attribute or column to predict."""
    image: str = "image"
    """The column of image paths, which are relative to the table."""
    split: str = "split"
    """The optional column that says train, val or test."""
    ignore: str = ""
    """Columns to leave out, separated by commas."""
    binary: str = ""
    """Columns to read as binary, whatever they look like."""
    categorical: str = ""
    """Columns to read as categories."""
    continuous: str = ""
    """Columns to read as numbers."""
    nuisances: str = ""
    """Further columns to treat as nuisances, beside those named `nuisance:...`."""
    unrelated: str = ""
    """The nuisances that the target does not depend on."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark. `auto` takes either, and stops where a comma could also group thousands."""
    encoding: str = "utf-8-sig"
    """The text encoding of a CSV or TSV file."""

    def read(self, path: Path | None) -> Dataset:
        from cbmcore.data.table.reader import read_dataset  # Training on other data needs no pyarrow.

        return read_dataset(self, path)
