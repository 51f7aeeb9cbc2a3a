"""Choosing among the configs of one study on one dataset. Every choice is made on validation."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import pandas as pd

from analysis.stats.cells import Cell
from analysis.stats.values import Values
from analysis.stats.variants import Variant
from cbmcore.store.best_run import data_ids
from cbmcore.store.results import StoredResults
from cbmcore.store.selection import Objective, front
from cbmcore.store.standing import Standing

_MOST_PLOTTED = 16


class Comparison(Values):
    """The runs of one study on one dataset: their values, and which of their configs are best."""

    def objectives_of(self, runs: pd.DataFrame) -> list[Objective]:
        """What the first of these runs was selected by."""
        return [Objective.parse(label, self.spec) for label in runs.objective_name.iloc[0].split(",")]

    @cached_property
    def objective(self) -> Objective:
        """What the study selects by."""
        if record := self.results.records.get(self.study):
            return Objective.parse(record.objectives[0], self.spec)
        return self.objectives_of(self.runs.sort_values("finished").tail(1))[0]

    def validation_objective(self, variant: Variant) -> Cell | str:
        return self.cell(variant, self.objective.metric.name, split="val")

    def unbeaten(self, trials: pd.DataFrame) -> pd.DataFrame:
        """The finished trials on one search's front, best on its first objective first."""
        done = trials[trials.status == "done"]
        return done.iloc[front(done[["objective", "objective_2"]].to_numpy().tolist(), self.objectives_of(trials))]

    @cached_property
    def ranked(self) -> list[Variant]:
        """Best first, by the mean validation objective. Outdated variants and those that left the study come last."""

        def badness(variant: Variant) -> tuple[bool, float]:
            cell = self.validation_objective(variant)
            return not variant.is_current, -self.objective.sign * cell.mean if isinstance(cell, Cell) else float("inf")

        return sorted(self.variants, key=badness)

    def _best_per(self, column: str) -> list[Variant]:
        best = {variant.row[column]: variant for variant in reversed(self.ranked)}
        return [variant for variant in self.variants if best[variant.row[column]] is variant]

    @cached_property
    def best_per_model(self) -> list[Variant]:
        return self._best_per("model.name")

    @cached_property
    def best_per_arm(self) -> list[Variant]:
        return self._best_per("arm")

    @cached_property
    def plotted_arms(self) -> list[Variant]:
        """Each arm's best config, as far as a plot can hold them."""
        return [variant for variant in self.best_per_arm if variant in self.plotted]

    @cached_property
    def plotted(self) -> list[Variant]:
        """As many as a plot can hold: each model's best, each arm's best, then the best of the rest."""
        return self.foremost(_MOST_PLOTTED)

    def foremost(self, count: int) -> list[Variant]:
        wanted = dict.fromkeys([*self.best_per_model, *self.best_per_arm, *self.ranked])
        kept = set(list(wanted)[: max(count, len(self.best_per_model))])
        return [variant for variant in self.variants if variant in kept]

    def families(self, key: str) -> list[list[Variant]]:
        """Groups of variants whose configs differ in this key alone."""
        groups: dict[tuple[Any, ...], dict[Any, Variant]] = defaultdict(dict)
        for variant in self.variants:
            if key in variant.config and variant.row["standing"] != Standing.OUTDATED:
                others = [item for item in variant.config.items() if item[0] != key]
                groups[variant.row["code"], *others].setdefault(variant.config[key], variant)
        return [list(group.values()) for group in groups.values() if len(group) > 1]


def comparisons(results: StoredResults) -> list[Comparison]:
    """Runs on different data never share a table."""
    runs = results.runs
    return [Comparison(results, group) for _, group in runs.groupby([runs.study, data_ids(runs)])]
