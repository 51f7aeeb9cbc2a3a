"""From a trained run to measurements and rows of the result tables."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import PositiveInt, field_validator

from cbmcore.config.section import Mark, Section
from cbmcore.data.test_sets import FurtherTestSet
from cbmcore.evaluation.catalogue import data_parts, find_part, parts_for, spec_in
from cbmcore.evaluation.costs import Costs
from cbmcore.evaluation.curves.corrections import policy_part
from cbmcore.evaluation.further_sets import further_set_part
from cbmcore.evaluation.needs import are_met
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.evaluation.policies.policy import parse_policy
from cbmcore.runtime.progress import PULSE
from cbmcore.store.rows import Rows
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed
from cbmcore.training.run import CALIBRATION_ROWS, Run


class EvalConfig(Section):
    """The `eval.*` keys. They don't change what is trained, so they are no part of a run id."""

    prefix = "eval"

    metrics: Annotated[tuple[str, ...], Mark.LIST] = ("calibration", "stopping_rule")
    """What to compute beside the metrics that every run gets: `calibration`, `urr`, `cka`, `disentanglement`, `ois`
    (or `leakage` for those four), `urr_authors`, `bypass`, `nis`, `ctl`, `icl`, `anec`, `best_policy`, `stopping_rule`,
    `ordering`, `decision_map`, `latent_density`, or your own."""
    policies: Annotated[tuple[str, ...], Mark.LIST] = ("prefix", "random", "confidence")
    """The policies whose correction curves are measured, each as `NAME[:group][:realign][:error=P, :second or
    :rates]`. Where the data says how people answer, `interview` and `confidence` are measured on such answers too,
    unless this names `interview` with them."""
    under_noise: Annotated[tuple[str, ...], Mark.LIST] = ()
    """The policies whose areas are measured under test noise, and on any other further test set. Default: all."""
    validate_policies: bool = False
    """Measure those curves on validation too, so that a policy can be chosen there."""
    costs: str = ""
    """A table with the columns `concept` and `cost`: what it costs to ask for a concept or a group. Others cost 1."""
    repeats: PositiveInt = 3
    """How often a random policy or a fallible expert is simulated."""
    every: PositiveInt = 1
    """Validate after every so many epochs."""
    predictions: bool = True
    """Store each replicate's predictions and scores for every sample. The report's intervals need them."""
    details: bool = True
    """With the predictions, store the details by concept and by subgroup. That can take a minute for `arcbm`."""
    mistakes: bool = True
    """With the predictions, store the row numbers of a few wrong test samples, for the report."""

    @field_validator("metrics", "policies", "under_noise", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        if isinstance(value, str):
            return [part.strip() for part in value.split(",") if part.strip()]
        return value or ()

    def parts(self) -> list[Part]:
        """Return the parts that a replicate gets."""
        parts = [find_part(name) for name in ("levels", "imbalance", "operating_point")]
        for metric in self.metrics:
            parts += parts_for(metric)
        parts += [policy_part(parse_policy(label)) for label in self.policies]
        if self.predictions:
            parts += [find_part(name) for name in ("predictions", "baselines")]
        if self.predictions and self.details:
            parts.append(find_part("details"))
        if self.predictions and self.mistakes:
            parts.append(find_part("mistakes"))
        return list({part.name: part for part in parts}.values())


@dataclass
class PartResult:
    """What one part found on one split."""

    part: Part
    seen: Observed
    measurements: list[Measurement] = field(default_factory=list)
    other_rows: list[Rows] = field(default_factory=list)

    def specs(self) -> list[MetricSpec]:
        names = dict.fromkeys(measurement.metric for measurement in self.measurements)
        return [spec_in(self.part, name) for name in names]

    def rows(self, with_scores: bool) -> list[Rows]:
        rows = [rows for rows in self.other_rows if with_scores or rows.table != "sample_scores"]
        if self.measurements:
            values = {"value": [measurement.value for measurement in self.measurements]}
            rows.append(Rows("metrics", self._keys(self.measurements) | values))
        if with_scores:
            rows += self._score_rows()
        return rows

    def _keys(self, measurements: list[Measurement]) -> dict[str, object]:
        names = [measurement.metric for measurement in measurements]
        return {"split": self.seen.split, "metric": names, "level": [measurement.level for measurement in measurements]}

    def _score_rows(self) -> list[Rows]:
        scores = {m: m.scores().float().cpu().numpy() for m in self.measurements if m.scores is not None}
        if not scores:
            return []
        columns = {"part": self.part.name, "scores": np.stack(list(scores.values()))}
        rows = [Rows("sample_scores", self._keys(list(scores)) | columns)]
        if self.part.name == "levels":  # One further row says which sample and subject each position stands for.
            seen = self.seen
            groups = self.seen.dataset.groups
            subjects = seen.rows if groups is None else groups[seen.rows]
            listing = {"part": "levels", "metric": "samples", "samples": seen.rows[None], "groups": subjects[None]}
            rows.append(Rows("sample_scores", {"split": seen.split} | listing))
        return rows


class Evaluation:
    """A trained run's view of its splits, on which parts are measured.

    Building it needs all of a run's workers, and measuring only one.
    """

    def __init__(
        self,
        run: Run,
        splits: Iterable[str] = ("val", "test"),
        score_levels: tuple[int, ...] = (),
        in_training: bool = False,
    ) -> None:
        self._run = run
        self.observed = {"train": run.calibrate(CALIBRATION_ROWS if in_training else None)}
        self.observed["val"] = run.observe("val")
        for split in sorted({*splits} - {"val"}):  # Sorted, since all workers must gather the splits in one order.
            self.observed[split] = run.observe(split, validation=self.observed["val"])
        self._context = Context(
            self.observed.__getitem__, score_levels=score_levels, in_training=in_training, features=run.features_alone
        )

    def measure(self, part: Part, split: str, repeats: int = 3, costs: Costs = ()) -> PartResult:
        """Compute one part on one split. Values that are NaN don't apply, and are left out."""
        return self._measure(part, self.observed[split], replace(self._context, repeats=repeats, costs=costs))

    def measure_further_set(self, further: FurtherTestSet, policies: tuple[str, ...], repeats: int) -> PartResult:
        """Compute the part of one further test set."""
        run = self._run.on_other_data(further.load(self._run.dataset, self._run.exposure))
        seen = run.observe("test", validation=self.observed["val"])
        context = replace(self._context, repeats=repeats, policies=policies)
        return self._measure(further_set_part(further.name), seen, context)

    def _measure(self, part: Part, seen: Observed, context: Context) -> PartResult:
        PULSE.beat()
        result = PartResult(part, seen)
        if part.needs and not are_met(part.needs, seen):
            return result
        for item in part.compute(seen, context):
            if isinstance(item, Rows):
                result.other_rows.append(item)
            elif not math.isnan(item.value):
                result.measurements.append(item)
        return result


def without_hidden(results: list[PartResult], owners: Mapping[str, str] | None = None) -> list[PartResult]:
    """Keep each metric's name for one part: a user's before a built-in one, and otherwise the first that gives it.

    `owners` holds the names that are taken already, each with its part.
    """
    owner = dict(owners or {})
    for result in sorted(results, key=lambda result: not result.part.own_functions):
        for measurement in result.measurements:
            owner.setdefault(measurement.metric, result.part.name)
        result.measurements = [m for m in result.measurements if owner[m.metric] == result.part.name]
    return results


def evaluate(run: Run, split: str = "test", metrics: Iterable[str] = ()) -> dict[tuple[str, int], float]:
    """A trained run's metrics, by name and level. A level is the number of concepts that a head reads.

    Args:
        run: From `train` or `open_run`.
        split: `"train"`, `"val"` or `"test"`.
        metrics: What to compute beside the metrics that every run gets: values of `eval.metrics`, or names such as
            `"correction_auc@random"`.

    Examples:
        >>> run = cbmcore.train({"data.name": "table", "model.name": "matryoshka", "train.lr": 0.02}, "table.csv")
        >>> values = cbmcore.evaluate(run, "test", metrics=["cka"])
        >>> values["corrected_accuracy", 8] > values["accuracy", 8] > values["accuracy", 2]
        True
        >>> 0 < values["cka", 8] < 1
        True
    """
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    parts = EvalConfig(metrics=tuple(names), policies=(), predictions=False).parts() + data_parts(run.dataset)
    evaluation = Evaluation(run, [split])
    results = without_hidden([evaluation.measure(part, split) for part in parts])
    return {(m.metric, m.level): m.value for result in results for m in result.measurements}
