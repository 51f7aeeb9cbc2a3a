"""From a study and the flags to the grid points that will run, all checked."""

from contextlib import suppress
from typing import Any

from cbmcore.config.errors import Damaged, UserError
from cbmcore.store.folder import Folder
from cbmcore.store.reading import record_of
from cbmcore.store.record import ArmRecord, StudyRecord
from cbmcore.training.config import Unsuited
from sweeps.engine.planning import arms, grid
from sweeps.engine.planning.configs import ConfigChecker, Setup
from sweeps.engine.planning.evaluation_checks import EvaluationChecks, check_augmentation
from sweeps.engine.planning.grid import GridPoint
from sweeps.engine.planning.job import evaluation_of, split_config
from sweeps.engine.planning.job_factory import JobFactory
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.own_code import OwnCode
from sweeps.engine.planning.parts import parse_objectives
from sweeps.engine.planning.study import PRESETS, pick
from sweeps.engine.planning.study_files import StudyFile

# Replicates take seeds from 0 and searches take them from here, so a winner is confirmed on fresh seeds.
FIRST_SEARCH_SEED = 1_000_000


class Plan:
    """A study's grid points under some options. Building one checks all that can be checked without training."""

    def __init__(self, file: StudyFile, preset: str, options: Options, out: str, on_gpus: bool = False) -> None:
        self.file = file
        self.options = options.changed(preset=preset)
        self.out = out
        self.study = pick(file.study, preset)
        self.notes: list[str] = []
        self.earlier = self._earlier_record()
        self.configs = ConfigChecker(OwnCode(file.path), options.dry_run, on_gpus)
        self.jobs = JobFactory(file, self.options, out, self.configs, self.earlier)
        self.left_out: dict[str, str] = {}
        """The reason for each arm that can't take part."""
        self.arms: list[arms.ArmPlan] = []
        self.points: list[GridPoint] = []
        """The points of the arms that are run now come first."""

        arms.check_arms(self.study, options)
        grid.check_base(self.study.base)
        self._default_objective = self.study.objective or self._objective_for_the_data()
        self.objectives = parse_objectives(options.objective or self._default_objective)
        self._plan_selected_arms()
        if options.arms:
            self._plan_other_arms()
        self.points.sort(key=lambda point: not point.arm.selected)

    def _objective_for_the_data(self) -> str:
        """Choose the default objective, by the data of the study's first arm that is run now."""
        arm = next(arm for arm in self.study.arms if arms.is_selected(arm, self.options))
        planned = arms.plan_arm(self.study, arm, self.options, None, "score")
        with suppress(UserError):  # Planning the arm says what is wrong, and says it in the right order.
            (point, *_) = grid.expand(planned)
            dataset = self.configs.dataset_if_at_hand(split_config(next(point.corners()))[0].data, planned.data_path)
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
                self.configs.check(point)
            except Unsuited as error:
                if not point.arm.arm.if_suited:
                    raise
                self._leave_out(point.arm.name, str(error))
                continue
            setup = self.configs.checked[point].corners[0]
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
        """Plan each arm that isn't run now, at the preset and with the options that it was last run with."""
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
                    self.configs.check(point)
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
        """Return the configs at the corners of the points that are run now."""
        corners = (setup for point in self.selected_points for setup in self.configs.checked[point].corners)
        return list({setup.config_id: setup for setup in corners}.values())

    def search_id(self, point: GridPoint) -> str:
        return self.configs.checked[point].search_id
