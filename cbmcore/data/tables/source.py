"""The keys of a user's own table."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cbmcore.config.errors import UserError
from cbmcore.config.section import Formerly, Mark
from cbmcore.data.checks.copies import Conflicts, with_conflicts_settled
from cbmcore.data.checks.leaks import refuse_giveaways
from cbmcore.data.dataset import Dataset
from cbmcore.data.source import DataSource, Names, register_dataset
from cbmcore.data.tables.description import KINDS, SUFFIXES, ColumnRules, Description, Group, Splits, read_description
from cbmcore.data.words import listed

if TYPE_CHECKING:
    from cbmcore.data.tables.trained import Trained

DRAFT_KEYS = ("target", "encoding", "decimal")


@register_dataset("table")
class Table(DataSource):
    """The user's own table, or its description."""

    is_public = False

    target: str = "label"
    """The attribute or column to predict."""
    image: Names = "image"
    """The column of image paths, which are relative to the table. Several views are separated by commas."""
    text: str = ""
    """A column of text to use as the input, beside any views that `data.image` names."""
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
    unassigned: Annotated[Literal["refuse", "concepts"], Formerly("concepts"), Mark.NOT_IN_ID] = "refuse"
    """What becomes of a column that has no role and isn't plainly a concept."""
    conflicts: Annotated[Conflicts, Formerly("keep"), Mark.NOT_IN_ID] = "refuse"
    """What becomes of rows that have the same input and different classes."""
    giveaways: Annotated[Literal["refuse", "keep"], Formerly("keep"), Mark.NOT_IN_ID] = "refuse"
    """What becomes of a concept or a feature that gives the class away by itself."""

    def read(self, path: Path | None, trained: "Trained | None" = None) -> Dataset:
        """Read it to train on, or else as new data for a `trained` model."""
        # Imported here, since training on other data needs no pyarrow.
        from cbmcore.data.tables.reader import read_dataset
        from cbmcore.data.tables.roles import Overrides

        description, root = self._description(path)
        overrides = Overrides(
            kinds={kind: listed(getattr(self, kind)) for kind in KINDS},
            ignore=listed(self.ignore),
            nuisances=listed(self.nuisances),
            unrelated=listed(self.unrelated),
            concepts=listed(self.concepts),
            ordinary=[key for key in ("image", "split") if not getattr(self, key)],
            subgroups=listed(self.subgroups),
            comparators=listed(self.comparators),
            takes_any_concept=self.unassigned == "concepts",
        )
        dataset = read_dataset(description, root, overrides, trained, self._draft_command(path))
        if trained:
            return dataset
        if description.giveaways == "refuse" and not description.image_folders:
            refuse_giveaways(dataset)
        return with_conflicts_settled(dataset, description.conflicts)

    def _draft_command(self, path: Path | None) -> str:
        if path is None or path.is_dir() or path.suffix.lower() in SUFFIXES:
            return ""
        keys = [f"data.{key}={value}" for key, value in self.changed_values().items() if key in DRAFT_KEYS]
        flags = ["--data", str(path), "--write", str(path.with_name("dataset.yaml"))]
        flags += [word for key in keys for word in ("--set", key)]
        return f"This drafts a description with those roles, for you to check: cbmsweep describe {shlex.join(flags)}"

    def _description(self, path: Path | None) -> tuple[Description, Path]:
        """Return the description, and the folder that its paths start from. A `data.*` key overrides it."""
        from cbmcore.data.tables.folders import split_tables

        tables = {} if path is None else split_tables(path) if path.is_dir() else {"train": path.name}
        if path is None or not tables:
            raise UserError(
                "Pass your table with --data FILE (.csv, .tsv, .xlsx, .parquet or .json), or its .yaml, or a folder "
                "whose train, valid and test each hold one table."
            )
        if path.suffix.lower() in SUFFIXES:
            description = read_description(path)
        else:
            description = Description(table=tables, target=ColumnRules(column=self.target))
        given = self.model_dump(exclude_defaults=True)
        changes: dict[str, Any] = {k: given[k] for k in ("decimal", "encoding", "conflicts", "giveaways") if k in given}
        if "target" in given and self.target != description.target.column:
            changes |= {"target": ColumnRules(column=self.target), "class_columns": ()}
        if "image" in given or self.text:
            views = tuple(f"{{{column}}}" for column in listed(given.get("image", "")))
            changes |= {"image": views, "text": self.text or None, "features": {}, "image_folders": None}
        if "split" in given and self.split:
            changes["split"] = Splits(column=self.split)
        if self.group:
            changes["group"] = Group(column=self.group)
        return description.model_copy(update=changes), path if path.is_dir() else path.parent
