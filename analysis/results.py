"""`load`, and the `Results` that it gives: the stored tables, and tables and plots of your choosing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbmcore.store.reader import Reader
from cbmcore.store.results import StoredResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from analysis.artefacts.chosen import ChosenTable, Metrics, Names


@dataclass(frozen=True)
class Results(StoredResults):
    """The tables of the runs that count, as DataFrames. Text columns other than those of `runs` are categorical.

    `runs` has a row for each arm that a run serves. The other tables have each run once.
    """

    def table(
        self,
        arms: "Names | None" = None,
        metrics: "Metrics | None" = None,
        *,
        level: int | None = None,
        split: "Names" = "test",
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
            split: `"test"`, `"val"` or the name of a further test set. Several give each column once for each.
            policy: With this, `correction_auc` is that policy's area, and accuracy at a level is its curve's value
                after so many corrections.
            where: Keep only the configs with these values, as in `{"data.train_fraction": 1}`.
            study: Only this one. By default the table has every study's arms, paired where their test rows are the
                same. An arm that several studies have is called `STUDY/ARM`.

        Examples:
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

        Examples:
            >>> figure = analysis.load("results/example").curves("random", {"cbm": "CBM", "matryoshka": "Ours"})
            >>> figure.savefig("curves.pdf")
        """
        from analysis.artefacts import chosen

        choice = chosen.Choice.of(self, study, arms, where or {}, against)
        if against in (None, "cost"):
            return chosen.correction_curves(choice, policy, head, by_cost=against == "cost")
        return chosen.curves_against(choice, str(against), metric)


def load(
    *locations: str | Path,
    tables: Iterable[str] | None = None,
    run_ids: Iterable[str] | None = None,
    all_runs: bool = False,
) -> Results:
    """Read each study as it now stands. A run with a damaged file is left out and listed in `problems`.

    Args:
        locations: Results folders or URIs, or folders that hold them. Default: `results`.
        tables: Read only these tables beside `runs`.
        run_ids: Read only these runs, whether or not they are still in their study.
        all_runs: Also read the runs that have left their study. Their `standing` in `runs` is `"left"`.

    Examples:
        >>> results = analysis.load("results/example")
        >>> sorted(set(results.runs.arm))
        ['cbm', 'matryoshka']
        >>> test = results.predictions.query("split == 'test' and level == 8")
        >>> bool((test.predicted == test.target).mean() > 0.5)
        True
    """
    return Results(**vars(Reader(tables, run_ids, all_runs).of(locations).results()))
