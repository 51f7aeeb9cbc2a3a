"""From variants to jobs: validation, run ids, and what is known of each run beforehand."""

import json
import shlex
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from analysis.store.selection import parse_objective
from cbmcore.base.cache import digest
from cbmcore.base.errors import UserError
from cbmcore.base.registry import is_builtin
from cbmcore.data.dataset import Dataset
from cbmcore.data.source import DataSource, load_dataset
from cbmcore.evaluation.evaluator import EvalConfig, part_for
from cbmcore.evaluation.interventions import geometric_levels
from cbmcore.evaluation.metrics.catalogue import METRICS
from cbmcore.models.protocol import LOSSES
from cbmcore.training.config import RunConfig
from sweeps.engine.planning.grid import GridPoint, expand
from sweeps.engine.planning.job import Job, split_config
from sweeps.engine.planning.options import Options, as_text
from sweeps.engine.planning.study import pick
from sweeps.engine.planning.study_files import StudyFile

# Replicates take seeds from 0 and searches take them from here, so a winner is confirmed on fresh seeds.
FIRST_SEARCH_SEED = 1_000_000
_PER_EPOCH = ("score", "accuracy", "macro_f1", "r2", "rmse", "corrected_", "concept_accuracy", "concept_rmse")


class Plan:
    """Building one checks everything that can be checked without training."""

    def __init__(self, file: StudyFile, preset: str, options: Options, out: str) -> None:
        self.file, self.preset, self.options, self.out = file, preset, options, out
        study = file.study
        self.seeds = range(options.first_seed, options.first_seed + (options.seeds or pick(study.seeds, preset)))
        self.samples: int = options.samples or pick(study.samples, preset)
        self.objectives = list(
            options.objective or ([study.objective] if isinstance(study.objective, str) else study.objective)
        )
        if len(self.objectives) > 2:
            raise UserError("A search takes one objective or two.")
        self._objective_parts = [part_for(parse_objective(label)[0]) for label in self.objectives]
        self.data_path = options.data.absolute() if options.data else None
        self.load = cache(lambda source: load_dataset(source, self.data_path))
        self._code = cache(lambda definition: "" if is_builtin(definition) else digest(file.code_of(definition)))

        variants, self.notes = expand(study, preset, options)
        for variant in variants:  # Keys first: a misspelling shouldn't wait for the data.
            for corner in variant.corners():
                self.parts(split_config(corner)[1], "replicate")
        self.variants: list[GridPoint] = []
        self.configs: dict[str, RunConfig] = {}
        """Every config at a corner, by id."""
        self.code_by_arm: dict[str, set[str]] = defaultdict(set)
        self._levels: dict[int, list[int]] = {}
        self._search_ids: dict[int, str] = {}
        seen: dict[str, str] = {}
        for variant in variants:
            key = self._check(variant)
            if key not in seen:
                self.variants.append(variant)
            elif seen[key] != variant.arm:
                self.notes.append(f"The arm {variant.arm} is the same as {seen[key]} here, and runs under that name.")
            seen.setdefault(key, variant.arm)

    def dataset(self, source: DataSource) -> Dataset | None:
        """None in a dry run that would have to download or be given the data."""
        return None if self.options.dry_run and self.data_path is None and source.needs_files else self.load(source)

    def resolve(self, values: dict[str, Any]) -> RunConfig:
        config = split_config(values)[0]
        return config.resolve(self.dataset(config.data))

    def _check(self, variant: GridPoint) -> str:
        levels = []
        for corner in variant.corners():
            config = self.resolve(corner)
            self.configs[self.config_id(config)] = config
            self.code_by_arm[variant.arm].add(self.code(config))
            if dataset := self.dataset(config.data):
                levels.append(set(config.model.levels(config.concept_count(dataset))))
                self._check_objectives(variant, config, dataset)
        # A mean over a model's own levels would favour nesting sets without small levels, so a search over nesting
        # sets scores the levels that they all have.
        self._levels[id(variant)] = sorted(set.intersection(*levels)) if levels else []
        first = self.config_id(self.resolve(next(variant.corners())))
        method = (
            self.options.sampler,
            self.options.prune,
            self.objectives,
            self.parts(split_config(variant.values)[1], "search"),
        )
        self._search_ids[id(variant)] = digest(first, {key: repr(span) for key, span in variant.space.items()}, method)
        return self.search_id(variant)

    def _check_objectives(self, variant: GridPoint, config: RunConfig, dataset: Dataset) -> None:
        for metric, _ in map(parse_objective, self.objectives):
            related = {nuisance.task_related for nuisance in dataset.nuisances}
            reasons = {
                "the target is continuous": not dataset.is_classification
                and metric.removeprefix("corrected_") in ("accuracy", "macro_f1"),
                "the target is a class": dataset.is_classification
                and metric.removeprefix("corrected_") in ("r2", "rmse"),
                "the data has no such nuisance": metric.startswith("urr_")
                and metric.startswith("urr_task") not in related,
                config.model_type.no_concepts: bool(config.model_type.no_concepts)
                and metric.startswith(("correct", "concept_")),
            }
            for reason in (reason for reason, applies in reasons.items() if applies and variant.space):
                raise UserError(
                    f"The arm {variant.arm} can't be searched on {metric}: {reason}. Choose another --objective."
                )

    def code(self, config: RunConfig) -> str:
        """A key of the user's own code that the config uses, so that results go stale when it changes."""
        used = [
            type(config.data),
            config.model_type,
            *([LOSSES[config.model.extra_loss]] if config.model.extra_loss else []),
        ]
        return "".join(sorted({self._code(definition) for definition in used}))

    def config_id(self, config: RunConfig) -> str:
        dataset = self.dataset(config.data)
        return digest(config.identity(), dataset and dataset.fingerprint, self.code(config))

    def search_id(self, variant: GridPoint) -> str:
        """The same for any budget, so that a larger one continues the search."""
        return self._search_ids[id(variant)]

    def parts(self, evaluation: EvalConfig, role: str) -> dict[str, str]:
        """A search trial computes only its objectives."""
        wanted = evaluation.model_copy(
            update={
                "policies": tuple(p[7:] for p in self._objective_parts if p.startswith("policy:")),
                "metrics": (),
            }
        )
        names = [*wanted.parts(), *self._objective_parts, *(evaluation.parts() if role == "replicate" else [])]
        return {name: part_key(name, evaluation, self.file) for name in names}

    def job(self, variant: GridPoint, params: dict[str, Any], seed: int, trial: int | None = None) -> Job:
        values, role = variant.values | params, "replicate" if trial is None else "search"
        config, evaluation = self.resolve(values), split_config(values)[1]
        dataset = self.load(config.data)
        config_id, count = self.config_id(config), config.concept_count(dataset)
        files = {
            f"{s.prefix}.{name}": str(path.absolute()) for s in config.sections for name, path in s.paths().items()
        }
        given = {key: value for key, value in values.items() if not key.startswith("eval.")} | files
        row = (
            {
                "run_id": digest(config_id, seed),
                "config_id": config_id,
                "study": self.file.name,
                "preset": self.preset,
                "arm": variant.arm,
                "role": role,
                "seed": seed,
                "command": self._command(variant.arm, given, seed),
                "search_id": self.search_id(variant) if variant.space else None,
                "searched": json.dumps(list(variant.space)),
                "trial": trial,
                "objective_name": ",".join(self.objectives),
                "data_fingerprint": dataset.fingerprint,
                "data_path": self.data_path and str(self.data_path),
                "data_notes": json.dumps(dataset.notes),
                "task": "classification" if dataset.is_classification else "regression",
                "classes": len(dataset.target.values),
                "concepts": count,
                "levels": "-".join(map(str, config.model.levels(count))),
                "geometric_levels": "-".join(map(str, geometric_levels(count))),
                "not_applicable": config.model_type.no_concepts,
                "code": self.code(config),
            }
            | config.dotted()
            | files
        )
        metric = parse_objective(self.objectives[0])[0]
        job = Job(row, values | given, self.parts(evaluation, role), self._levels[id(variant)], self.out)
        return replace(
            job,
            study_module=self.file.path.stem if self.file.path else "",
            prunable=role == "search"
            and self.options.prune
            and len(self.objectives) == 1
            and metric.startswith(_PER_EPOCH),
            keep_weights=self.options.keep == "all" or (self.options.keep, role) == ("replicates", "replicate"),
            checkpoint_seconds=self.options.checkpoint_seconds,
            report_seconds=0 if self.options.dashboard else job.report_seconds,
        )

    def _command(self, arm: str, values: dict[str, Any], seed: int) -> str:
        """Pinning every key leaves no grid and no search, so this gives the one run again."""
        words = [
            "cbmsweep",
            "run",
            str(self.file.path or self.file.name),
            "--preset",
            self.preset,
            "--arm",
            arm,
        ]
        words += ["--data", str(self.data_path)] if self.data_path else []
        words += ["--first-seed", str(seed), "--seeds", "1", "--out", str(Path("results") / "repeat")]
        return shlex.join(
            words + [word for key, value in sorted(values.items()) for word in ("--set", f"{key}={as_text(value)}")]
        )


def part_key(name: str, evaluation: EvalConfig, file: StudyFile | None) -> str:
    """What a part's figures depend on beside the run. When it changes, the part is computed again."""
    if name in METRICS.entries and file and not is_builtin(METRICS[name]):
        return digest(file.code_of(METRICS[name]))
    return f"{evaluation.repeats} repeats" if name.startswith("policy:random") or ":error=" in name else ""
