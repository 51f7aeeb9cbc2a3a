"""From a trained run to rows of the result tables.

An evaluation is a list of named parts, such as `levels`, `urr` or `policy:random`. Parts are independent, so
more can be added to a finished run.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt, field_validator

from cbmcore.base.errors import unknown
from cbmcore.base.section import Section
from cbmcore.data.ceiling import concept_ceiling
from cbmcore.data.ordering import mrmr
from cbmcore.evaluation import stopping_rule
from cbmcore.evaluation.interventions import Curve, Policy, curves, geometric_levels, shift_penalty
from cbmcore.evaluation.metrics.catalogue import METRICS
from cbmcore.evaluation.metrics.task import Figure, level_figures
from cbmcore.evaluation.pictures import PICTURES
from cbmcore.training.loop import Diverged
from cbmcore.training.observed import Observed
from cbmcore.training.run import Run

Block = tuple[str, dict[str, Any]]
"""A table's name, and columns for some of its rows. A scalar stands for a constant column."""

LEAKAGE = ("urr", "cka", "disentanglement", "ois")
_OTHER_PARTS = ("stopping_rule", "ordering", *PICTURES)
_RESAMPLES = 5


class EvalConfig(Section):
    """These keys don't change what is trained, so they are no part of a run id."""

    prefix = "eval"

    metrics: tuple[str, ...] = ("calibration", "stopping_rule")
    """Beside the per-level figures: `calibration`, `urr`, `cka`, `disentanglement`, `ois` (or `leakage` for those
    four), `stopping_rule`, `ordering`, `decision_map`, `latent_density`, or your own."""
    policies: tuple[str, ...] = ("prefix", "random", "confidence")
    """Correction curves: `prefix`, `random`, `confidence` or `oracle`, each with optional `:group` and `:error=P`."""
    repeats: PositiveInt = 3
    """How often a random policy or a fallible expert is simulated."""
    every: PositiveInt = 1
    """Validate after every so many epochs."""

    @field_validator("metrics", "policies", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value or ()

    def parts(self) -> list[str]:
        names = [name for metric in self.metrics for name in (LEAKAGE if metric == "leakage" else (metric,))]
        for name in names:
            if name not in (valid := [*METRICS.entries, *_OTHER_PARTS, "leakage"]):
                raise unknown("metric", name, valid)
        for label in self.policies:
            Policy.parse(label)
        return list(dict.fromkeys(["levels", *names, *(f"policy:{label}" for label in self.policies)]))


def part_for(metric: str) -> str:
    """The part that yields a figure."""
    if metric.startswith(("correction_auc", "urr_")):
        return "urr" if metric.startswith("urr_") else f"policy:{metric.partition('@')[2] or 'prefix'}"
    if metric in ("concept_auroc", "concept_ece", "concept_brier"):
        return "calibration"
    built_in = {f"{start}{name}" for start in ("", "corrected_") for name in ("accuracy", "macro_f1", "r2", "rmse")}
    built_in |= {"score", "concept_accuracy", "concept_rmse"}
    if metric not in built_in | METRICS.entries.keys() - {"urr", "calibration"}:
        others = {
            "correction_auc",
            "urr_task",
            "urr_unrelated",
            "concept_auroc",
            "concept_ece",
            "concept_brier",
        }
        raise unknown("objective", metric, built_in | others | METRICS.entries.keys() - {"urr", "calibration"})
    return "levels" if metric in built_in else metric


class Evaluation:
    """Observing needs all of a run's workers. Everything after that needs only one."""

    def __init__(
        self,
        run: Run,
        splits: Iterable[str] = ("val", "test"),
        repeats: int = 3,
        score_levels: tuple[int, ...] = (),
    ) -> None:
        self.run, self.repeats, self.score_levels = run, repeats, score_levels
        # Sorted, since all workers must gather the splits in one order.
        self.observed = {"train": run.calibrate()} | {split: run.observe(split) for split in sorted({"val", *splits})}
        self._curves: Callable[..., list[Curve]] = cache(self._simulate)

    def blocks(self, part: str, split: str) -> Iterator[Block]:
        seen = self.observed[split]
        if part == "levels":
            figures = list(level_figures(seen, self.score_levels))
            if not seen.state.isfinite().all() or any(name == "accuracy" and math.isnan(v) for name, _, v in figures):
                raise Diverged(f"The model's output on {split} is not finite.")
            yield _metrics(split, [*figures, ("samples", len(seen.order), len(seen))])
        elif part in METRICS.entries:
            values = METRICS[part](seen, self.observed.__getitem__)
            yield _metrics(split, [(name, len(seen.order), float(value)) for name, value in values.items()])
        elif part in PICTURES:
            yield from (("pictures", {"split": split, "picture": part} | block) for block in PICTURES[part](seen))
        elif part == "ordering":
            yield from self._resampled_orders()
        elif seen.model.no_concepts:
            return
        elif part == "stopping_rule":
            yield from self._stopping_rule(seen)
        else:
            yield from self._policy(seen, part.removeprefix("policy:"))

    @torch.no_grad()
    def ranking(self) -> Block:
        run = self.run
        weights = np.full(len(run.ranking.order), np.nan)
        if (per_column := run.model.head_weights()) is not None:
            weights[: len(run.order)] = np.add.reduceat(per_column.cpu().numpy(), run.model.columns.offsets[:-1])
        return "ranking", run.ranking.table(run.dataset) | {"head_weight": weights}

    def _simulate(self, split: str, label: str, matched: bool) -> list[Curve]:
        return list(curves(self.observed[split], Policy.parse(label), self.repeats, matched))

    def _policy(self, seen: Observed, label: str) -> Iterator[Block]:
        policy, model, split = Policy.parse(label), seen.model, seen.split
        measure = "accuracy" if model.is_classifier else "r2"
        by_prefix = policy.name == "prefix" and not policy.by_group
        for head in ("full", "matched") if by_prefix else ("full",):
            repeats = self._curves(split, label, head == "matched" and len(model.levels) > 1)
            score, bits = (
                torch.stack(v).double().mean((0, 1)).cpu().numpy()
                for v in zip(*((c.score, c.bits) for c in repeats), strict=True)
            )
            block = {
                "split": split,
                "policy": label,
                "head": head,
                "k": np.arange(len(score)),
                measure: score,
                "cross_entropy": bits,
            }
            if head == "full":
                name = "correction_auc" if label == "prefix" else f"correction_auc@{label}"
                yield _metrics(split, [(name, len(seen.order), float(np.trapezoid(score) / (len(score) - 1)))])
                block |= {"shift": shift_penalty(seen).cpu().numpy()} if label == "prefix" else {}
            yield "interventions", block
        if label == "prefix":
            ceiling = concept_ceiling(seen.dataset, seen.order, seen.rows)
            yield (
                "interventions",
                {
                    "split": split,
                    "policy": "ceiling",
                    "head": "lookup",
                    "k": np.arange(len(ceiling)),
                    measure: ceiling,
                },
            )
            if model.is_classifier:
                yield _first_fixes(seen, self._curves(split, label, False)[0].score.cpu().numpy() > 0)

    def _stopping_rule(self, seen: Observed) -> Iterator[Block]:
        if not seen.model.is_classifier:
            return
        top = seen.model.levels[-1]
        plan = stopping_rule.stages(seen.model, top)
        validation, (confidence, right) = (stopping_rule.outcomes(part, plan) for part in (self.observed["val"], seen))
        stops = {
            f"rule@{target}": confidence >= torch.tensor(stopping_rule.calibrate(validation, target))[:, None]
            for target in stopping_rule.TARGETS
        }
        figures = [
            ("budget_accuracy", k, hits.double().mean().item()) for (k, _), hits in zip(plan, right, strict=True)
        ]
        for name, stop in (stops | {"lazy": right}).items():
            checked, accuracy = stopping_rule.walk(stop, right, plan)
            figures += [(f"{name}_checked", top, checked), (f"{name}_accuracy", top, accuracy)]
        yield _metrics(seen.split, figures)

    def _resampled_orders(self) -> Iterator[Block]:
        dataset, rng = self.run.dataset, np.random.default_rng(self.run.seed)
        train, names = dataset.rows("train"), np.array([concept.name for concept in dataset.concepts])
        for resample in range(_RESAMPLES):
            order = mrmr(dataset, rng.choice(train, len(train))).order
            yield (
                "resamples",
                {"resample": resample, "rank": np.arange(1, len(order) + 1), "concept": names[order]},
            )


def _metrics(split: str, figures: list[Figure]) -> Block:
    kept = [figure for figure in figures if not math.isnan(figure[2])]
    return "metrics", {"split": split} | {
        name: [figure[i] for figure in kept] for i, name in enumerate(("metric", "level", "value"))
    }


def _first_fixes(seen: Observed, right: np.ndarray) -> Block:
    """For each initially wrong sample, the first k and the first geometric level at which it is right, or NaN."""
    wrong, levels = ~right[:, 0], np.array(geometric_levels(len(seen.order)))
    by_k, by_level = right[wrong], right[wrong][:, levels]
    return "stopping", {
        "split": seen.split,
        "sample": seen.rows[wrong],
        "k": np.where(by_k.any(1), by_k.argmax(1), np.nan),
        "level": np.where(by_level.any(1), levels[by_level.argmax(1)], np.nan),
    }


def evaluate(run: Run, split: str = "test", metrics: Iterable[str] = ()) -> dict[tuple[str, int], float]:
    """A trained run's figures by (metric, level): the per-level ones, and those of the named metrics."""
    evaluation = Evaluation(run, [split])
    parts = EvalConfig(metrics=tuple(metrics), policies=()).parts()
    blocks = [columns for part in parts for table, columns in evaluation.blocks(part, split) if table == "metrics"]
    return {
        (name, level): value
        for b in blocks
        for name, level, value in zip(b["metric"], b["level"], b["value"], strict=True)
    }
