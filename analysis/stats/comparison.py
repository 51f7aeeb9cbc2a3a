"""Grouping runs for the report: one comparison per study and data, one variant per config."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis.stats.cells import MISSING, Cell
from analysis.store.results import Results
from analysis.store.selection import front, in_percent, parse_objective

MODEL_ORDER = (
    "vanilla",
    "cbm",
    "hard",
    "cem",
    "ecbm",
    "arcbm",
    "scbm",
    "label_free",
    "sparse",
    "minimal",
    "matryoshka",
    "minimal_matryoshka",
)
_MOST_PLOTTED = 16
_NO_ROWS = np.empty(0, int)
_NEEDS_CONCEPTS = ("concept_", "correct", "rule", "lazy", "budget")


@dataclass(frozen=True, eq=False)
class Variant:
    """The finished replicates of one config. Only these are ever averaged."""

    label: str
    row: dict[str, Any]
    """One of its rows in `runs`."""
    run_ids: tuple[str, ...]

    @property
    def model(self) -> str:
        return self.row["model.name"]

    @cached_property
    def levels(self) -> list[int]:
        return [int(level) for level in self.row["levels"].split("-")]

    @cached_property
    def config(self) -> dict[str, Any]:
        return config_of(self.row)

    @property
    def chosen(self) -> str:
        """The values that its search settled on."""
        return describe(self.row, json.loads(self.row["searched"]))


def config_of(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if "." in key and not pd.isna(value)}


def describe(row: dict[str, Any], keys: list[str]) -> str:
    def shown(key: str) -> str:
        value = row[key]
        text = (
            "unset"
            if pd.isna(value)
            else f"{value:g}"
            if isinstance(value, float)
            else str(value).lower()
            if isinstance(value, bool)
            else value
        )
        return f"{key.removesuffix('.name').split('.')[-1]}={text}"

    return ", ".join(map(shown, keys))


class Comparison:
    def __init__(self, results: Results, runs: pd.DataFrame) -> None:
        self.results, self.runs = results, runs
        self.first: dict[str, Any] = runs.iloc[0].to_dict()
        self.study, self.dataset = self.first["study"], self.first["data.name"]
        self.is_classification = self.first["task"] == "classification"
        self.measure = "accuracy" if self.is_classification else "r2"
        self.measure_name = "Accuracy (%)" if self.is_classification else "R² (%)"
        self.seed_of = dict(zip(runs.run_id, runs.seed, strict=True))
        self.variants = _variants(runs)
        self._ids = {run_id for variant in self.variants for run_id in variant.run_ids}
        self._tables: dict[str, tuple[pd.DataFrame, dict[str, Any]]] = {}

    @cached_property
    def absent_arms(self) -> list[str]:
        """Arms that were planned or tried, and have no finished replicate."""
        planned = {arm for arm, left in self.results.left.get(self.study, {}).items() if left}
        elsewhere = self.results.runs.query("study == @self.study and status == 'done' and role == 'replicate'").arm
        return sorted({*self.runs.arm, *(planned - set(elsewhere))} - {variant.row["arm"] for variant in self.variants})

    @cached_property
    def _figures(self) -> dict[tuple[str, str, int], dict[str, float]]:
        rows = self.results.metrics[self.results.metrics.run_id.isin(self._ids)]
        found: dict[tuple[str, str, int], dict[str, float]] = defaultdict(dict)
        for run_id, split, metric, level, value in zip(
            *(rows[c].tolist() for c in ("run_id", "split", "metric", "level", "value")), strict=True
        ):
            found[split, metric, level][run_id] = value
        return dict(found)

    @cached_property
    def metrics(self) -> list[str]:
        """The names of the figures on the test split."""
        return sorted({metric for split, metric, _ in self._figures if split == "test"})

    def cell(
        self, variant: Variant, metric: str, level: int | None = None, split: str = "test", **style: Any
    ) -> Cell | str:
        """Over the variant's seeds, at its top level by default."""
        by_run = self._figures.get((split, metric, variant.levels[-1] if level is None else level), {})
        if values := {run_id: by_run[run_id] for run_id in variant.run_ids if run_id in by_run}:
            return Cell(values, **style)
        phrases = metric == "ois" and "phrases" in variant.row["not_applicable"]
        return "n/a" if phrases or (variant.row["not_applicable"] and metric.startswith(_NEEDS_CONCEPTS)) else MISSING

    def mean(self, variant: Variant, metric: str, level: int | None = None, split: str = "test") -> float:
        """In percent; NaN if there is no such figure."""
        cell = self.cell(variant, metric, level, split)
        return cell.mean if isinstance(cell, Cell) else float("nan")

    def rows(self, table: str, variant: Variant) -> pd.DataFrame:
        """The variant's rows of a result table."""
        if table not in self._tables:
            frame = getattr(self.results, table)
            self._tables[table] = frame, frame.groupby("run_id", observed=True).indices
        frame, places = self._tables[table]
        return frame.take(np.concatenate([places.get(run_id, _NO_ROWS) for run_id in variant.run_ids]))

    def curves(self, variant: Variant, policy: str, head: str = "full", column: str | None = None) -> pd.DataFrame:
        """Test curves with k as the index and a column per run. Empty if there are none."""
        rows = self.rows("interventions", variant)
        rows = rows[(rows.split == "test") & (rows.policy == policy) & (rows["head"] == head)]
        return rows.astype({"run_id": str}).pivot(index="k", columns="run_id", values=column or self.measure)

    def validation_objective(self, variant: Variant) -> Cell | str:
        style = {} if in_percent(self.objective) else {"scale": 1, "digits": 3}
        return self.cell(variant, parse_objective(self.objective)[0], split="val", **style)

    @cached_property
    def objective(self) -> str:
        return self.runs.sort_values("finished").objective_name.iloc[-1].split(",")[0]

    @cached_property
    def ranked(self) -> list[Variant]:
        """Best first, by the mean validation objective."""
        sign = parse_objective(self.objective)[1]
        cells = {variant: self.validation_objective(variant) for variant in self.variants}
        return sorted(
            self.variants,
            key=lambda v: -sign * cell.mean if isinstance(cell := cells[v], Cell) else float("inf"),
        )

    def _best_per(self, column: str) -> list[Variant]:
        best = {variant.row[column]: variant for variant in reversed(self.ranked)}
        return [variant for variant in self.variants if best[variant.row[column]] is variant]

    @cached_property
    def best_per_model(self) -> list[Variant]:
        return self._best_per("model.name")

    @cached_property
    def best_per_arm(self) -> list[Variant]:
        """Those that a figure can hold."""
        return [variant for variant in self._best_per("arm") if variant in self.plotted]

    @cached_property
    def plotted(self) -> list[Variant]:
        """As many as a figure can hold: each model's best, each arm's best, then the best of the rest."""
        wanted = dict.fromkeys([*self.best_per_model, *self._best_per("arm"), *self.ranked])
        kept = list(wanted)[: max(_MOST_PLOTTED, len(self.best_per_model))]
        return [variant for variant in self.variants if variant in kept]

    def families(self, key: str) -> list[list[Variant]]:
        """Groups of variants whose configs differ in this key alone."""
        groups = defaultdict(list)
        for variant in self.variants:
            if key in variant.config:
                groups[(variant.row["code"], *(item for item in variant.config.items() if item[0] != key))].append(
                    variant
                )
        return [group for group in groups.values() if len(group) > 1]


def comparisons(results: Results) -> list[Comparison]:
    """Runs on different data never share a table."""
    current = results.runs[~outdated(results)]
    return [Comparison(results, runs) for _, runs in current.groupby(["study", "data_fingerprint"])]


def outdated(results: Results) -> pd.Series:
    """Which runs came from an earlier version of a user's own model, dataset or loss."""
    runs = results.runs
    rows = zip(runs.study, runs.arm, runs.code, strict=True)
    return pd.Series([bool(code) and code not in results.code.get((study, arm), [code]) for study, arm, code in rows])


def unbeaten(trials: pd.DataFrame) -> pd.DataFrame:
    """The finished trials on one search's front, best on its first objective first."""
    done, objectives = trials[trials.status == "done"], trials.objective_name.iloc[0].split(",")
    return done.iloc[front(done[["objective", "objective_2"]].to_numpy().tolist(), objectives)]


def _current_winners(runs: pd.DataFrame, replicates: pd.DataFrame) -> set[str]:
    """A larger budget can find a better config. Of those that a search has confirmed, only the best still count."""
    trials = runs[(runs.role == "search") & (runs.status == "done") & runs.config_id.isin(replicates.config_id)]
    kept = set(replicates.config_id[~replicates.search_id.isin(trials.search_id)])
    for _, own in trials.sort_values("trial").groupby("search_id"):
        kept |= set(unbeaten(own).config_id)
    return kept


def _variants(runs: pd.DataFrame) -> list[Variant]:
    replicates = runs[(runs.role == "replicate") & (runs.status == "done")].sort_values("seed")
    replicates = replicates[replicates.config_id.isin(_current_winners(runs, replicates))]
    ids = replicates.groupby("config_id").run_id.agg(tuple)
    by_arm = defaultdict(list)
    for row in replicates.drop_duplicates("config_id").to_dict("records"):
        by_arm[row["arm"]].append(row)

    variants = []
    for arm, rows in by_arm.items():
        differing = [key for key in rows[0] if "." in key and len({str(row[key]) for row in rows}) > 1]
        searched = {key for row in rows for key in json.loads(row["searched"])}
        options = [[key for key in differing if key not in searched], differing, [*differing, "config_id"]]
        if len({row["preset"] for row in rows}) > 1:
            options = [["preset"], *(["preset", *keys] for keys in options)]
        keys = next(keys for keys in options if max(Counter(describe(row, keys) for row in rows).values()) == 1)
        variants += [
            Variant(f"{arm} ({describe(row, keys)})" if keys else arm, row, ids[row["config_id"]]) for row in rows
        ]

    def place(variant: Variant) -> tuple[Any, ...]:
        words = [float(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+\.?\d*)", variant.label))]
        model = MODEL_ORDER.index(variant.model) if variant.model in MODEL_ORDER else len(MODEL_ORDER)
        return model, variant.model, variant.row["arm"] != variant.model, words

    return sorted(variants, key=place)
