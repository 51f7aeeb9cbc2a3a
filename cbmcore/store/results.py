"""A study's results, as DataFrames."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd
import pyarrow as pa

from cbmcore.store.folder import Folder
from cbmcore.store.reading import read_rows
from cbmcore.store.record import StudyRecord
from cbmcore.store.runs import StoredRun, without_parts
from cbmcore.store.schema import TABLES


@dataclass(frozen=True)
class RunFiles:
    """Where a run's tables are."""

    folder: Folder
    stored: StoredRun
    tables: list[str]
    hidden_parts: set[str]
    """Those that are stored, but that no study counts."""

    def read(self, table: str) -> pa.Table:
        if table not in self.tables:
            return TABLES[table].empty_table()
        return self.shown(table, read_rows(self.folder, table, self.stored.run_id))

    def shown(self, table: str, rows: pa.Table) -> pa.Table:
        return without_parts(table, rows, self.hidden_parts, self.stored.specs) if self.hidden_parts else rows


@dataclass(frozen=True)
class StoredResults:
    """The tables of the runs that count, as DataFrames, with what is known of their studies."""

    runs: pd.DataFrame
    metrics: pd.DataFrame
    history: pd.DataFrame
    interventions: pd.DataFrame
    stopping: pd.DataFrame
    ranking: pd.DataFrame
    resamples: pd.DataFrame
    pictures: pd.DataFrame
    problems: list[str] = field(default_factory=list)
    """What could not be read."""
    left: dict[str, dict[str, int]] = field(default_factory=dict)
    """Per study and arm, the runs that were planned and have not ended."""
    code: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """Per study and arm, the keys of the user's own code when it was last swept."""
    notices: list[str] = field(default_factory=list)
    """What was left out, and why."""
    records: dict[str, StudyRecord] = field(default_factory=dict, repr=False)
    files: dict[str, RunFiles] = field(default_factory=dict, repr=False)
    fetch_samples: Callable[[str, pd.DataFrame], pd.DataFrame] | None = field(default=None, repr=False)
    """For a report that may show the user's own data: adds the images and texts to a run's table of mistakes."""
    detailed: frozenset[str] | None = field(default=None, repr=False)
    """For the report of a very large study: the only runs whose curves, histories and samples are read."""

    @property
    def shows_samples(self) -> bool:
        return self.fetch_samples is not None

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A row for each replicate, split, level and sample. It is read when first asked for."""
        frame = self.read("predictions")
        for name in ("target", "predicted", "corrected"):
            numbers = frame.pop(f"{name}_number")
            if numbers.notna().any():
                frame[name] = numbers if frame[name].isna().all() else frame[name].astype(object).fillna(numbers)
        classes = frame.target.dtype.categories if isinstance(frame.target.dtype, pd.CategoricalDtype) else None
        if classes is not None:  # With the same categories, the three columns can be compared.
            classes = classes.union(frame.predicted.cat.categories).union(frame.corrected.cat.categories)
            frame = frame.astype(dict.fromkeys(("target", "predicted", "corrected"), pd.CategoricalDtype(classes)))
        return frame

    @cached_property
    def concept_predictions(self) -> pd.DataFrame:
        """A row for each replicate, split, sample and concept. It is read when first asked for."""
        return self.read("concept_predictions")

    @cached_property
    def breakdowns(self) -> pd.DataFrame:
        """Test results by class, concept and nuisance, and the confusion matrix. It is read when first asked for."""
        return self.read("breakdowns")

    def read(self, table: str, run_ids: Iterable[str] | None = None) -> pd.DataFrame:
        """A table of some of the runs, as it is stored."""
        chosen = self.files if run_ids is None else run_ids
        return as_frame(table, [self.files[run_id].read(table) for run_id in chosen if run_id in self.files])


def as_frame(table: str, pieces: list[pa.Table]) -> pd.DataFrame:
    pieces = [compact([piece]) for piece in pieces or [TABLES[table].empty_table()]]
    return pa.concat_tables(pieces).to_pandas()


def compact(pieces: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(pieces).combine_chunks()
    columns = [column.dictionary_encode() if column.type == pa.string() else column for column in table.columns]
    return pa.table(columns, table.column_names)
