"""A comparison: the runs of one study on one dataset, and their values over seeds."""

import json
from collections import defaultdict
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from analysis.stats.cells import MISSING, NOT_APPLICABLE, Cell
from analysis.stats.variants import Variant, variants_of
from analysis.store import version_1
from analysis.store.metric_specs import StoredMetric, StoredPolicy, decode_specs
from analysis.store.results import Results
from analysis.store.runs import policy_part
from analysis.store.schema import LARGE_TABLES
from analysis.store.selection import Objective, front
from analysis.store.standing import Standing

_MOST_PLOTTED = 16
_NO_ROWS = np.empty(0, int)


class Comparison:
    def __init__(self, results: Results, runs: pd.DataFrame) -> None:
        self.results, self.runs = results, runs
        self.first: dict[str, Any] = runs.iloc[0].to_dict()
        self.study, self.dataset = self.first["study"], self.first["data.name"]
        self.is_classification = self.first["task"] == "classification"
        self.measure = "accuracy" if self.is_classification else "r2"
        self.measure_name = "Accuracy (%)" if self.is_classification else "R² (%)"
        self.seed_of = dict(zip(runs.run_id, runs.seed, strict=True))
        self.notices: list[str] = []
        self._specs = self._collect_specs()
        self.variants = variants_of(self._reported_replicates())
        self._parts = self._parts_that_count()
        self._tables: dict[str, tuple[pd.DataFrame, dict[str, Any]]] = {}

    def _collect_specs(self) -> dict[str, StoredMetric]:
        """Where runs disagree on a metric, those in the study decide, and of those the latest."""
        runs = self.runs.assign(counts=self.runs.standing != Standing.LEFT).sort_values(["counts", "finished"])
        specs: dict[str, StoredMetric] = {}
        for run in runs.drop_duplicates(["metric_specs", "evaluated"], keep="last").itertuples():
            parts = _keys(run.evaluated)
            for name, spec in decode_specs(run.metric_specs).items():
                if spec.part in parts or name not in specs:
                    specs[name] = spec
        return specs

    def _reported_replicates(self) -> pd.DataFrame:
        """A version 1 store doesn't say which config won a search. Of those that it confirmed, the best still count."""
        done = self.runs[self.runs.status == "done"]
        replicates = done[done.role == "replicate"]
        trials = done[(done.role == "search") & done.config_id.isin(replicates.config_id)]
        winners = set(replicates.config_id[~replicates.search_id.isin(trials.search_id)])
        for _, own in trials.sort_values("trial").groupby("search_id"):
            winners |= set(self.unbeaten(own).config_id)
        return replicates[(replicates.standing != Standing.UNRECORDED) | replicates.config_id.isin(winners)]

    def _parts_that_count(self) -> dict[str, set[str]]:
        """By run. Values of one part that were computed in different ways never share a cell."""
        keys = {run_id: _keys(text) for run_id, text in zip(self.runs.run_id, self.runs.evaluated, strict=True)}
        in_study = set(self.runs.run_id[self.runs.standing != Standing.LEFT])
        counted = {run_id: set(keys[run_id]) for variant in self.variants for run_id in variant.run_ids}
        for variant in self.variants:
            for part in sorted(set().union(*(keys[run_id] for run_id in variant.run_ids))):
                key_of = {run_id: keys[run_id][part] for run_id in variant.run_ids if part in keys[run_id]}
                if len(set(key_of.values())) == 1:
                    continue
                wanted = {key for run_id, key in key_of.items() if run_id in in_study}
                dropped = [run_id for run_id, key in key_of.items() if wanted != {key}]
                for run_id in dropped:
                    counted[run_id].discard(part)
                self.notices.append(
                    f"{self.study}: the seeds of {variant.label} hold different versions of {part}, so {len(dropped)} "
                    "of them are left out of it. Running the study again recomputes it."
                )
        return counted

    def spec(self, metric: str) -> StoredMetric:
        return self._specs.get(metric) or version_1.built_in_specs().get(metric) or StoredMetric(metric)

    def runs_with(self, variant: Variant, part: str) -> list[str]:
        return [run_id for run_id in variant.run_ids if part in self._parts[run_id]]

    @cached_property
    def absent_arms(self) -> list[str]:
        """Arms that were planned or tried, and have no finished replicate."""
        planned = {arm for arm, left in self.results.left.get(self.study, {}).items() if left}
        elsewhere = self.results.runs.query("study == @self.study and status == 'done' and role == 'replicate'").arm
        return sorted({*self.runs.arm, *(planned - set(elsewhere))} - {variant.arm for variant in self.variants})

    @cached_property
    def _values(self) -> dict[tuple[str, str, int], dict[str, float]]:
        """By split, metric and level, then by run."""
        rows = self.results.metrics[self.results.metrics.run_id.isin(self._parts)]
        part_of = {metric: self.spec(metric).part for metric in rows.metric.unique()}
        columns = (rows[name].tolist() for name in ("run_id", "split", "metric", "level", "value"))
        found: dict[tuple[str, str, int], dict[str, float]] = defaultdict(dict)
        for run_id, split, metric, level, value in zip(*columns, strict=True):
            if part_of[metric] in self._parts[run_id]:
                found[split, metric, level][run_id] = value
        return dict(found)

    @cached_property
    def metrics(self) -> list[str]:
        """The names of the built-in metrics on the test split."""
        return [metric for metric in self._test_metrics if self.spec(metric).built_in]

    @cached_property
    def own_metrics(self) -> list[str]:
        """The same of the user's own."""
        return [metric for metric in self._test_metrics if not self.spec(metric).built_in]

    @cached_property
    def _test_metrics(self) -> list[str]:
        return sorted({metric for split, metric, _ in self._values if split == "test"})

    @cached_property
    def policies(self) -> dict[StoredPolicy, str]:
        """Those with curves on the test split, each with the name of its area."""
        return {policy: metric for metric in self.metrics if (policy := self.spec(metric).policy)}

    def cell(
        self, variant: Variant, metric: str, level: int | None = None, split: str = "test", **style: Any
    ) -> Cell | str:
        """Over the variant's seeds, at its top level by default, and in the metric's own unit."""
        spec = self.spec(metric)
        if metric == "score" and variant.score_levels:
            by_run = self._scores(variant, split)
        else:
            by_run = self._values.get((split, metric, variant.levels[-1] if level is None else level), {})
        values = {run_id: by_run[run_id] for run_id in variant.run_ids if run_id in by_run}
        if not values:
            return NOT_APPLICABLE if variant.unmet_needs.intersection(spec.needs) else MISSING
        unit: dict[str, Any] = {} if spec.in_percent else {"scale": 1, "digits": 3}
        return Cell(values, **unit | style)

    def _scores(self, variant: Variant, split: str) -> dict[str, float]:
        """Two arms that share a run may score it on different levels, so the stored `score` can't serve both."""
        metrics = [self.measure] if variant.no_concepts else [self.measure, f"corrected_{self.measure}"]
        terms = [self._values.get((split, metric, level), {}) for level in variant.score_levels for metric in metrics]
        complete = [run_id for run_id in variant.run_ids if all(run_id in term for term in terms)]
        return {run_id: fmean(term[run_id] for term in terms) for run_id in complete}

    def mean(self, variant: Variant, metric: str, level: int | None = None, split: str = "test") -> float:
        """As tables show it; NaN if there is no such value."""
        cell = self.cell(variant, metric, level, split)
        return cell.mean if isinstance(cell, Cell) else float("nan")

    def rows(self, table: str, variant: Variant, part: str | None = None) -> pd.DataFrame:
        """The variant's rows of a result table, from the runs whose `part` counts."""
        run_ids = variant.run_ids if part is None else self.runs_with(variant, part)
        if table in LARGE_TABLES:
            return self.results.read(table, run_ids)
        if table not in self._tables:
            frame = getattr(self.results, table)
            self._tables[table] = frame, frame.groupby("run_id", observed=True).indices
        frame, places = self._tables[table]
        return frame.take(np.concatenate([_NO_ROWS, *(places.get(run_id, _NO_ROWS) for run_id in run_ids)]))

    def curves(self, variant: Variant, policy: str, head: str = "full", column: str | None = None) -> pd.DataFrame:
        """Test curves with k as the index and a column per run. Empty if there are none."""
        rows = self.rows("interventions", variant, policy_part(policy))
        rows = rows[(rows.split == "test") & (rows.policy == policy) & (rows["head"] == head)]
        return rows.astype({"run_id": str}).pivot(index="k", columns="run_id", values=column or self.measure)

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
        """Those that a plot can hold."""
        return [variant for variant in self._best_per("arm") if variant in self.plotted]

    @cached_property
    def plotted(self) -> list[Variant]:
        """As many as a plot can hold: each model's best, each arm's best, then the best of the rest."""
        wanted = dict.fromkeys([*self.best_per_model, *self._best_per("arm"), *self.ranked])
        kept = list(wanted)[: max(_MOST_PLOTTED, len(self.best_per_model))]
        return [variant for variant in self.variants if variant in kept]

    def families(self, key: str) -> list[list[Variant]]:
        """Groups of variants whose configs differ in this key alone."""
        groups: dict[tuple[Any, ...], dict[Any, Variant]] = defaultdict(dict)
        for variant in self.variants:
            if key in variant.config and variant.row["standing"] != Standing.OUTDATED:
                others = [item for item in variant.config.items() if item[0] != key]
                groups[variant.row["code"], *others].setdefault(variant.config[key], variant)
        return [list(group.values()) for group in groups.values() if len(group) > 1]


def _keys(evaluated: Any) -> dict[str, str]:
    return {} if pd.isna(evaluated) else json.loads(evaluated)


def comparisons(results: Results) -> list[Comparison]:
    """Runs on different data never share a table."""
    current = results.runs[~from_earlier_code(results)]
    return [Comparison(results, runs) for _, runs in current.groupby(["study", "data_fingerprint"])]


def from_earlier_code(results: Results) -> pd.Series:
    """Which runs of a version 1 store came from an earlier state of the user's own model, dataset or loss."""

    def is_earlier(run: Any) -> bool:
        latest = results.code.get((run.study, run.arm), [run.code])
        return run.standing == Standing.UNRECORDED and bool(run.code) and run.code not in latest

    columns = results.runs[["study", "arm", "code", "standing"]]
    return pd.Series([is_earlier(run) for run in columns.itertuples()], results.runs.index, bool)
