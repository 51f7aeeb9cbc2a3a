"""A study's results, as DataFrames."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from analysis.store.folder import Folder
from analysis.store.record import StudyRecord
from analysis.store.runs import StoredRun, read_rows, without_parts
from analysis.store.schema import TABLES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from analysis.artefacts.chosen import ChosenTable, Metrics, Names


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
class Results:
    """The tables of the runs that count. Text columns other than those of `runs` are categorical.

    `runs` has a row for each arm that a run serves. The other tables have each run once.
    """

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
    detailed: frozenset[str] | None = field(default=None, repr=False)
    """For the report of a very large study: the only runs whose curves, histories and samples are read."""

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

    def table(
        self,
        arms: "Names | None" = None,
        metrics: "Metrics | None" = None,
        *,
        level: int | None = None,
        split: str = "test",
        policy: str | None = None,
        where: Mapping[str, Any] | None = None,
        study: str | None = None,
    ) -> "ChosenTable":
        """A table of your choosing, with the report's statistics. It has `to_latex`, `to_markdown` and `to_frame`.

        Args:
            arms: The rows, in order. A mapping renames them. An arm with a grid has a row for each point. Default: all.
            metrics: The columns, likewise. `("accuracy", 16)` is a metric at one level. Default: accuracy, without and
                with corrections.
            level: For every other column. Default: all of a model's concepts.
            split: `"test"` or `"val"`.
            policy: With this, `correction_auc` is that policy's area, and accuracy at a level is its curve's value
                after so many corrections.
            where: Keep only the configs with these values, as in `{"data.train_fraction": 1}`.
            study: Which one, if the results hold several.

        Example:
            >>> results = analysis.load("results/example")
            >>> table = results.table({"matryoshka": "Ours", "cbm": "CBM"}, ["accuracy", "auroc"])
            >>> table.to_frame()["Model"].tolist(), "AUROC" in table.to_latex()
            (['Ours', 'CBM'], True)
        """
        from analysis.artefacts import chosen

        return chosen.table(chosen.Choice.of(self, study, arms, where or {}), metrics, level, split, policy)

    def curves(
        self,
        policy: "Names" = "prefix",
        arms: "Names | None" = None,
        *,
        head: str = "full",
        against: str | None = None,
        metric: str | None = None,
        where: Mapping[str, Any] | None = None,
        study: str | None = None,
    ) -> "Figure":
        """Test curves as a matplotlib figure for one column of a paper. A band is one standard deviation over seeds.

        Args:
            policy: Whose correction curves to draw. It may be several, and a mapping renames them.
            arms: As in `table`.
            head: `"full"`, or `"matched"` for the prefix policy.
            against: What to put on the x axis in the place of corrections: `"cost"`, from `eval.costs`, or a config
                key such as `"data.train_fraction"`.
            metric: What to plot against that key. Default: accuracy, or R².
            where: As in `table`.
            study: As in `table`.

        Example:
            >>> figure = analysis.load("results/example").curves("random", {"cbm": "CBM", "matryoshka": "Ours"})
            >>> figure.savefig("curves.pdf")
        """
        from analysis.artefacts import chosen

        choice = chosen.Choice.of(self, study, arms, where or {}, against)
        if against in (None, "cost"):
            return chosen.correction_curves(choice, policy, head, by_cost=against == "cost")
        return chosen.curves_against(choice, str(against), metric)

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
