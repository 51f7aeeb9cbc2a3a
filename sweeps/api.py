"""`Study`: a study's description, with the two ways to run it."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sweeps.engine.planning.options import Options
from sweeps.engine.planning.study import StudyDescription
from sweeps.engine.planning.study_files import origin_of
from sweeps.engine.process_state import process_state_kept, use_our_analysis

if TYPE_CHECKING:
    from analysis import Results


@dataclass(frozen=True)
class Study(StudyDescription):
    """A question, and the arms whose comparison answers it.

    Args:
        question: One sentence, for `cbmsweep list` and the record.
        arms: What to compare.
        base: Keys for every arm that has them.
        seeds: Replicates of each reported config.
        samples: The search budget of each arm and grid point.
        objective: The validation metric that selects, or two for a Pareto front. Default: `score`, or
            `balanced_score` for unbalanced classes.
        artefacts: The tables and figures that it is meant to yield.
        name: What results call it. Default: its file's name, or `notebook`.
        protocol: Set by `benchmark_of`.
        papers: Whose own tables the report gives: `"Matryoshka"`, `"Minimal"`, or both.

    Examples:
        >>> study = Study(
        ...     "Does dropout help?",
        ...     [Arm("cbm", grid={"model.dropout": [0, 0.3]})],
        ...     {"data.name": "table", "model.name": "cbm", "train.epochs": 5},
        ... )
    """

    def main(self) -> None:
        """Run the calling file with the command line's flags, as `cbmsweep run FILE` does."""
        from sweeps.cli.app import main

        main(["run", sys.argv[0], *sys.argv[1:]])

    def run(self, **options: Any) -> "Results":
        """Run the study, or resume it, and return its results. A failed run is a row of `runs`, not an exception.

        Afterwards the environment, logging, warnings and `sys.path` are as they were.

        Args:
            options: The flags of `cbmsweep run`, with `_` for `-`, such as `data="table.csv"`, `workers=2` or
                `prune=False`. `set` and `grid` take mappings, and `arm`, `objective` and `log` take one name or
                several. `callbacks` takes Ray Tune callbacks: a trial's config has the dotted keys, and each of its
                results is an epoch.

        Examples:
            >>> study = Study("?", [Arm("cbm")], {"data.name": "table", "model.name": "cbm"}, name="first")
            >>> results = study.run(data="table.csv", preset="quick", seeds=2, set={"train.epochs": 5})
            first: preset quick...
            >>> results.runs.status.tolist()
            ['done', 'done']
        """
        checked = Options.from_keywords(options)
        use_our_analysis()
        with process_state_kept():
            from analysis.results import Results
            from sweeps.cli.run import sweep

            return Results(**vars(sweep(origin_of(self), checked).results()))
