"""`Study`: a study's description, with the two ways to run it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeps.engine.planning.options import Options
from sweeps.engine.planning.study import StudyDescription
from sweeps.engine.planning.study_files import origin_of
from sweeps.engine.process_state import process_state_kept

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
        objective: The validation metric that selects, or two for a Pareto front.
        artefacts: The tables and figures that it is meant to yield.
        name: What results call it. Default: its file's name, or `notebook`.
        protocol: Set by `benchmark_of`.

    Example:
        >>> study = Study(
        ...     "Does dropout help?",
        ...     [Arm("cbm", grid={"model.dropout": [0, 0.3]})],
        ...     {"data.name": "table", "model.name": "cbm", "train.epochs": 5},
        ... )
    """

    def main(self) -> None:
        """Run the calling file with the command line's flags, as `cbmsweep run FILE` does."""
        from sweeps.engine.cli import main

        main(["run", sys.argv[0], *sys.argv[1:]])

    def run(
        self,
        *,
        data: str | PathLike[str] | None = None,
        out: str | PathLike[str] | None = None,
        preset: str | None = None,
        seeds: int | None = None,
        first_seed: int = 0,
        samples: int | None = None,
        set: Mapping[str, Any] | None = None,
        grid: Mapping[str, Sequence[Any]] | None = None,
        arm: str | Sequence[str] = (),
        objective: str | Sequence[str] = (),
        log: str | Sequence[str] = (),
        callbacks: Sequence[Any] = (),
        **flags: Any,
    ) -> "Results":
        """Run the study, or resume it, and return its results. A failed run is a row of `runs`, not an exception.

        The keywords are the flags of `cbmsweep run`. Afterwards the environment, logging, warnings and `sys.path` are
        as they were.

        Args:
            data: The dataset's folder, or your table.
            out: A folder or URI. Default: `results/NAME`.
            preset: `"smoke"`, `"quick"` or `"paper"`. Default: `"paper"` if there are GPUs, else `"quick"`.
            seeds: Replicates of each reported config.
            first_seed: The first replicate's seed.
            samples: The search budget of each arm and grid point.
            set: Keys to pin wherever they apply.
            grid: Axes to add or replace.
            arm: Run only this arm, or these.
            objective: A validation metric, or two.
            log: `"mlflow"`, `"wandb"` or both.
            callbacks: Ray Tune callbacks. A trial's config has the dotted keys, and each of its results is an epoch.
            flags: The other flags, with `_` for `-`, such as `workers=2`, `max_hours=8` or `prune=False`.

        Example:
            >>> study = Study("?", [Arm("cbm")], {"data.name": "table", "model.name": "cbm"}, name="first")
            >>> results = study.run(data="table.csv", preset="quick", seeds=2, set={"train.epochs": 5})
            first: preset quick...
            >>> results.runs.status.tolist()
            ['done', 'done']
        """
        options = Options(
            data=None if data is None else Path(data).expanduser(),
            out=None if out is None else str(out),
            preset=preset,
            seeds=seeds,
            first_seed=first_seed,
            samples=samples,
            pinned={key: _plain(value) for key, value in (set or {}).items()},
            grid={key: _plain(axis) for key, axis in (grid or {}).items()},
            arms=_names(arm),
            objective=_names(objective),
            log=_names(log),
            callbacks=tuple(callbacks),
            **flags,
        )
        with process_state_kept():
            from sweeps.engine.commands.run import sweep

            return sweep(origin_of(self), options).results()


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _plain(value: Any) -> Any:
    """Paths, ranges and NumPy's values as the text, lists and numbers that a config holds."""
    if isinstance(value, PathLike):
        return str(value)
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
