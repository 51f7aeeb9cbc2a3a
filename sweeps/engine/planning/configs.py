"""From dotted keys to checked configs, each with its data and its id."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from cbmcore.config.digests import digest
from cbmcore.config.train import START_FROM
from cbmcore.data.dataset import Dataset
from cbmcore.data.loading import load_dataset
from cbmcore.data.source import DataSource
from cbmcore.data.test_sets import FurtherTestSet, parse_test_sets
from cbmcore.evaluation.costs import read_costs
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.models.encoders.pipeline import check_texts
from cbmcore.parents import ParentRun
from cbmcore.training.config import RunConfig
from cbmcore.training.inert_keys import inert_keys
from cbmcore.training.operating_threshold import check_validation
from cbmcore.training.parent import ParentFacts, check_parent
from cbmcore.training.versions import id_tags
from sweeps.engine.planning.evaluation_checks import check_objectives
from sweeps.engine.planning.job import Job, evaluation_of, split_config
from sweeps.engine.planning.own_code import OwnCode
from sweeps.engine.planning.parts import Requester, search_settings, trial_parts
from sweeps.engine.planning.point import GridPoint


@dataclass(frozen=True)
class Setup:
    """A valid config with its data. The data is None in a dry run that would have to download or be given it."""

    config: RunConfig
    dataset: Dataset | None
    config_id: str

    def run_id(self, seed: int, parent: ParentRun | None = None) -> str:
        return digest(self.config_id, seed, parent.run_id) if parent else digest(self.config_id, seed)

    @property
    def test_sets(self) -> list[FurtherTestSet]:
        return parse_test_sets(self.config.data.common("test_sets"))

    @property
    def notes(self) -> list[str]:
        if self.dataset is None:
            return []
        warnings = [f"Warning: {warning}" for warning in check_validation(self.dataset)]
        return [*self.dataset.notes, *check_texts(self.config.backbone, self.dataset.inputs), *warnings]


@dataclass(frozen=True)
class CheckedPoint:
    """A grid point whose configs are valid, with the ids that follow from them."""

    search_id: str
    """The same for any budget, so that a larger budget continues the search."""
    score_levels: list[int]
    corners: list[Setup]
    pooled_config: str | None
    pooled_data: str | None
    inert: dict[str, str]
    """The keys that it varies and that have no effect at any corner, each with the reason."""
    has_conditional_keys: bool
    """Whether a searched key has no effect at some corner."""


class ConfigChecker:
    """Checks a study's configs against their data, which it loads once."""

    def __init__(self, code: OwnCode, is_dry_run: bool, on_gpus: bool) -> None:
        self.code = code
        self._is_dry_run = is_dry_run
        self._on_gpus = on_gpus
        self._load = cache(load_dataset)
        self.load_test_set = cache(FurtherTestSet.load)
        self._parent_facts: dict[tuple[str, str], ParentFacts] = {}
        self.checked: dict[GridPoint, CheckedPoint] = {}

    def load(self, source: DataSource, path: str | None) -> Dataset:
        return self._load(source, Path(path) if path else None)

    def dataset_if_at_hand(self, source: DataSource, path: str | None) -> Dataset | None:
        """Load the data, unless this is a dry run that would have to download it."""
        if self._is_dry_run and path is None and source.needs_files:
            return None
        return self.load(source, path)

    def setup(self, values: dict[str, Any], data_path: str | None) -> Setup:
        config, _ = split_config(values)
        dataset = self.dataset_if_at_hand(config.data, data_path)
        config = config.resolve(dataset)
        if self._on_gpus:
            config = config.on_gpus()
        fingerprint = None if dataset is None else dataset.fingerprint
        config_id = digest(config.identity(), fingerprint, self.code.key_of_config(config), *id_tags(config))
        return Setup(config, dataset, config_id)

    def opened(self, job: Job) -> tuple[RunConfig, Dataset]:
        """Return a job's resolved config and its data."""
        config = self.setup(job.values, job.facts.data_path).config
        return config, self.load(config.data, job.facts.data_path)

    def requester(self, setup: Setup, evaluation: EvalConfig) -> Requester:
        requester = Requester(setup.config.model_type, self.code, read_costs(evaluation.costs))
        dataset = setup.dataset
        if dataset is None:
            return requester
        return replace(requester, names=dataset.names_key, people=dataset.people_key, rule=dataset.rule_key)

    def test_sets_of(self, setup: Setup) -> dict[FurtherTestSet, Dataset]:
        """Load a config's further test sets. A dry run without the data has none."""
        if setup.dataset is None:
            return {}
        return {further: self.load_test_set(further, setup.dataset) for further in setup.test_sets}

    def check(self, point: GridPoint) -> CheckedPoint:
        """Check the corners of a point's search space, and remember the result."""
        arm = point.arm
        corners = [self.setup(corner, arm.data_path) for corner in point.corners()]
        for corner, setup in zip(point.corners(), corners, strict=True):
            self.test_sets_of(setup)
            if point.starts:
                self._check_parents(point, corner, setup)
            if point.is_searched and setup.dataset is not None:
                check_objectives(arm, setup.config, setup.dataset)

        space = {key: repr(span) for key, span in point.space.items()}
        if point.function:
            space["function"] = point.function.identity
        method = self._search_method(point, corners[0])
        pooled_config = None
        pooled_data = None
        if point.whole:  # All draws are named after the first.
            first_draw = self.setup(next(point.whole.corners()) | {"data.draw": 0}, arm.data_path)
            pooled_config = digest(first_draw.config_id, space, method if space else None)
            pooled_data = digest("draws", None if first_draw.dataset is None else first_draw.dataset.fingerprint)
        parent = point.parent_run(point.values, None)
        search_id = digest(corners[0].config_id, space, method, *([parent.run_id] if parent else []))

        varied = [*point.place, *point.searched_keys]
        inert = [inert_keys(setup.config, setup.dataset, varied) for setup in corners]
        always = {key: reason for key, reason in inert[0].items() if all(key in others for others in inert)}
        self.checked[point] = CheckedPoint(
            search_id, _shared_levels(corners), corners, pooled_config, pooled_data, always, any(inert)
        )
        return self.checked[point]

    def _check_parents(self, point: GridPoint, values: dict[str, Any], setup: Setup) -> None:
        """Check each run that a config's trials and replicates would start from."""
        parent = point.starts[values[START_FROM]].parent
        seeds = [None, *point.arm.seeds] if point.is_searched else point.arm.seeds
        for run in filter(None, dict.fromkeys(point.parent_run(values, seed) for seed in seeds)):
            if run.run_id:
                run.require_weights()
            if setup.dataset is not None:
                facts = self._facts_of(parent.key, run, point.arm.data_path, values.get("data.draw"))
                check_parent(parent.name, facts, setup.config, setup.dataset)

    def _facts_of(self, key: str, run: ParentRun, data_path: str | None, draw: int | None) -> ParentFacts:
        if not run.run_id:
            drawn = {"data.draw": draw} if "data.draw" in run.settings else {}
            config = self.setup(run.settings | drawn, data_path).config
            return ParentFacts.of_config(config, self.load(config.data, data_path))
        if (key, run.data_fingerprint) not in self._parent_facts:  # Seeds share them, and weights can be large.
            self._parent_facts[key, run.data_fingerprint] = run.facts()
        return self._parent_facts[key, run.data_fingerprint]

    def with_effect(self, point: GridPoint, params: dict[str, Any]) -> dict[str, Any]:
        """Return a choice of a point's searched keys, without those that the others make pointless."""
        if not self.checked[point].has_conditional_keys:
            return params
        setup = self.setup(point.at(params), point.arm.data_path)
        inert = inert_keys(setup.config, setup.dataset, params)
        return {key: value for key, value in params.items() if key not in inert}

    def _search_method(self, point: GridPoint, setup: Setup) -> tuple[object, ...]:
        """Return all that decides a search's winner beside its configs: the sampler, pruning and the objectives."""
        arm = point.arm
        evaluation = evaluation_of(point.values)
        requester = self.requester(setup, evaluation)
        parts = {
            part.name: search_settings(requester.key(part, evaluation.repeats)) for part in trial_parts(arm.objectives)
        }
        return arm.options.sampler, arm.options.prune, [objective.label for objective in arm.objectives], parts


def _shared_levels(corners: list[Setup]) -> list[int]:
    """Return the levels that all corners have, so that the score doesn't favour nesting sets without small ones."""
    levels = [
        set(setup.config.model.levels(setup.config.concept_count(setup.dataset)))
        for setup in corners
        if setup.dataset is not None
    ]
    return sorted(set.intersection(*levels)) if levels else []
