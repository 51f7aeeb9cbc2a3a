"""Keeping the study's record and the status file in step with a schedule."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from cbmcore.config.errors import Damaged, NewerFormat, ResultsError
from cbmcore.config.ranges import Choice, LogUniform, Range
from cbmcore.evaluation.outputs.mistakes import MISTAKES
from cbmcore.store.children import note_child
from cbmcore.store.lease import Activity, Lease, RunNote
from cbmcore.store.reading import read_record, read_row
from cbmcore.store.record import (
    PENDING,
    PLAN,
    WAITING,
    ArmRecord,
    Entry,
    Place,
    SearchRange,
    StudyRecord,
    record_stem,
    write_record,
)
from cbmcore.store.runs import StoredRun
from cbmcore.store.schema import table_file
from cbmcore.training.config import all_section_types
from sweeps.engine.execution.messages import EpochReport, Outcome
from sweeps.engine.planning.commands import sweep_command
from sweeps.engine.planning.job import Job, evaluation_of
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study import Arm
from sweeps.engine.scheduling.schedule import Schedule, State
from sweeps.engine.scheduling.study_copy import copy_study

_SECONDS_BETWEEN_WRITES = 10


def record_of_schedule(schedule: Schedule, copy: str) -> StudyRecord:
    plan = schedule.plan
    entries = [_entry(schedule, job) for run in schedule.runs.values() for job in run.uses.values()]
    unproposed = schedule.unproposed()
    listed = {entry.labels.arm for entry in entries}
    arms = {
        arm.name: ArmRecord(arm.options.arm_flags(), arm.seeds_to_record, unproposed=unproposed[arm.name])
        for arm in plan.arms
        if arm.name in listed or not arm.is_optional
    }
    for search in schedule.searches:
        for point in search.points:
            if search.finished and point.arm.name in arms:
                arms[point.arm.name].ranges.update(_ranges(point.space))
                arms[point.arm.name].winners[search.id] = search.winners()
    return StudyRecord(
        name=plan.file.name,
        question=plan.study.question,
        papers=list(plan.study.papers),
        objectives=[objective.label for objective in plan.objectives],
        redo_command=sweep_command(plan.file, plan.options, plan.out, redo_outdated=True),
        arms=arms,
        arms_not_run=[arm.name for arm in plan.arms if arm.name not in arms],
        added_parts=plan.earlier.added_parts if plan.earlier else {},
        entries=entries,
        protocol=plan.study.protocol,
        places={arm.name: _place_of(arm, plan) for arm in plan.study.arms if arm.task},
        parents=sorted({run.run_id for run in plan.parent_runs()}),
        added_test_sets=plan.earlier.added_test_sets if plan.earlier else "",
        copy=copy,
    )


def _place_of(arm: Arm, plan: Plan) -> Place:
    model = (plan.study.base | arm.config)["model.name"]
    return Place(arm.task, model, plan.left_out.get(arm.name, ""), arm.kind, str(arm.handicap))


def _ranges(space: dict[str, Range]) -> Iterator[tuple[str, SearchRange]]:
    """Yield each numeric search range. A choice of two is left out, since its winner is always at an edge."""
    for key, span in space.items():
        if not isinstance(span, Choice):
            yield key, SearchRange(span.low, span.high, isinstance(span, LogUniform))
        elif len(set(span.options)) > 2 and all(type(option) in (int, float) for option in span.options):
            numbers = [float(str(option)) for option in span.options]
            yield key, SearchRange(min(numbers), max(numbers), min(numbers) > 0)


def _entry(schedule: Schedule, job: Job) -> Entry:
    stored = schedule.stored.get(job.run_id)
    run = schedule.runs[job.run_id]
    if run.state != State.LISTED:  # Two arms may want one part in two ways.
        job = replace(job, parts={name: run.job.parts.get(name, request) for name, request in job.parts.items()})
    entry = job.entry()
    if stored is not None and stored.status == "done" and stored.objective_name != job.labels.objective_name:
        with suppress(ResultsError):
            entry = replace(entry, **schedule.store.objective_values(job.run_id, job.objectives))
    return entry.with_progress(stored)


def counts_of(schedule: Schedule) -> Counter[str]:
    """Count the whole study's runs by status. One that is queued, even for a further metric, is waiting."""
    counts: Counter[str] = Counter({WAITING: schedule.unproposed().total()})
    for run_id, run in schedule.runs.items():
        if run.state == State.RUNNING and not run.is_unplaced:
            counts["running"] += 1
        elif run.state == State.SETTLED and run.outcome:
            counts[run.outcome.status] += 1
        elif run.state == State.LISTED and run_id in schedule.stored:
            counts[schedule.stored[run_id].status] += 1
        else:
            counts[WAITING] += 1
    return counts


def _finished_replicates(entries: list[Entry], schedule: Schedule) -> set[str]:
    ids = {entry.run_id for entry in entries if entry.labels.role == "replicate"} & schedule.stored.keys()
    return {run_id for run_id in ids if schedule.stored[run_id].status == "done"}


def _remove_unwanted_samples(schedule: Schedule) -> None:
    """Once a sweep turns `eval.mistakes` off, the images and texts that no study asks for are deleted."""
    store = schedule.store
    part = MISTAKES.name
    if all(part in {p.name for p in evaluation_of(point.values).parts()} for point in schedule.plan.selected_points):
        return
    wanted = {run_id for run_id, run in schedule.runs.items() if any(part in job.parts for job in run.uses.values())}
    for record in _other_records(schedule):
        wanted |= {entry.run_id for entry in record.entries if part in entry.parts}
    for run_id in set(store.run_ids(part)) & schedule.stored.keys() - wanted:
        row = store.remove_table(read_row(store, run_id), all_section_types(), part)
        schedule.stored[run_id] = StoredRun.of(row)


def _other_records(schedule: Schedule) -> Iterator[StudyRecord]:
    for stem in set(schedule.store.run_ids(PLAN)) - {record_stem(schedule.plan.file.name)}:
        with suppress(Damaged, NewerFormat):  # Such a record is its own study's to write anew.
            yield read_record(schedule.store, stem)


class Recorder:
    """Writes the study's record and the status file as a sweep goes on.

    A record that would take finished runs out of the study is only pending until the sweep has a result of its own.
    """

    def __init__(self, schedule: Schedule, lease: Lease) -> None:
        self._schedule = schedule
        self._lease = lease
        self._revision = -1
        self._next_write = 0.0
        self._before = dict(schedule.stored)
        self._failures: dict[str, RunNote] = {}
        self.concerns: tuple[str, ...] = ()
        self.epochs: dict[str, EpochReport] = {}
        """The last report of each running run."""
        self._copy = copy_study(schedule.plan, schedule.store, has_work=not schedule.finished)
        earlier = schedule.plan.earlier
        self._earlier_results = _finished_replicates(earlier.entries if earlier else [], schedule)
        if earlier is None:  # Any file in its place is damaged.
            schedule.store.set_aside(table_file(PLAN, record_stem(schedule.plan.file.name)))

    def update(self, ended: Outcome | None = None) -> None:
        """Write the record and the status.

        Call it after each start, since a run that no record lists would seem retired.
        """
        schedule = self._schedule
        may_end_the_wait = (
            ended is not None and self._earlier_results and not schedule.runs[ended.run.run_id].job.is_trial
        )
        if schedule.revision != self._revision or may_end_the_wait or time.monotonic() >= self._next_write:
            self._write()
        if ended and ended.failure:
            job = schedule.runs[ended.run.run_id].job
            self._failures[job.run_id] = RunNote(job.run_id, job.labels.arm, ended.failure.partition("\n")[0])
        self.update_status()

    def update_status(self) -> None:
        study = self._schedule.plan.file.name
        self._lease.update(Activity(study, self.running(), tuple(self._failures.values()), self.concerns))

    def running(self) -> tuple[RunNote, ...]:
        """Describe each running run by its role and its last epoch."""
        notes = []
        for job in (run.job for run in self._schedule.runs_in(State.RUNNING) if not run.is_unplaced):
            epoch = self.epochs.get(job.run_id)
            notes.append(
                RunNote(job.run_id, job.labels.arm, f"{job.labels.role}, {epoch}" if epoch else job.labels.role)
            )
        return tuple(notes)

    def _write(self) -> None:
        started = time.monotonic()
        store = self._schedule.store
        record = record_of_schedule(self._schedule, self._copy)
        if self._is_pending(record):
            write_record(store, record, PENDING)
        else:
            write_record(store, record)
            store.delete(table_file(PENDING, record_stem(record.name)))
            self._earlier_results = set()
        self._revision = self._schedule.revision
        self._next_write = started + max(_SECONDS_BETWEEN_WRITES, 100 * (time.monotonic() - started))

    def _is_pending(self, record: StudyRecord) -> bool:
        schedule = self._schedule
        results = _finished_replicates(record.entries, self._schedule)
        if self._earlier_results <= results or results - self._earlier_results:
            return False
        return not schedule.finished or any(outcome.error for outcome in schedule.outcomes)

    def close(self) -> None:
        """Write the final record, and update the records of other studies whose runs this sweep changed."""
        self._write()
        store = self._schedule.store
        stored = self._schedule.stored
        changed = {run_id for run_id, run in stored.items() if self._before.get(run_id) != run}
        if not changed:
            return
        for record in _other_records(self._schedule):
            if changed & {entry.run_id for entry in record.entries}:
                entries = [entry.with_progress(stored.get(entry.run_id)) for entry in record.entries]
                write_record(store, replace(record, entries=entries))


@contextmanager
def recording(schedule: Schedule, lease: Lease) -> Iterator[Recorder]:
    recorder = Recorder(schedule, lease)
    for location in {run.location for run in schedule.plan.parent_runs()} - {schedule.store.location}:
        note_child(location, schedule.store)
    _remove_unwanted_samples(schedule)
    recorder.update()
    try:
        yield recorder
    except BaseException:
        with suppress(ResultsError):
            recorder.close()
        raise
    vanished = (schedule.runs.keys() & schedule.stored.keys()) - set(schedule.store.run_ids())
    for run_id in vanished:
        del schedule.stored[run_id]
    recorder.close()
    if vanished:
        raise ResultsError(
            f"{len(vanished)} finished run(s) were deleted from {schedule.store} during the sweep. "
            "The same command does them again."
        )
