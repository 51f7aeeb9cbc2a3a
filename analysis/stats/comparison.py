"""Choosing among the configs of one study on one dataset. Every choice is made on validation."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache, cached_property
from statistics import fmean, mode
from typing import Any

import pandas as pd

from analysis.stats.cells import Absent, Cell
from analysis.stats.values import Values
from analysis.stats.variants import Variant
from cbmcore.store.best_run import data_ids, merit, objective_of
from cbmcore.store.results import StoredResults
from cbmcore.store.selection import Objective, comparable_objective, front
from cbmcore.store.standing import Standing

_MOST_PLOTTED = 16
WITH_CORRECTIONS = ("score", "correction_score", "balanced_score")
"""The objectives whose selection score is half a score with corrections."""


class Comparison(Values):
    """The runs of one study on one dataset: their values, and which of their configs are best."""

    def __init__(self, results: StoredResults, runs: pd.DataFrame) -> None:
        super().__init__(results, runs)
        self._merits = cache(self._read_merits)
        self.variants += self._choices_by_fold()

    def _read_merits(self, variant: Variant) -> dict[str, float]:
        """Return each run's selection score, signed so that higher is better. A run without one comes last."""
        rows = (variant.row | {"run_id": run_id, "concepts": self.top_of[run_id]} for run_id in variant.run_ids)
        values = {row["run_id"]: merit(row, None, self.validation) for row in rows}
        return {run_id: -math.inf if math.isnan(value) else value for run_id, value in values.items()}

    def selection_score(self, variant: Variant) -> Cell | Absent:
        """Return the validation score by which configs are ranked, in the report and by `cbmsweep export`."""
        objective = objective_of(variant.row)
        uses_corrections = objective.metric.name in WITH_CORRECTIONS
        if (
            variant.row["not_applicable"]
            and uses_corrections
            and not all(v.row["not_applicable"] for v in self.variants)
        ):
            return Absent.NOT_APPLICABLE
        values = {run_id: objective.sign * v for run_id, v in self._merits(variant).items() if math.isfinite(v)}
        unit: dict[str, Any] = {} if objective.metric.in_percent else {"scale": 1, "digits": 3}
        return Cell(values, **unit) if values else Absent.MISSING

    @property
    def selection_title(self) -> str:
        return "Selection score (%)" if self.objective.metric.in_percent else "Selection score"

    @property
    def selection_rule(self) -> str:
        """A sentence that defines the selection score."""
        name = self.objective.metric.name
        if name not in WITH_CORRECTIONS:
            lower = ", where lower is better" if self.objective.sign < 0 else ""
            return f"The selection score is {comparable_objective(name)} on validation{lower}."
        accuracy = "balanced accuracy" if name == "balanced_score" else "accuracy"
        measure = accuracy if self.is_classification else "R²"
        return f"The selection score is the mean of validation {measure} without corrections and with all of them."

    def _choices_by_fold(self) -> list[Variant]:
        """Return, for each arm and model, a variant made of each fold's own best config.

        One fold validates on rows that another tests on, so a mean over folds must not choose anything.
        """
        pooled = [variant for variant in self.variants if variant.is_pooled and variant.is_current]
        rivals: dict[tuple[Variant, ...], str] = {}
        for column in ("arm", "model.name"):
            for name in dict.fromkeys(variant.row[column] for variant in pooled):
                rivals.setdefault(tuple(variant for variant in pooled if variant.row[column] == name), name)
        choices = []
        for variants, name in ((variants, name) for variants, name in rivals.items() if len(variants) > 1):
            choice = self._best_of_each_fold({variant: self._merits(variant) for variant in variants})
            row = choice.row | ({} if len({variant.arm for variant in variants}) == 1 else {"arm": f"any {name}"})
            choices.append(replace(choice, label=f"{name} (chosen in each fold)", row=row))
        return choices

    def _best_of_each_fold(self, merits: dict[Variant, dict[str, float]]) -> Variant:
        """Return a variant of each fold's best run, with the label and row of the commonest winner."""
        runs = [(value, run_id, variant) for variant, by_run in merits.items() for run_id, value in by_run.items()]
        best = {self.seed_of[run[1]]: run[1:] for run in sorted(runs, key=lambda run: run[0])}
        run_ids, winners = zip(*(best[seed] for seed in sorted(best)), strict=True)
        return replace(mode(winners), run_ids=run_ids, is_chosen_by_fold=True)

    @cached_property
    def choice(self) -> Variant | None:
        """The config to take, by the rule of `cbmsweep export`. One that predicts no concepts comes last."""
        variants = sorted((v for v in self.variants if not v.is_chosen_by_fold), key=lambda variant: variant.arm)
        variants = [variant for variant in variants if variant.is_current] or variants
        variants = [variant for variant in variants if not variant.row["not_applicable"]] or variants
        merits = {variant: self._merits(variant) for variant in variants}
        if len(merits) > 1 and all(variant.is_pooled for variant in merits):
            return self._best_of_each_fold(merits)
        return max(merits, key=lambda variant: fmean(merits[variant].values()), default=None)

    def objectives_of(self, runs: pd.DataFrame) -> list[Objective]:
        """Return the objectives by which the first of these runs was selected."""
        return [Objective.parse(label, self.spec) for label in runs.objective_name.iloc[0].split(",")]

    @cached_property
    def objective(self) -> Objective:
        """What the study selects by."""
        record = self.results.records.get(self.study)
        if record:
            return Objective.parse(record.objectives[0], self.spec)
        return self.objectives_of(self.runs.sort_values("finished").tail(1))[0]

    def unbeaten(self, trials: pd.DataFrame) -> pd.DataFrame:
        """Return the finished trials on one search's Pareto front, best on its first objective first."""
        done = trials[trials.status == "done"]
        return done.iloc[front(done[["objective", "objective_2"]].to_numpy().tolist(), self.objectives_of(trials))]

    @cached_property
    def ranked(self) -> list[Variant]:
        """The variants by their mean selection score, best first. Outdated and retired ones come last."""

        def badness(variant: Variant) -> tuple[bool, bool, bool, float, str]:
            loss = -fmean(self._merits(variant).values())
            lacks_concepts = bool(variant.row["not_applicable"])
            return not variant.is_current, lacks_concepts, not variant.is_chosen_by_fold, loss, variant.arm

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
        """The variants that a plot has room for: each model's best, each arm's best, then the best of the rest."""
        return self.foremost(_MOST_PLOTTED)

    def foremost(self, count: int) -> list[Variant]:
        wanted = dict.fromkeys([*self.best_per_model, *self.best_per_arm, *self.ranked])
        kept = set(list(wanted)[: max(count, len(self.best_per_model))])
        return [variant for variant in self.variants if variant in kept]

    def families(self, key: str) -> list[list[Variant]]:
        """Groups of variants whose configs differ in this key alone."""
        groups: dict[tuple[Any, ...], dict[Any, Variant]] = defaultdict(dict)
        for variant in self.variants:
            if key in variant.config and variant.row["standing"] != Standing.OUTDATED and not variant.is_chosen_by_fold:
                others = [item for item in variant.config.items() if item[0] != key]
                groups[variant.row["code"], *others].setdefault(variant.config[key], variant)
        return [list(group.values()) for group in groups.values() if len(group) > 1]


def comparisons(results: StoredResults) -> list[Comparison]:
    """Split results by study and dataset, since runs on different data never share a table."""
    runs = results.runs
    return [Comparison(results, group) for _, group in runs.groupby([runs.study, data_ids(runs)])]
