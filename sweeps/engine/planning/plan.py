"""From a study and the flags to jobs: validation, run ids, and what is known of each run beforehand."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from cbmcore.built_in import MODELS
from cbmcore.config.digests import digest
from cbmcore.config.errors import Damaged, UserError
from cbmcore.data.checks.leaks import void_reasons
from cbmcore.data.dataset import Dataset
from cbmcore.data.loading import load_dataset
from cbmcore.data.source import DataSource
from cbmcore.evaluation.catalogue import find_part, objective_spec
from cbmcore.evaluation.costs import read_costs
from cbmcore.evaluation.curves.interventions import geometric_levels
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.models.encoders.pipeline import check_texts
from cbmcore.store.folder import Folder
from cbmcore.store.reading import record_of
from cbmcore.store.record import ArmRecord, Labels, StudyRecord
from cbmcore.store.runs import StoredRun
from cbmcore.training.config import RunConfig, Unsuited
from cbmcore.training.operating_threshold import check_validation
from cbmcore.training.versions import id_tags, training_version
from sweeps.engine.planning import arms, grid
from sweeps.engine.planning.commands import repeat_command
from sweeps.engine.planning.evaluation_checks import EvaluationChecks, check_augmentation, check_objectives, unmet_by
from sweeps.engine.planning.grid import GridPoint
from sweeps.engine.planning.job import Dispatch, Job, RunFacts, evaluation_of, split_config
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.own_code import OwnCode
from sweeps.engine.planning.parts import PartRequest, Requester, parse_objectives, search_settings, trial_parts
from sweeps.engine.planning.sources import sources_of
from sweeps.engine.planning.study import PRESETS, pick
from sweeps.engine.planning.study_files import StudyFile

# Replicates take seeds from 0 and searches take them from here, so a winner is confirmed on fresh seeds.
FIRST_SEARCH_SEED = 1_000_000


@dataclass(frozen=True)
class Setup:
    """A valid config with its data. The data is None in a dry run that would have to download or be given it."""

    config: RunConfig
    dataset: Dataset | None
    config_id: str

    def run_id(self, seed: int) -> str:
        return digest(self.config_id, seed)

    @property
    def notes(self) -> list[str]:
        if self.dataset is None:
            return []
        warnings = [f"Warning: {warning}" for warning in check_validation(self.dataset)]
        return [*self.dataset.notes, *check_texts(self.config.backbone, self.dataset.inputs), *warnings]


@dataclass(frozen=True)
class _Checked:
    """What checking one grid point found."""

    search_id: str
    score_levels: list[int]
    corners: list[Setup]
    pooled_config: str | None
    pooled_data: str | None


class Plan:
    """A study's grid points under some options. Building one checks all that can be checked without training."""

    def __init__(self, file: StudyFile, preset: str, options: Options, out: str, on_gpus: bool = False) -> None:
        self._on_gpus = on_gpus
        self.file = file
        self.options = replace(options, preset=preset)
        self.out = out
        self.study = pick(file.study, preset)
        self.code = OwnCode(file.path)
        self.notes: list[str] = []
        self.earlier = self._earlier_record()
        self._load = cache(load_dataset)
        self._checked: dict[GridPoint, _Checked] = {}
        self.left_out: dict[str, str] = {}
        """Why, for each arm that can't take part."""
        self.arms: list[arms.ArmPlan] = []
        self.points: list[GridPoint] = []
        """Those of the arms that are run now come first."""

        arms.check_arms(self.study, options)
        grid.check_base(self.study.base)
        self._default_objective = self.study.objective or self._objective_for_the_data()
        self.objectives = parse_objectives(options.objective or self._default_objective)
        self._plan_selected_arms()
        if options.arms:
            self._plan_other_arms()
        self.points.sort(key=lambda point: not point.arm.selected)

    def _objective_for_the_data(self) -> str:
        """Judged by the study's first arm that is run now."""
        arm = next(arm for arm in self.study.arms if arms.is_selected(arm, self.options))
        planned = arms.plan_arm(self.study, arm, self.options, None, "score")
        with suppress(UserError):  # Planning the arm says what is wrong, and says it in the right order.
            (point, *_) = grid.expand(planned)
            dataset = self._dataset(split_config(next(point.corners()))[0].data, planned.data_path)
            if dataset is not None and dataset.is_unbalanced:
                return "balanced_score"
        return "score"

    def _earlier_record(self) -> StudyRecord | None:
        try:
            return record_of(Folder(self.out), self.file.name) if self.out else None
        except Damaged as error:
            self.notes.append(f"{error} It will be set aside, and written anew.")
            return None

    def _earlier_arm(self, name: str) -> ArmRecord | None:
        return self.earlier.arms.get(name) if self.earlier else None

    def _plan_selected_arms(self) -> None:
        for arm in self.study.arms:
            if not arms.is_selected(arm, self.options):
                continue
            planned = arms.plan_arm(self.study, arm, self.options, self._earlier_arm(arm.name), self._default_objective)
            if grid.lacks_needs(planned):
                self._leave_out(arm.name, f"it needs --set {' or '.join(arm.needs)}.")
            elif planned.lacks_data:
                self._leave_out(arm.name, f"it needs {arm.data} in the folder that --data names.")
            else:
                self.arms.append(planned)
                self.points += grid.expand(planned)
        if not self.points:
            raise UserError(" ".join(self.notes))
        grid.check_flags(self.options, self.points)
        for point in self.points:  # Keys first: a misspelling shouldn't wait for the data.
            for corner in point.corners():
                split_config(corner)
        for evaluation in {evaluation_of(point.values) for point in self.points}:
            evaluation.parts()
        self._check_selected_points()

    def _leave_out(self, arm: str, reason: str) -> None:
        self.left_out[arm] = reason
        self.notes.append(f"The arm {arm} is left out: {reason}")

    def _check_selected_points(self) -> None:
        checks = EvaluationChecks()
        first_arm: dict[str, str] = {}
        for point in (point for point in self.points if point.arm.name not in self.left_out):
            try:
                self._check(point)
            except Unsuited as error:
                if not point.arm.arm.if_suited:
                    raise
                self._leave_out(point.arm.name, str(error))
                continue
            setup = self._checked[point].corners[0]
            if setup.dataset is not None:
                check_augmentation(point, setup.config)
                checks.check(point.arm, evaluation_of(point.values), setup.config, setup.dataset)
            other = first_arm.setdefault(self.search_id(point), point.arm.name)
            if other != point.arm.name:
                self.notes.append(f"The arms {other} and {point.arm.name} share runs, which are trained once.")
        self.notes += checks.notes
        self.arms = [arm for arm in self.arms if arm.name not in self.left_out]
        self.points = [point for point in self.points if point.arm.name not in self.left_out]
        if not self.points:
            raise UserError(" ".join(self.notes))

    def _plan_other_arms(self) -> None:
        """Each arm that isn't run now is planned at the preset, and with the options, that it was last run with."""
        names = [*(arm.name for arm in self.study.arms), *(self.earlier.arms if self.earlier else ())]
        selected = {arm.name for arm in self.study.arms if arms.is_selected(arm, self.options)}
        studies = {preset: pick(self.file.study, preset) for preset in PRESETS}
        for name in (name for name in dict.fromkeys(names) if name not in selected):
            choices = arms.options_to_try(self.options, self._earlier_arm(name))
            study = studies[str(choices[0].preset)]
            arm = next((arm for arm in study.arms if arm.name == name), None)
            if arm:
                self._plan_other_arm(study, arm, choices)

    def _plan_other_arm(self, study: Any, arm: Any, choices: list[Options]) -> None:
        problem = None
        has_run = self._earlier_arm(arm.name) is not None
        if arm.task and not has_run:  # Another task's data may not be here, and mustn't be downloaded unasked.
            if self.earlier and arm.name in self.earlier.places:
                self.left_out[arm.name] = self.earlier.places[arm.name].left_out
            return
        for options in choices:
            try:
                planned = arms.plan_arm(study, arm, options, self._earlier_arm(arm.name), self._default_objective)
                points = [] if grid.lacks_needs(planned) else grid.expand(planned)
                for point in points:
                    split_config(point.values)[1].parts()
                    self._check(point)
            except UserError as error:
                problem = problem or error
                continue
            if points:
                self.arms.append(planned)
                self.points += points
            return
        if has_run:
            self.notes.append(f"The arm {arm.name} can no longer be planned, so its runs leave the report: {problem}")

    @property
    def selected_points(self) -> list[GridPoint]:
        return [point for point in self.points if point.arm.selected]

    def setups(self) -> list[Setup]:
        """The configs at the corners of what is run now."""
        corners = (setup for point in self.selected_points for setup in self._checked[point].corners)
        return list({setup.config_id: setup for setup in corners}.values())

    def _dataset(self, source: DataSource, path: str | None) -> Dataset | None:
        if self.options.dry_run and path is None and source.needs_files:
            return None
        return self._load(source, Path(path) if path else None)

    def setup(self, values: dict[str, Any], data_path: str | None) -> Setup:
        config = split_config(values)[0]
        dataset = self._dataset(config.data, data_path)
        config = config.resolve(dataset)
        if self._on_gpus:
            config = config.on_gpus()
        fingerprint = None if dataset is None else dataset.fingerprint
        config_id = digest(config.identity(), fingerprint, self.code.key_of_config(config), *id_tags(config))
        return Setup(config, dataset, config_id)

    def opened(self, job: Job) -> tuple[RunConfig, Dataset]:
        config = self.setup(job.values, job.facts.data_path).config
        path = job.facts.data_path
        return config, self._load(config.data, Path(path) if path else None)

    def _check(self, point: GridPoint) -> None:
        arm = point.arm
        corners = [self.setup(corner, arm.data_path) for corner in point.corners()]
        levels = []
        for setup in corners:
            if setup.dataset is not None:
                levels.append(set(setup.config.model.levels(setup.config.concept_count(setup.dataset))))
                if point.space:
                    check_objectives(arm, setup.config, setup.dataset)
        # A mean over a model's own levels would favour nesting sets without small levels, so a search over nesting
        # sets scores the levels that they all have.
        score_levels = sorted(set.intersection(*levels)) if levels else []

        evaluation = evaluation_of(point.values)
        requester = self._requester(corners[0], evaluation)
        keys = {part.name: requester.key(part, evaluation.repeats) for part in trial_parts(arm.objectives)}
        parts = {name: search_settings(key) for name, key in keys.items()}
        method = (arm.options.sampler, arm.options.prune, [objective.label for objective in arm.objectives], parts)
        space = {key: repr(span) for key, span in point.space.items()}
        pooled_config = pooled_data = None
        if point.is_drawn:  # All draws are named after the first.
            first = self.setup(next(point.corners()) | {"data.draw": 0}, arm.data_path)
            pooled_config = digest(first.config_id, space, method if space else None)
            pooled_data = digest("draws", None if first.dataset is None else first.dataset.fingerprint)
        # Validation has no noise, so one search serves every level of it.
        clean = grid.without_test_noise(next(point.corners())) if point.space else None
        search_id = digest((self.setup(clean, arm.data_path) if clean else corners[0]).config_id, space, method)
        self._checked[point] = _Checked(search_id, score_levels, corners, pooled_config, pooled_data)

    def _requester(self, setup: Setup, evaluation: EvalConfig) -> Requester:
        requester = Requester(setup.config.model_type, self.code, read_costs(evaluation.costs))
        if setup.dataset is None:
            return requester
        dataset = setup.dataset
        return replace(requester, names=dataset.names_key, people=dataset.people_key, rule=dataset.rule_key)

    def search_id(self, point: GridPoint) -> str:
        """The same for any budget, so that a larger one continues the search."""
        return self._checked[point].search_id

    def _setup_at(self, point: GridPoint, values: dict[str, Any]) -> Setup:
        """A point without a search has one corner, which is already checked."""
        if not point.space and values == point.values:
            return self._checked[point].corners[0]
        return self.setup(values, point.arm.data_path)

    def replicate_id(self, point: GridPoint, params: dict[str, Any], seed: int) -> str:
        """The `run_id` of `job`, without the cost of making the job."""
        return self._setup_at(point, point.values | params).run_id(seed)

    def job(self, point: GridPoint, params: dict[str, Any], seed: int, trial: int | None = None) -> Job:
        arm = point.arm
        options = self.options
        is_trial = trial is not None
        values = point.values | params
        clean = grid.without_test_noise(point.values | params)
        if is_trial and clean:
            values = clean
            clean = None
        setup = self._setup_at(point, values)
        config = setup.config
        files = {
            f"{s.prefix}.{name}": str(path.absolute()) for s in config.sections for name, path in s.paths().items()
        }
        values |= files
        if config.train.precision != "auto":
            values["train.precision"] = config.train.precision
        trained = {key: value for key, value in values.items() if not key.startswith("eval.")}
        labels = Labels(
            study=self.file.name,
            preset=str(arm.options.preset),
            arm=arm.name,
            role="search" if is_trial else "replicate",
            seed=seed,
            command=repeat_command(self.file, arm.options, arm.name, seed, trained),
            objective_name=",".join(objective.label for objective in arm.objectives),
            search_id=self.search_id(point) if point.space else None,
            searched=json.dumps(list(point.space)),
            trial=trial,
            pooled_config=self._checked[point].pooled_config,
            pooled_data=self._checked[point].pooled_data,
        )
        can_prune = len(arm.objectives) == 1 and objective_spec(arm.objectives[0].metric.name).each_epoch
        evaluation = evaluation_of(values)
        parts = self._requester(setup, evaluation).requests(evaluation, arm.objectives, is_trial, setup.dataset)
        has_twins = grid.TEST_NOISE in values and clean is None
        return Job(
            run_id=setup.run_id(seed),
            labels=labels,
            facts=self._facts(setup, arm.data_path, parts),
            values=values,
            config=config.dotted() | files,
            point=point.place,
            files=files,
            parts=parts,
            objectives=arm.objectives,
            score_levels=self._checked[point].score_levels,
            out=self.out,
            modules=self.file.modules,
            prunable=is_trial and arm.options.prune and can_prune,
            trained_as=self.setup(clean, arm.data_path).run_id(seed) if clean else None,
            keep_weights=options.keep == "all" or (not is_trial and (options.keep == "replicates" or has_twins)),
            dispatch=Dispatch(options.checkpoint_seconds, 0 if options.is_watched else Dispatch.report_seconds),
        )

    def _facts(self, setup: Setup, data_path: str | None, parts: Iterable[str]) -> RunFacts:
        config = setup.config
        dataset = self._load(config.data, Path(data_path) if data_path else None)
        count = config.concept_count(dataset)
        return RunFacts(
            config_id=setup.config_id,
            code=self.code.key_of_config(config),
            training_version=training_version(config, dataset),
            data_fingerprint=dataset.fingerprint,
            test_set=dataset.test_set,
            data_path=data_path,
            data_notes=json.dumps([*setup.notes, *(f"Warning: {caution}" for caution in dataset.cautions)]),
            task="classification" if dataset.is_classification else "regression",
            classes=len(dataset.target.values),
            concepts=count,
            levels="-".join(map(str, config.model.levels(count))),
            geometric_levels="-".join(map(str, geometric_levels(count))),
            not_applicable=config.model_type.no_concepts,
            unmet_needs=json.dumps(list(unmet_by(config, dataset))),
            public_data=config.data.is_built_in,
            void=json.dumps(void_reasons(dataset)),
            known_concepts=dataset.known_on_test,
            labelled_rows=len(dataset.labelled(dataset.rows("train"))),
            unbalanced=dataset.is_unbalanced,
            positive=dataset.target.values[dataset.positive] if len(dataset.target.values) == 2 else "",
            cites=json.dumps(sources_of(config, parts)),
        )

    def added_parts(self, job: Job, stored: StoredRun) -> dict[str, PartRequest]:
        """What `cbmsweep evaluate` gave this run. A sweep keeps those parts up to date, and adds them to no other."""
        requests = {}
        added = self.earlier.added_parts if self.earlier else {}
        requester = Requester(MODELS[job.config["model.name"]], self.code, read_costs(job.values.get("eval.costs", "")))
        if added:
            requester = replace(requester, people=self.opened(job)[1].people_key)
        for name in added.keys() & stored.parts.keys() - job.parts.keys():
            state = stored.parts[name]
            try:
                requests[name] = requester.request(find_part(name), added[name].repeats or 1, state.with_scores)
            except UserError:  # A metric from another of the user's files.
                if state.key == added[name]:
                    requests[name] = PartRequest(state)
        return requests
