"""`run --rehearse`: each model and backbone of a study, from its first step to the report, on a few samples.

It runs in this process, in a temporary store. So it needs no cluster, and leaves no results.
"""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from cbmcore.config.ranges import Choice
from cbmcore.config.train import START_FROM
from cbmcore.data.dataset import Dataset
from cbmcore.data.images.inputs import ImageArray
from cbmcore.data.inputs import samples_of
from cbmcore.exporting.exporter import cut_to_budget
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import Sample
from cbmcore.models.encoders.pipeline import trained_parameters
from cbmcore.store.lease import Lease
from cbmcore.store.schema import weights_file
from cbmcore.store.writer import Store
from cbmcore.swept import Stored
from sweeps.engine.display import say
from sweeps.engine.execution.messages import EpochReport, Failure, Outcome
from sweeps.engine.execution.worker import execute, record_failure
from sweeps.engine.planning.job import Job
from sweeps.engine.planning.options import Options, as_text
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.point import GridPoint
from sweeps.engine.planning.study import Arm
from sweeps.engine.scheduling.forecast import shape_keys
from sweeps.engine.scheduling.recorder import recording
from sweeps.engine.scheduling.schedule import Schedule

_CLASSES = 3
_SAMPLES_A_CLASS = 3
_EPOCHS = 2
_PARENT = "the parent of "


def rehearse_study(plan: Plan) -> int:
    """Rehearse a study, and return how many steps failed."""
    with TemporaryDirectory(prefix="cbmsweep-rehearsal-") as scratch:
        store = Store(Path(scratch) / "results")
        schedule = Schedule(_small_plan(plan, store), store)
        say(f"Rehearsing {schedule.total} configs that cover the study, each on a few samples. Nothing is stored.")
        with Lease(store).held() as lease, recording(schedule, lease):
            while schedule.peek():
                started = time.monotonic()
                job = schedule.start()
                outcome = _Rehearsal(schedule, job, Path(scratch)).outcome()
                schedule.finish(outcome)
                place = f"[{schedule.settled}/{schedule.total}, {time.monotonic() - started:.0f} s]"
                say(f"{place} {job.labels.arm}: {outcome.error or 'passed'}")
        failures = [f"{schedule.runs[o.run.run_id].job.labels.arm}: {o.error}" for o in schedule.outcomes if o.error]
        if len(failures) < schedule.total:
            failures += _report_failures(store)
    say("\n".join(["\nThe rehearsal failed.", *failures]) if failures else "\nThe rehearsal passed, with the report.")
    return len(failures)


@dataclass(frozen=True)
class _Candidate:
    """A config that could be rehearsed."""

    arms: list[Arm]
    """Itself, after an arm that stands for its parent if it has one."""
    traits: set[tuple[object, ...]]
    """What it would try out. Its data and its backbone are traits of their own, which any model can try."""
    parameters: int
    """Those of its backbone that are trained, which decide its cost."""


def _candidate(plan: Plan, point: GridPoint, corner: dict[str, Any], number: int) -> _Candidate:
    job = plan.jobs.make(point, corner, 0)
    keys = shape_keys(job)

    def values(*prefixes: str) -> tuple[object, ...]:
        return tuple((key, as_text(job.config[key])) for key in keys if key.startswith(prefixes))

    model = job.config["model.name"]
    traits = {
        (*values("data."), job.facts.data_path),
        (*values("backbone."), bool(point.starts)),
        *((model, value) for value in values("model.", "train.")),
        *((model, part) for part in job.parts),
    }
    choices = [key for key, span in point.space.items() if isinstance(span, Choice) and key in keys]
    label = ", ".join(f"{key}={as_text(corner[key])}" for key in (*point.place, *choices) if key != START_FROM)
    name = f"{point.arm.name} ({label})" if label else point.arm.name
    if point.starts or point.function:  # The label doesn't tell such configs apart.
        name = f"{name} [{number}]"
    original = point.arm.arm
    arm = Arm(name, job.values | _shrunk(job), task=original.task, data=original.data, objective=original.objective)
    arms = [arm]
    parent = point.parent_run(corner, 0)
    if parent:
        inherited = parent.inherited("backbone.", "model.", "train.")
        data = {key: value for key, value in job.values.items() if key.startswith("data.")}
        config_of_parent = inherited | data | _shrunk(job) | {"eval.policies": "", "eval.metrics": ""}
        arms = [
            replace(arm, name=_PARENT + name, config=config_of_parent),
            replace(arm, config=job.values | _shrunk(job) | {START_FROM: f"#{_PARENT}{name}"}),
        ]
    config, dataset = plan.configs.opened(job)
    return _Candidate(arms, traits, trained_parameters(config.backbone, dataset.inputs))


def _small_plan(plan: Plan, store: Store) -> Plan:
    """Plan a study of the fewest, cheapest configs that between them have every trait, with one seed and no search."""
    corners = [(point, corner) for point in plan.selected_points for corner in point.corners()]
    candidates = [_candidate(plan, point, corner, number) for number, (point, corner) in enumerate(corners, 1)]
    untried = set().union(*(candidate.traits for candidate in candidates))
    arms = []
    while untried:
        best = max(candidates, key=lambda candidate: (len(candidate.traits & untried), -candidate.parameters))
        arms += best.arms
        untried -= best.traits
    objective = tuple(objective.label for objective in plan.objectives)
    study = replace(plan.study, base={}, arms=arms, seeds=1, objective=objective)
    options = Options(data=plan.options.data, checkpoint_seconds=0)
    return Plan(replace(plan.file, study=study, from_python=False), "paper", options, store.location)


def _shrunk(job: Job) -> dict[str, Any]:
    """Return the keys that cut a config down to a few samples and steps."""
    keys = {key: min(value, _EPOCHS) for key, value in job.config.items() if key.endswith("epochs") and value}
    if not job.config.get("model.similarities"):  # That file has a row for every sample.
        samples = _SAMPLES_A_CLASS * _CLASSES // min(max(job.facts.classes, 1), _CLASSES)
        keys |= {"data.max_classes": _CLASSES, "data.max_per_class": samples}
    return keys | {"train.accumulation": 1, "eval.every": _EPOCHS, "eval.repeats": 1}


class _Interruption(BaseException):
    """Stands for a lost node."""


class _Rehearsal:
    """One job's way through its steps. `step` is the one that is under way."""

    def __init__(self, schedule: Schedule, job: Job, scratch: Path) -> None:
        self._schedule = schedule
        self._job = job.dispatched(report_seconds=0)
        self._scratch = scratch
        self.step = "the first steps and their checkpoint"

    def outcome(self) -> Outcome:
        try:
            outcome = self._train_and_evaluate()
            if outcome.error:
                raise ArithmeticError(outcome.error)
            self.step = "the export"
            self._export_and_predict()
        except Exception as error:
            return record_failure(self._job, Failure(_failed_at(self.step, error)))
        return outcome

    def _train_and_evaluate(self) -> Outcome:
        def interrupt(epoch: EpochReport) -> bool:
            raise _Interruption

        def follow(epoch: EpochReport) -> bool:
            if epoch.epoch == 1:
                raise RuntimeError("The run began again, instead of going on from its checkpoint.")
            self.step = "evaluation" if epoch.epoch == epoch.epochs else "training"
            return False

        try:
            return execute(self._job, interrupt)
        except _Interruption:
            self.step = "the resume"
        return execute(self._job, follow)

    def _export_and_predict(self) -> None:
        job = self._job
        store = self._schedule.store
        row = store.row(job.run_id)
        assert row is not None
        if not job.facts.not_applicable:
            stored = Stored(store, row)
            folder = self._scratch / "export"
            cut_to_budget(stored.weights(), None, 0.9, stored.provenance()).write(folder, overwrite=True)
            Predictor(folder).predict(self._first_sample(self._schedule.plan.configs.opened(job)[1]))
        if not job.labels.arm.startswith(_PARENT):
            store.delete(weights_file(job.run_id))  # Those of a large backbone would soon fill a disk.

    def _first_sample(self, dataset: Dataset) -> Sample:
        from PIL import Image

        inputs = dataset.inputs.take(np.arange(1))
        if isinstance(inputs, ImageArray):
            (pixels,) = inputs.read(inputs.rows)
            file = self._scratch / "sample.png"
            Image.fromarray(pixels[0]).save(file)
            return file
        return samples_of(inputs)[0]


def _report_failures(store: Store) -> list[str]:
    from analysis.report.page import write_report
    from analysis.report.sharing import for_sharing
    from analysis.results import load

    try:
        write_report(for_sharing(load(store.location), []), store.below("report"))
    except Exception as error:
        return [_failed_at("the report", error)]
    return []


def _failed_at(step: str, error: Exception) -> str:
    return f"failed at {step}. {type(error).__name__}: {' '.join(str(error).split())[:500]}"
