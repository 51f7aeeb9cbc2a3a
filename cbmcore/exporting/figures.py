"""A model's scores on some samples, with their intervals and subgroups, as a model card and `score` give them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from cbmcore.evaluation.outputs.details import subgroups_of
from cbmcore.evaluation.part import Measurement
from cbmcore.runtime.arrays import Array
from cbmcore.store.rows import Row
from cbmcore.store.uncertainty import SampleScores, over_seeds_and_samples
from cbmcore.training.observed import Observed
from cbmcore.training.run import Run

LEAST_SAMPLES = 5
"""A subgroup with fewer isn't scored."""
RATES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "positive_predictive_value": "Positive predictive value",
    "negative_predictive_value": "Negative predictive value",
    "auroc": "AUROC",
    "positive_average_precision": "Average precision",
    "concept_accuracy": "Concept accuracy",
    "corrected_accuracy": "Accuracy, all corrected",
}
IN_PERCENT = RATES | {"r2": "R²", "corrected_r2": "R², all corrected"}
SCORE_TITLES = IN_PERCENT | {
    "brier": "Brier score",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "weighted_kappa": "Weighted kappa",
    "mean_absolute_error": "Mean absolute error",
}
"""The scores that an export keeps."""
AS_FACTS = ("corrected_accuracy", "corrected_r2")
"""Those of a perfect expert whose answers are taken as facts."""
_MEANS_OVER_CLASSES = ("balanced_accuracy", "macro_f1", "auroc")


class Figure(NamedTuple):
    """A score and its 95% interval, whose ends are None if the samples' own scores aren't known."""

    value: float
    low: float | None = None
    high: float | None = None

    def text(self, metric: str) -> str:
        scale, digits, unit = (100, 1, "%") if metric in IN_PERCENT else (1, 3, "")
        value, low, high = (f"{scale * (number or 0):z.{digits}f}" for number in self)
        if self.low is None:
            return value + unit
        return f"{value}{unit} ({low}{' to ' if low.startswith('-') else '–'}{high})"


class SubgroupFigure(NamedTuple):
    """One score of the samples that have one value in a column."""

    column: str
    value: str
    metric: str
    samples: int
    figure: Figure | None
    """None if they are too few."""


@dataclass(frozen=True)
class ScoredSamples:
    """One run's metrics on N samples, by name and level."""

    values: dict[tuple[str, int], float] = field(default_factory=dict)
    scores: dict[tuple[str, int], Array] = field(default_factory=dict)
    """Each sample's own."""
    groups: Array | None = None
    subgroups: tuple[tuple[str, str, Array], ...] = ()
    balanced_samples: float = math.inf
    """How many samples they are worth for a mean over the classes."""

    @classmethod
    def of(cls, seen: Observed, measurements: Iterable[Measurement]) -> Self:
        found = {(m.metric, m.level): m for m in measurements if not math.isnan(m.value)}
        groups = seen.rows if seen.dataset.groups is None else seen.dataset.groups[seen.rows]
        counts = seen.truth.target.unique(return_counts=True)[1].double()
        return cls(
            {key: m.value for key, m in found.items()},
            {key: m.scores().double().cpu().numpy() for key, m in found.items() if m.scores},
            groups,
            tuple(subgroups_of(seen)),
            len(counts) ** 2 / (1 / counts).sum().item(),
        )

    @classmethod
    def of_run(cls, run: Run) -> Self:
        # Imported here, since they need pyarrow, which using an export doesn't.
        from cbmcore.evaluation.catalogue import data_parts
        from cbmcore.evaluation.evaluator import EvalConfig, Evaluation

        evaluation = Evaluation(run)
        parts = EvalConfig(metrics=(), policies=(), predictions=False).parts() + data_parts(run.dataset)
        measurements = [m for part in parts for m in evaluation.measure(part, "test").measurements]
        return cls.of(evaluation.observed["test"], measurements)

    @classmethod
    def of_rows(cls, metrics: list[Row], sample_scores: list[Row], details: list[Row]) -> Self:
        """Read them from a stored run's test rows of those three tables."""
        values = {(row["metric"], row["level"]): row["value"] for row in metrics}
        scores = {(r["metric"], r["level"]): np.array(r["scores"], float) for r in sample_scores if r["scores"]}
        groups = next(
            (np.array(row["groups"]) for row in sample_scores if row["groups"] and row["part"] == "levels"), None
        )
        subgroups = tuple((r["name"], r["item"], np.array(r["members"])) for r in details if r["by"] == "subgroup")
        worth = next((value for (name, _), value in values.items() if name == "balanced_samples"), math.inf)
        return cls(values, scores, groups, subgroups, worth)

    def figures(self, level: int) -> dict[str, Figure]:
        return {name: self.figure(name, level) for name in SCORE_TITLES if (name, level) in self.values}

    def figure(self, metric: str, level: int) -> Figure:
        value = self.values[metric, level]
        scores = self.scores.get((metric, level))
        if scores is None or self.groups is None:
            return Figure(value)
        worth = self.balanced_samples if metric in _MEANS_OVER_CLASSES else math.inf
        return with_interval(value, SampleScores(scores, self.groups), metric in RATES, worth)

    def subgroup_figures(self, level: int) -> list[SubgroupFigure]:
        metrics = [name for name in ("accuracy", "sensitivity", "specificity", "rmse") if (name, level) in self.scores]
        found = []
        for column, value, members in self.subgroups:
            for metric in metrics:
                assert self.groups is not None
                scored = SampleScores(self.scores[metric, level][members], self.groups[members]).scored()
                figure = None if len(scored.scores) < LEAST_SAMPLES else self._of_subgroup(metric, level, scored)
                found.append(SubgroupFigure(column, value, metric, len(scored.scores), figure))
        return found

    def _of_subgroup(self, metric: str, level: int, scored: SampleScores) -> Figure:
        mean = float(scored.scores.mean())
        if metric != "rmse":
            return with_interval(mean, scored, is_rate=True)
        overall = self.values[metric, level]  # A sample's score is (rmse + its squared error / rmse) / 2.
        return Figure(math.sqrt(max((2 * mean - overall) * overall, 0)))

    def beats_a_constant(self, level: int, classes: int) -> bool:
        """Whether the fairest score's interval lies above what one constant answer gets. True if it's unknown."""
        chance = {"auroc": 0.5} if classes == 2 else {"balanced_accuracy": 1 / max(classes, 1), "r2": 0.0}
        figures = self.figures(level)
        lowest = {name: figure.value if figure.low is None else figure.low for name, figure in figures.items()}
        return all(lowest[name] > value for name, value in chance.items() if name in lowest)


def with_interval(value: float, scores: SampleScores, is_rate: bool, most_samples: float = math.inf) -> Figure:
    estimate = over_seeds_and_samples([scores])
    if math.isnan(estimate.half_width):
        return Figure(value)
    if is_rate:
        return Figure(value, *estimate.rate_interval(most_samples))
    return Figure(value, value - estimate.half_width, value + estimate.half_width)


def stored_figures(description: dict[str, Any]) -> dict[str, Figure]:
    """Return an export's own test scores."""
    scores = description["test_scores"]
    intervals = description["test_intervals"]
    return {name: Figure(scores[name], *intervals.get(name, ())) for name in SCORE_TITLES if name in scores}
