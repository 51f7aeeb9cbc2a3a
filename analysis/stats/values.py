"""The values of one study on one dataset, over its seeds and test samples."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.stats.cells import Absent, Cell
from analysis.stats.variants import Variant, variants_of
from cbmcore.store.results import StoredResults
from cbmcore.store.runs import PartKey, decode_keys, policy_part
from cbmcore.store.schema import LARGE_TABLES
from cbmcore.store.selection import score
from cbmcore.store.specs import MetricSpec, Policy, decode_specs, on_test_set
from cbmcore.store.standing import Standing
from cbmcore.store.uncertainty import SampleScores
from cbmcore.store.upgrades import built_in_specs

_PREFERRED_POLICIES = ("information", "learned", "coop", "confidence", "prefix", "counted", "interview")
_NO_ROWS = np.empty(0, int)


@dataclass
class _StoredScores:
    """One run's score on each test sample, for each metric that has such."""

    scores: dict[tuple[str, str, int], NDArray[np.floating]] = field(default_factory=dict)
    """By part, metric and level."""
    samples: NDArray[np.integer] | None = None
    groups: NDArray[np.integer] | None = None
    further_groups: dict[str, NDArray[np.integer]] = field(default_factory=dict)
    """The subjects of a further test set's samples, by its part."""


class Values:
    """The metrics, curves and rows of some runs, by variant."""

    def __init__(self, results: StoredResults, runs: pd.DataFrame) -> None:
        self.results = results
        self.runs = runs
        self.first: dict[str, Any] = runs.iloc[0].to_dict()
        self.study = self.first["study"]
        self.dataset = self.first["data.name"]
        self.data_id = (
            self.first["data_fingerprint"] if pd.isna(self.first["pooled_data"]) else self.first["pooled_data"]
        )
        self.is_classification = self.first["task"] == "classification"
        self.measure = "accuracy" if self.is_classification else "r2"
        self.measure_name = "Accuracy (%)" if self.is_classification else "R² (%)"
        self.is_binary = self.is_classification and self.first["classes"] == 2
        self.is_unbalanced = bool(runs.unbalanced.eq(True).any())
        self.seed_of = dict(zip(runs.run_id, runs.seed, strict=True))
        self.top_of = dict(zip(runs.run_id, runs.concepts, strict=True))
        """Each run's number of concepts. Seeds that draw their own subset differ in it."""
        self.notices: list[str] = []
        self._stored_scores = lru_cache(maxsize=64)(self._read_scores)
        self._specs = self._collect_specs()
        self.variants = variants_of(runs[(runs.status == "done") & (runs.role == "replicate")])
        self._parts = self._parts_that_count()
        self._tables: dict[str, tuple[pd.DataFrame, dict[str, Any]]] = {}

    def _collect_specs(self) -> dict[str, MetricSpec]:
        """Collect each metric's spec. Where runs disagree, those in the study decide, and of those the latest."""
        runs = self.runs.assign(counts=self.runs.standing != Standing.RETIRED).sort_values(["counts", "finished"])
        specs: dict[str, MetricSpec] = {}
        for run in runs.drop_duplicates(["metric_specs", "evaluated"], keep="last").itertuples():
            parts = _keys(run.evaluated)
            for name, spec in decode_specs(run.metric_specs).items():
                if spec.part in parts or name not in specs:
                    specs[name] = spec
        return specs

    def _parts_that_count(self) -> dict[str, set[str]]:
        """Return each run's parts that may be averaged. Values computed in different ways never share a cell."""
        keys = {run_id: _keys(text) for run_id, text in zip(self.runs.run_id, self.runs.evaluated, strict=True)}
        in_study = set(self.runs.run_id[self.runs.standing != Standing.RETIRED])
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

    def _is_detailed(self, run_id: str) -> bool:
        return self.results.detailed is None or run_id in self.results.detailed

    @cached_property
    def detailed(self) -> list[Variant]:
        """The variants whose curves, histories and samples are at hand."""
        return [variant for variant in self.variants if self._is_detailed(variant.run_ids[0])]

    def spec(self, metric: str) -> MetricSpec:
        return self._specs.get(metric) or built_in_specs().get(metric) or MetricSpec(metric)

    def runs_with(self, variant: Variant, part: str) -> list[str]:
        return [run_id for run_id in variant.run_ids if part in self._parts[run_id]]

    @cached_property
    def absent_arms(self) -> list[str]:
        """Arms that were planned or tried, and have no finished replicate."""
        planned = {arm for arm, count in self.results.left.get(self.study, {}).items() if count}
        elsewhere = self.results.runs.query("study == @self.study and status == 'done' and role == 'replicate'").arm
        return sorted({*self.runs.arm, *(planned - set(elsewhere))} - {variant.arm for variant in self.variants})

    @cached_property
    def _values(self) -> dict[tuple[str, str, int], dict[str, float]]:
        """Every stored value by split, metric and level, and then by run."""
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
        """The names of the user's own metrics on the test split."""
        return [metric for metric in self._test_metrics if not self.spec(metric).built_in]

    @cached_property
    def _test_metrics(self) -> list[str]:
        return sorted({metric for split, metric, _ in self._values if split == "test"})

    @cached_property
    def test_sets(self) -> list[str]:
        """The names of the further test sets."""
        return list(dict.fromkeys(filter(None, (self.spec(metric).test_set for metric in self._test_metrics))))

    def content_of(self, variant: Variant, part: str) -> frozenset[str]:
        """Return the keys of the further test set that a variant's runs hold as this part."""
        keys = map(_keys, self.runs.evaluated[self.runs.run_id.isin(self.runs_with(variant, part))])
        return frozenset(of_run[part].further_set for of_run in keys if part in of_run)

    @cached_property
    def validation(self) -> dict[tuple[str, str, int], float]:
        """Every validation value, by run, metric and level."""
        found = [(key, by_run) for key, by_run in self._values.items() if key[0] == "val"]
        return {(i, metric, level): value for (_, metric, level), by_run in found for i, value in by_run.items()}

    @cached_property
    def validation_metrics(self) -> set[str]:
        return {metric for split, metric, _ in self._values if split == "val"}

    @cached_property
    def policies(self) -> dict[Policy, str]:
        """The policies that have curves on the test split, each with the name of its area."""
        specs = [self.spec(metric) for metric in self.metrics]
        return {spec.policy: spec.name for spec in specs if spec.policy}

    def cell(
        self, variant: Variant, metric: str, level: int | None = None, split: str = "test", **style: Any
    ) -> Cell | Absent:
        """Return a metric over a variant's seeds, in the metric's own unit. The level defaults to the top one."""
        spec = self.spec(metric)
        level = None if level == variant.levels[-1] else level
        found = {run_id: self._value(variant, run_id, split, metric, level) for run_id in variant.run_ids}
        values = {run_id: value for run_id, value in found.items() if not math.isnan(value)}
        if split == "test" and not spec.test_set and variant.row["known_concepts"] == 0 and "concepts" in spec.needs:
            return Absent.NOT_APPLICABLE
        if not values:
            return Absent.NOT_APPLICABLE if variant.unmet_needs.intersection(spec.needs) else Absent.MISSING
        unit: dict[str, Any] = {} if spec.in_percent else {"scale": 1, "digits": 3}
        if split == "test":
            unit["scores_of"] = partial(self.sample_scores, spec.part, metric, level)
            unit["is_rate"] = self.is_classification and spec.rate is not None
            worth = self._value(
                variant, variant.run_ids[0], split, on_test_set(spec.test_set, "balanced_samples"), None
            )
            if spec.rate == "over_classes" and not math.isnan(worth):
                unit["most_samples"] = worth * (len(values) if variant.is_pooled else 1)
        return Cell(values, seed_of=self.seed_of, **unit | style)

    def _value(self, variant: Variant, run_id: str, split: str, metric: str, level: int | None) -> float:
        """Return one run's value of a metric, or NaN if it has none."""

        def stored(name: str, at: int | None) -> float:
            return self._values.get((split, name, self.top_of[run_id] if at is None else at), {}).get(run_id, math.nan)

        if metric != "score" or not variant.score_levels or variant.is_pooled:
            return stored(metric, level)
        # Two arms that share a run may score it on different levels, so the stored `score` can't serve both.
        names = {False: self.measure, True: f"corrected_{self.measure}"}
        return score(lambda at, corrected: stored(names[corrected], at), variant.score_levels, not variant.no_concepts)

    def sample_scores(self, part: str, metric: str, level: int | None, run_id: str) -> SampleScores | None:
        """A run's score on each test sample, by default at its top level. None if those weren't stored."""
        if not self._is_detailed(run_id):  # Asked first, so that such runs push no other out of the cache.
            return None
        stored = self._stored_scores(run_id)
        scores = stored.scores.get((part, metric, self.top_of[run_id] if level is None else level))
        groups = stored.further_groups.get(part, stored.groups)
        return None if scores is None or groups is None else SampleScores(scores, groups)

    def groups_of(self, run_id: str, samples: NDArray[np.integer]) -> NDArray[np.integer]:
        """Return the subject of each of some of a run's test samples."""
        stored = self._stored_scores(run_id)
        if stored.samples is None or stored.groups is None:
            return samples
        return stored.groups[np.searchsorted(stored.samples, samples)]

    def _read_scores(self, run_id: str) -> _StoredScores:
        stored = _StoredScores()
        if run_id not in self.results.files or not self._is_detailed(run_id):
            return stored
        rows = self.results.files[run_id].read("sample_scores")
        keys = zip(*(rows[name].to_pylist() for name in ("part", "metric", "level")), strict=True)
        for key, scores, samples, groups in zip(keys, rows["scores"], rows["samples"], rows["groups"], strict=True):
            if scores.is_valid:
                stored.scores[key] = scores.values.to_numpy()
            elif key[0] != "levels":
                stored.further_groups[key[0]] = groups.values.to_numpy()
            else:
                stored.samples = samples.values.to_numpy()
                stored.groups = groups.values.to_numpy()
        return stored

    def mean(self, variant: Variant, metric: str, level: int | None = None, split: str = "test") -> float:
        """Return a metric's mean as tables show it, or NaN if there is no such value."""
        cell = self.cell(variant, metric, level, split)
        return cell.mean if isinstance(cell, Cell) else float("nan")

    def rows(self, table: str, variant: Variant, part: str | None = None) -> pd.DataFrame:
        """The variant's rows of a result table, from the runs whose `part` counts."""
        run_ids = variant.run_ids if part is None else self.runs_with(variant, part)
        if table in LARGE_TABLES or not len(getattr(self.results, table)):  # A small one may not have been loaded.
            return self.results.read(table, run_ids)
        if table not in self._tables:
            frame = getattr(self.results, table)
            self._tables[table] = frame, frame.groupby("run_id", observed=True).indices
        frame, places = self._tables[table]
        return frame.take(np.concatenate([_NO_ROWS, *(places.get(run_id, _NO_ROWS) for run_id in run_ids)]))

    def curves(self, variant: Variant, policy: str, head: str = "full", column: str | None = None) -> pd.DataFrame:
        """Test curves with k as the index and a column per run. Empty if there are none.

        Where seeds have different numbers of concepts, each curve is stretched to the length of the first seed's.
        """
        rows = self.rows("interventions", variant, policy_part(policy))
        rows = rows[(rows.split == "test") & (rows.policy == policy) & (rows["head"] == head)]
        curves = rows.astype({"run_id": str}).pivot(index="k", columns="run_id", values=column or self.measure)
        lengths = rows.groupby("run_id", observed=True, sort=False).size()
        if lengths.nunique() <= 1:
            return curves
        shares = np.linspace(0, 1, lengths.iloc[0])
        stretched = {run_id: np.interp(shares * (n - 1), range(n), curves[run_id][:n]) for run_id, n in lengths.items()}
        return pd.DataFrame(stretched).rename_axis("k")

    def point_of_curve(self, variant: Variant, policy: str, k: int, column: str | None = None) -> Cell | Absent:
        """The test score through the full head after k corrections. `column` names another than the main measure."""
        curves = self.curves(variant, policy, column=column).dropna()
        if k not in curves.index or not self.has_one_size(variant):
            return Absent.NOT_APPLICABLE if variant.no_concepts else Absent.MISSING
        if column not in (None, self.measure):  # The samples' scores are those of the main measure.
            return Cell(curves.loc[k].to_dict(), seed_of=self.seed_of)
        scores_of = partial(self.sample_scores, policy_part(policy), "prefix_curve", k)
        return Cell(curves.loc[k].to_dict(), seed_of=self.seed_of, scores_of=scores_of, is_rate=self.is_classification)

    def lookup(self, variant: Variant) -> pd.Series:
        """The test score in percent of a lookup table on the first k true concepts of its order, by k."""
        return 100 * self.curves(variant, "ceiling", "lookup").mean(axis=1)

    def policy_for(self, variant: Variant, error: float = 0.0) -> str | None:
        """The label of the policy that stands for a model when a simulated expert answers. No result decides it."""
        usable = [
            p for p in self.policies if p.error == error and not (p.is_oracle or p.by_group or p.has_real_answers)
        ]
        usable = [policy for policy in usable if self.runs_with(variant, policy_part(policy.label))]
        usable = [policy for policy in usable if isinstance(self.cell(variant, self.policies[policy]), Cell)]
        order = [*_PREFERRED_POLICIES, *(policy.name for policy in usable)]
        return min(usable, key=lambda policy: order.index(policy.name)).label if usable else None

    def has_one_size(self, variant: Variant) -> bool:
        """Whether all its seeds have the same number of concepts."""
        return len({self.top_of[run_id] for run_id in variant.run_ids}) == 1


def _keys(evaluated: Any) -> dict[str, PartKey]:
    """Decode a run's part keys without their file names, on which the values don't depend."""
    keys = {} if pd.isna(evaluated) else decode_keys(evaluated)
    return {name: replace(key, names="") for name, key in keys.items()}
