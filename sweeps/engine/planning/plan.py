"""From a study and the flags to the grid points that will run, all checked."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from cbmcore.config.errors import Damaged, UserError
from cbmcore.parents import Parent, ParentRun
from cbmcore.store.folder import Folder
from cbmcore.store.reading import record_of
from cbmcore.store.record import ArmRecord, StudyRecord
from cbmcore.training.config import Unsuited
from sweeps.engine.planning import arms, grid
from sweeps.engine.planning.configs import ConfigChecker, Setup
from sweeps.engine.planning.evaluation_checks import EvaluationChecks
from sweeps.engine.planning.job import evaluation_of, split_config
from sweeps.engine.planning.job_factory import JobFactory
from sweeps.engine.planning.lineage import Lineage
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.own_code import OwnCode
from sweeps.engine.planning.parts import parse_objectives
from sweeps.engine.planning.point import GridPoint
from sweeps.engine.planning.study import PRESETS, pick
from sweeps.engine.planning.study_files import StudyFile

# Replicates take seeds from 0 and searches take them from here, so a winner is confirmed on fresh seeds.
FIRST_SEARCH_SEED = 1_000_000


@dataclass(frozen=True, eq=False)
class WaitingArm:
    """An arm that starts from other arms of its study, and so has no points until those are trained."""

    arm: arms.ArmPlan
    parent_arms: list[str]
    previews: list[GridPoint]
    """Its points if the parents' corners won. They serve to check, to time and to count it."""


class Plan:
    """A study's grid points under some options. Building one checks all that can be checked without training."""

    def __init__(self, file: StudyFile, preset: str, options: Options, out: str, on_gpus: bool = False) -> None:
        self.file = file
        self.options = options.changed(preset=preset)
        self.out = out
        self.study = pick(file.study, preset)
        if preset == "staged" and self.study == pick(file.study, "paper"):
            raise UserError(f"The study {file.name} has no preset staged. Choose smoke, quick or paper.")
        self.notes: list[str] = []
        self.earlier = self._earlier_record()
        self.configs = ConfigChecker(OwnCode(file.path), options.dry_run, on_gpus)
        self.lineage = Lineage([arm.name for arm in self.study.arms], out)
        self.jobs = JobFactory(file, self.options, out, self.configs, self.earlier, self.lineage)
        self.left_out: dict[str, str] = {}
        """The reason for each arm that can't take part."""
        self.arms: list[arms.ArmPlan] = []
        self.points: list[GridPoint] = []
        """The points of the arms that are run now come first, until a waiting arm gets its own."""
        self.waiting: list[WaitingArm] = []
        self._evaluation_checks = EvaluationChecks()
        self._inert_reasons: dict[tuple[str, str], str] = {}
        """By arm and axis, why that axis has no effect at some point."""
        self._children: dict[str, list[arms.ArmPlan]] = {}
        """For each arm that will wait, the ways of planning it. The first that works is taken."""

        arms.check_arms(self.study, options)
        grid.check_base(self.study.base)
        self._default_objective = self.study.objective or self._objective_for_the_data()
        self.objectives = parse_objectives(options.objective or self._default_objective)
        self._plan_selected_arms()
        if options.arms:
            self._plan_other_arms()
        self._plan_waiting_arms()
        self._check_as_a_whole()
        self.points.sort(key=lambda point: not point.arm.selected)

    def _objective_for_the_data(self) -> str:
        """Choose the default objective, by the data of the first arm that is run now and waits for no other."""
        planned = [arms.plan_arm(self.study, arm, self.options, None, "score") for arm in self.study.arms]
        with suppress(UserError):  # Planning the arm says what is wrong, and says it in the right order.
            arm = min(planned, key=lambda arm: (bool(self.lineage.parent_arms(arm)), not arm.selected))
            (point, *_) = grid.expand(arm, self.lineage)
            dataset = self.configs.dataset_if_at_hand(split_config(next(point.corners()))[0].data, arm.data_path)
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
        points: dict[arms.ArmPlan, list[GridPoint]] = {}
        for arm in self.study.arms:
            if not arms.is_selected(arm, self.options):
                continue
            planned = arms.plan_arm(self.study, arm, self.options, self._earlier_arm(arm.name), self._default_objective)
            if grid.lacks_needs(planned):
                self._leave_out(arm.name, f"it needs --set {' or '.join(arm.needs)}.")
            elif planned.lacks_data:
                self._leave_out(arm.name, f"it needs {arm.data} in the folder that --data names.")
            elif self.lineage.parent_arms(planned):
                self._children[arm.name] = [planned]
            else:
                points[planned] = grid.expand(planned, self.lineage)
        all_points = [point for of_arm in points.values() for point in of_arm]
        if all_points and not self._children:
            grid.check_flags(self.options, all_points)
        _check_keys(all_points)  # First, since a misspelling shouldn't wait for the data.
        for planned, of_arm in points.items():
            try:
                self.points += self._checked(of_arm)
                self.arms.append(planned)
            except Unsuited as error:
                if not planned.arm.if_suited:
                    raise
                self._leave_out(planned.name, str(error))

    def _leave_out(self, arm: str, reason: str) -> None:
        self.left_out[arm] = reason
        self.notes.append(f"The arm {arm} is left out: {reason}")

    def _checked(self, points: list[GridPoint]) -> list[GridPoint]:
        """Check an arm's points, and return them without the varied keys that have no effect."""
        distinct: dict[str, GridPoint] = {}
        for point in points:
            checked = self.configs.check(point)
            if checked.inert:
                self._note_inert(point, checked.inert)
                point = point.without(checked.inert)
                self.configs.check(point)
            distinct.setdefault(point.signature, point)
            setup = checked.corners[0]
            if point.arm.selected and setup.dataset is not None:
                self._evaluation_checks.check(point.arm, evaluation_of(point.values), setup.config, setup.dataset)
        return list(distinct.values())

    def _note_inert(self, point: GridPoint, inert: dict[str, str]) -> None:
        for key, reason in inert.items():
            if key in point.place:
                self._inert_reasons[point.arm.name, key] = reason
            elif point.arm.selected:
                self.notes.append(f"The arm {point.arm.name} doesn't search {key}, which has no effect: {reason}.")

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
                self.lineage.add_arms([other.name for other in study.arms])
                self._plan_other_arm(study, arm, choices)

    def _plan_other_arm(self, study: Any, arm: Any, choices: list[Options]) -> None:
        earlier = self._earlier_arm(arm.name)
        if arm.task and not earlier:  # Another task's data may not be here, and mustn't be downloaded unasked.
            if self.earlier and arm.name in self.earlier.places:
                self.left_out[arm.name] = self.earlier.places[arm.name].left_out
            return
        with self._unless_broken(arm.name):
            ways = [arms.plan_arm(study, arm, options, earlier, self._default_objective) for options in choices]
            if self.lineage.parent_arms(ways[0]):
                self._children[arm.name] = ways
            elif not grid.lacks_needs(ways[0]):
                planned, points = self._first_that_works(ways)
                self.arms.append(planned)
                self.points += points

    @contextmanager
    def _unless_broken(self, name: str, is_selected: bool = False) -> Iterator[None]:
        """Pass over an arm that can't be planned, unless it is to be run now."""
        try:
            yield
        except UserError as error:
            if is_selected:
                raise
            if self._earlier_arm(name):
                self.notes.append(f"The arm {name} can no longer be planned, so its runs leave the report: {error}")

    def _first_that_works(self, ways: list[arms.ArmPlan]) -> tuple[arms.ArmPlan, list[GridPoint]]:
        problems = []
        for planned in ways:
            try:
                points = grid.expand(planned, self.lineage)
                _check_keys(points)
                return planned, self._checked(points)
            except UserError as error:
                problems.append(error)
        raise problems[0]

    def _plan_waiting_arms(self) -> None:
        for name in (name for name in self.lineage.arm_names if name in self._children):
            ways = self._children[name]
            parent_arms = self.lineage.parent_arms(ways[0])
            absent = [parent for parent in parent_arms if parent in self.left_out]
            if absent:
                self._leave_out(name, f"so is its parent, {absent[0]}.")
                continue
            with self._unless_broken(name, ways[0].selected):
                for parent in parent_arms:
                    points = [point for point in (*self.points, *self.previews) if point.arm.name == parent]
                    if not points:
                        raise UserError(f"The arm {name} starts from {parent}. Run that too, with --arm.")
                    self.lineage.preview(parent, points)
                planned, previews = self._first_that_works(ways)
                self.arms.append(planned)
                self.waiting.append(WaitingArm(planned, parent_arms, previews))

    def release(self, waiting: WaitingArm, parents: dict[str, list[Parent]]) -> list[GridPoint]:
        """Give a waiting arm its points, now that its parent arms have these finished configs."""
        self.waiting.remove(waiting)
        for name, of_arm in parents.items():
            self.lineage.trained(name, of_arm)
        points = []
        with self._unless_broken(waiting.arm.name, waiting.arm.selected):
            points = self._first_that_works([waiting.arm])[1]
        self.points += points
        return points

    def _check_as_a_whole(self) -> None:
        points = self.selected_points
        if not points:
            raise UserError(" ".join(self.notes))
        if self._children:
            grid.check_flags(self.options, points)
        for (arm, key), reason in self._inert_reasons.items():
            on_this_grid = [point for point in points if point.arm.name == arm or key in self.options.grid]
            if on_this_grid and not any(key in point.place for point in on_this_grid):
                raise UserError(f"The arm {arm} has a grid over {key}, which has no effect: {reason}. Leave it out.")
        first_arm: dict[str, str] = {}
        for point in points:
            other = first_arm.setdefault(self.search_id(point), point.arm.name)
            if other != point.arm.name:
                self.notes.append(f"The arms {other} and {point.arm.name} share runs, which are trained once.")
        self.notes += self._evaluation_checks.notes

    @property
    def previews(self) -> list[GridPoint]:
        return [point for waiting in self.waiting for point in waiting.previews]

    @property
    def selected_points(self) -> list[GridPoint]:
        """The points of the arms that are run now. A waiting arm has its previews among them."""
        return [point for point in (*self.points, *self.previews) if point.arm.selected]

    def setups(self) -> list[Setup]:
        """Return the configs at the corners of the points that are run now."""
        corners = (setup for point in self.selected_points for setup in self.configs.checked[point].corners)
        return list({setup.config_id: setup for setup in corners}.values())

    def search_id(self, point: GridPoint) -> str:
        return self.configs.checked[point].search_id

    def parent_runs(self) -> list[ParentRun]:
        """Return the stored runs that its points may start from."""
        parents = {start.parent: None for point in self.points for start in point.starts.values()}
        return [run for parent in parents for run in parent.runs]


def _check_keys(points: list[GridPoint]) -> None:
    """Check what needs no data: that each value is valid, and that each metric and policy exists."""
    for point in points:
        for corner in point.corners():
            split_config(corner)
    for evaluation in {evaluation_of(point.values) for point in points}:
        evaluation.parts()
