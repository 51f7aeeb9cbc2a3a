"""Finding a study's main data, and the run on it that is best on validation."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from cbmcore.config.errors import ResultsError
from cbmcore.store.results import StoredResults
from cbmcore.store.rows import Row
from cbmcore.store.runs import decode_levels
from cbmcore.store.selection import Objective, comparable_objective, score
from cbmcore.store.specs import decode_specs
from cbmcore.store.standing import Standing


def data_ids(runs: pd.DataFrame) -> pd.Series:
    """The same for all runs that may share a table."""
    return runs.pooled_data.fillna(runs.data_fingerprint)


def alteration(row: Mapping[str, Any]) -> float:
    """How far a run's data is from the dataset as it is. A study's main results are those with the least."""

    def value(key: str, default: float) -> float:
        return row[key] if isinstance(row.get(key), float) and not math.isnan(row[key]) else default

    noise = value("data.concept_noise", 0) + value("data.test_noise", 0)
    return noise + 2 - value("data.train_fraction", 1) - value("data.concept_fraction", 1)


def planned_order(results: StoredResults) -> dict[str, int]:
    """Each run's first place in its study's record."""
    return {e.run_id: i for record in results.records.values() for i, e in reversed(list(enumerate(record.entries)))}


def best_run(results: StoredResults, budget: int | None) -> tuple[str, str]:
    """The run to export, and the rule that chose it. Only validation values are looked at."""
    done = results.runs.query("status == 'done' and role == 'replicate'")
    if done.empty:
        raise ResultsError("No replicate has finished yet, so there is nothing to select.")
    runs = _on_the_main_data(done, planned_order(results))
    is_correctable = runs.not_applicable == ""
    runs = (runs[is_correctable] if is_correctable.any() else runs).sort_values("seed")
    validation = results.metrics.query("split == 'val'").set_index(["run_id", "metric", "level"]).value.to_dict()

    candidates = []
    for _, seeds in runs.groupby([runs.arm, runs.pooled_config.fillna(runs.config_id), runs.training_version]):
        rows: list[Any] = seeds.to_dict("records")
        if _level_for(rows[0], budget):
            merits = pd.Series([merit(row, budget, validation) for row in rows], dtype=float)
            candidates.append((rows[0]["standing"] == Standing.CURRENT, merits.fillna(-math.inf).mean(), rows[0]))
    if not candidates:
        offered = ", ".join(map(str, sorted({level for text in runs.levels for level in decode_levels(text)})))
        raise ResultsError(f"No run has a head for a budget of {budget}. The budgets here are: {offered or 'none'}.")
    _, mean_merit, best = max(candidates, key=lambda candidate: candidate[:2])
    shown = _shown(best, budget, mean_merit)
    rule = f"the first seed of the config of {best['arm']} that has the best selection score, {shown}."
    if done.groupby(["study", "data.name"]).ngroups > 1:
        rule += f" Of the studies and datasets here, the latest was used: {best['study']} on {best['data.name']}."
    return best["run_id"], rule


def _shown(row: Row, budget: int | None, mean_merit: float) -> str:
    objective = objective_of(row)
    if budget not in (None, row["concepts"]):
        return f"{100 * mean_merit:.1f}% with {budget} concepts"
    value = objective.sign * mean_merit
    return f"{100 * value:.1f}%" if objective.metric.in_percent else f"{value:.3f}"


def objective_of(row: Row) -> Objective:
    """Return the first objective by which a run's arm selects."""
    return Objective.parse(row["objective_name"].split(",")[0], decode_specs(row["metric_specs"]).__getitem__)


def _on_the_main_data(runs: pd.DataFrame, order: Mapping[str, int]) -> pd.DataFrame:
    """Of the study and dataset that finished last."""
    latest = runs.sort_values("finished").iloc[-1]
    runs = runs[(runs.study == latest.study) & (runs["data.name"] == latest["data.name"])]
    rows: list[Any] = runs.assign(data_id=data_ids(runs)).to_dict("records")
    main = min(rows, key=lambda row: (alteration(row), order.get(row["run_id"], len(order))))
    return runs[data_ids(runs) == main["data_id"]]


def _level_for(row: Row, budget: int | None) -> int | None:
    """The level whose validation values stand for the budget. A shared head can be cut between its levels."""
    levels = decode_levels(row["levels"])
    if budget is None:
        return levels[-1]
    if budget in levels or (row.get("model.shared_head") is True and 0 < budget <= levels[-1]):
        return max((level for level in levels if level <= budget), default=levels[0])
    return None


def merit(row: Row, budget: int | None, validation: Mapping[Any, float]) -> float:
    """Return a run's selection score, signed so that higher is better. It ranks flat and nested models alike."""
    objective = objective_of(row)
    metric = comparable_objective(objective.metric.name)
    if metric and budget in (None, row["concepts"]):
        return objective.sign * validation.get((row["run_id"], metric, row["concepts"]), math.nan)
    measure = "accuracy" if row["task"] == "classification" else "r2"

    def headline(level: int, corrected: bool) -> float:
        return validation.get((row["run_id"], f"corrected_{measure}" if corrected else measure, level), math.nan)

    sign = objective.sign if budget in (None, row["concepts"]) else 1
    return sign * score(headline, [_level_for(row, budget) or 0], has_concepts=True)
