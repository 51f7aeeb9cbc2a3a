"""Scores by the values of the columns in `data.subgroups`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analysis.render.artefact import Artefact, table
from analysis.stats.answer import LEAST_SAMPLES
from analysis.stats.cells import Absent, Cell, Interval, Rounded
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant
from cbmcore.store.uncertainty import SampleScores, over_seeds_and_samples

Members = dict[str, NDArray[np.integer]]
"""By run, the subgroup's positions in the test split."""


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    rows = [row for variant in comparison.plotted_arms for row in _rows(comparison, variant)]
    if rows:
        caption = (
            f"Each arm's best config on the test split. A score needs {LEAST_SAMPLES} samples, and is n/a with "
            "fewer. A column of many numbers is cut into quarters."
        )
        caption += " All subgroups share one operating point." if comparison.is_binary else ""
        yield table(comparison, "subgroups", "Results by subgroup", caption, rows)


def _rows(comparison: Comparison, variant: Variant) -> Iterator[dict[str, Any]]:
    stored = comparison.rows("details", variant, "details").query("split == 'test' and by == 'subgroup'")
    subgroups: dict[tuple[str, str], Members] = defaultdict(dict)
    for run_id, name, item, members in stored[["run_id", "name", "item", "members"]].to_numpy():
        subgroups[name, item][run_id] = members
    for (name, item), members in subgroups.items():
        row: dict[str, Any] = {"Model": variant.label, "Column": name, "Value": item}
        if not comparison.is_classification:
            yield row | _errors(comparison, members)
            continue
        row["Samples"], row["Accuracy (%)"] = _rate(comparison, "levels", "accuracy", members)
        if "sensitivity" in comparison.metrics:
            row["Positives"], row["Sensitivity (%)"] = _rate(comparison, "operating_point", "sensitivity", members)
            row["Negatives"], row["Specificity (%)"] = _rate(comparison, "operating_point", "specificity", members)
        yield row


def _count(scores: dict[str, SampleScores]) -> int:
    """Count a subgroup's samples. Seeds score the same ones, and folds each their own."""
    distinct = {(run.groups.tobytes(), len(run.scores)) for run in scores.values()}
    return sum(size for _, size in distinct)


def _rate(comparison: Comparison, part: str, metric: str, members: Members) -> tuple[int, Cell | Absent]:
    scores = {}
    for run_id, places in members.items():
        whole = comparison.sample_scores(part, metric, None, run_id)
        if whole:
            scores[run_id] = SampleScores(whole.scores[places], whole.groups[places]).scored()
    scores = {run_id: run for run_id, run in scores.items() if len(run.scores)}
    count = _count(scores)
    if count < LEAST_SAMPLES:
        return count, Absent.NOT_APPLICABLE
    values = {run_id: float(run.scores.mean()) for run_id, run in scores.items()}
    return count, Cell(values, scores_of=scores.get, is_rate=True, shows_interval=True)


def _errors(comparison: Comparison, members: Members) -> dict[str, Any]:
    squares = {}
    for run_id, places in members.items():
        whole = comparison.sample_scores("levels", "rmse", None, run_id)
        if whole:  # A sample's score is (rmse + e² / rmse) / 2.
            rmse = whole.scores.mean()
            squares[run_id] = SampleScores((2 * whole.scores[places] - rmse) * rmse, whole.groups[places])
    count = _count(squares)
    if count < LEAST_SAMPLES:
        return {"Samples": count, "RMSE": Absent.NOT_APPLICABLE}
    mean, low, high = map(math.sqrt, mean_square_interval(list(squares.values())))
    return {"Samples": count, "RMSE": Rounded(mean, 3), "95% interval": Interval(low, high, 3)}


def mean_square_interval(runs: list[SampleScores]) -> tuple[float, float, float]:
    """The mean, and its 95% interval: that of normal errors, or a wider one if the squares vary more than theirs."""
    from scipy.special import chdtri

    estimate = over_seeds_and_samples(runs)
    mean = max(estimate.mean, 0)
    freedom = max(estimate.groups, 1.0)
    if estimate.half_width > 0:
        freedom = min(freedom, max(2 * (1.96 * mean / estimate.half_width) ** 2, 1))
    return mean, mean * freedom / chdtri(freedom, 0.025), mean * freedom / chdtri(freedom, 0.975)
