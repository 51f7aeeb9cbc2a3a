"""The keys of a user's own table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from cbmcore.base.errors import UserError
from cbmcore.data.dataset import Dataset
from cbmcore.data.source import DataSource, Names, register_dataset
from cbmcore.data.table.description import KINDS, SUFFIXES, Cells, Description, Group, Splits, read_description
from cbmcore.data.words import listed


@register_dataset("table")
class Table(DataSource):
    """The user's own table, or its description."""

    is_public = False

    target: str = "label"
    """The attribute or column to predict."""
    image: str = "image"
    """The column of image paths, which are relative to the table."""
    text: str = ""
    """A column of text to use as the input."""
    split: str = "split"
    """The optional column that says train, val or test."""
    ignore: Names = ""
    """Columns to leave out, separated by commas."""
    binary: Names = ""
    """Columns to read as binary, whatever they look like."""
    categorical: Names = ""
    """Columns to read as categories."""
    continuous: Names = ""
    """Columns to read as numbers."""
    nuisances: Names = ""
    """Further columns to treat as nuisances, beside those named `nuisance:...`."""
    unrelated: Names = ""
    """The nuisances that the target does not depend on."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark. `auto` takes either, and stops where a comma could also group thousands."""
    encoding: str = "utf-8-sig"
    """The text encoding of a CSV or TSV file."""

    def read(self, path: Path | None, known_concepts: list[str] | None = None, features: Sequence[str] = ()) -> Dataset:
        """For a trained model, give its concepts and its feature columns."""
        # Imported here, since training on other data needs no pyarrow.
        from cbmcore.data.table.reader import read_dataset
        from cbmcore.data.table.roles import Overrides

        description, root = self._description(path)
        if features and not description.features:
            description = description.model_copy(update={"features": tuple(features)})
        overrides = Overrides(
            kinds={kind: listed(getattr(self, kind)) for kind in KINDS},
            ignore=listed(self.ignore),
            nuisances=listed(self.nuisances),
            unrelated=listed(self.unrelated),
            concepts=listed(self.concepts),
            ordinary=[key for key in ("image", "split") if not getattr(self, key)],
            subgroups=listed(self.subgroups),
            finds_subjects=True,
            known_concepts=known_concepts,
        )
        return read_dataset(description, root, overrides)

    def _description(self, path: Path | None) -> tuple[Description, Path]:
        """With the folder that its paths start from. A key that is given takes the place of what it says."""
        from cbmcore.data.table.folders import split_tables

        tables = {} if path is None else split_tables(path) if path.is_dir() else {"train": path.name}
        if path is None or not tables:
            raise UserError(
                "Pass your table with --data FILE (.csv, .tsv, .xlsx, .parquet or .json), or its .yaml, or a folder "
                "whose train, valid and test each hold one table."
            )
        if path.suffix.lower() in SUFFIXES:
            description = read_description(path)
        else:
            description = Description(table=tables, target=Cells(column=self.target))
        given = self.identity()
        changes: dict[str, Any] = {key: given[key] for key in ("decimal", "encoding") if key in given}
        if "target" in given and self.target != description.target.column:
            changes |= {"target": Cells(column=self.target), "class_columns": ()}
        if "image" in given or self.text:
            changes |= {"image": None, "text": None, "features": (), "image_folders": None}
            changes |= {"text": self.text} if self.text else {"image": f"{{{self.image}}}" if self.image else None}
        if "split" in given and self.split:
            changes["split"] = Splits(column=self.split)
        if self.group:
            changes["group"] = Group(column=self.group)
        return description.model_copy(update=changes), path if path.is_dir() else path.parent
