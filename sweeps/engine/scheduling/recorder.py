"""Keeping the study's record and the status file in step with a schedule."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from analysis.store.record import (
    WAITING,
    ArmRecord,
    Entry,
    Place,
    SearchRange,
    StudyRecord,
    read_record,
    record_stems,
    write_record,
)
from analysis.store.schema import ResultsError
from cbmcore.base.ranges import Choice, LogUniform, Range
from sweeps.engine.execution.messages import Outcome
from sweeps.engine.planning.commands import redo_command
from sweeps.engine.planning.job import Job
from sweeps.engine.scheduling.schedule import Schedule
from sweeps.engine.storage.lease import Activity, Lease, RunNote

_SECONDS_BETWEEN_WRITES = 10


def record_of_schedule(schedule: Schedule) -> StudyRecord:
    plan = schedule.plan
    entries = [_entry(schedule, job) for uses in schedule.uses.values() for job in uses.values()]
    unproposed = schedule.unproposed()
    listed = {entry.labels.arm for entry in entries}
    arms = {
        arm.name: ArmRecord(arm.flags(), arm.seeds_to_record, unproposed=unproposed[arm.name])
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
        objectives=[objective.label for objective in plan.objectives],
        redo_command=redo_command(plan.file, plan.preset, plan.options, plan.out),
        arms=arms,
        arms_not_run=[arm.name for arm in plan.arms if arm.name not in arms],
        added_parts=plan.earlier.added_parts if plan.earlier else {},
        entries=entries,
        protocol=plan.study.protocol,
        places={
            arm.name: Place(arm.task, (plan.study.base | arm.config)["model.name"], plan.left_out.get(arm.name, ""))
            for arm in plan.study.arms
            if arm.task
        },
    )


def _ranges(space: dict[str, Range]) -> Iterator[tuple[str, SearchRange]]:
    """Of two choices, one is always at an edge, so those are left out."""
    for key, span in space.items():
        if not isinstance(span, Choice):
            yield key, SearchRange(span.low, span.high, isinstance(span, LogUniform))
        elif len(set(span.options)) > 2 and all(type(option) in (int, float) for option in span.options):
            numbers = [float(str(option)) for option in span.options]
            yield key, SearchRange(min(numbers), max(numbers), min(numbers) > 0)


def _entry(schedule: Schedule, job: Job) -> Entry:
    stored = schedule.stored.get(job.run_id)
    if wanted := schedule.wanted.get(job.run_id):  # Where two arms want one part in two ways, that job decides.
        job = replace(job, parts={name: wanted.parts.get(name, request) for name, request in job.parts.items()})
    entry = job.entry()
    if stored is not None and stored.status == "done" and stored.objective_name != job.labels.objective_name:
        with suppress(ResultsError):
            entry = replace(entry, **schedule.store.objective_values(job.run_id, job.objectives))
    return entry.with_progress(stored)


def counts_of(schedule: Schedule) -> Counter[str]:
    """The whole study's runs by status. One that is queued, even for a further metric, is waiting."""
    counts: Counter[str] = Counter({WAITING: schedule.unproposed().total()})
    for run_id in schedule.uses:
        if run_id in schedule.running:
            counts[WAITING if run_id in schedule.unplaced else "running"] += 1
        elif run_id in schedule.outcomes:
            counts[schedule.outcomes[run_id].status] += 1
        elif run_id in schedule.stored and run_id not in schedule.wanted:
            counts[schedule.stored[run_id].status] += 1
        else:
            counts[WAITING] += 1
    return counts


class Recorder:
    def __init__(self, schedule: Schedule, lease: Lease) -> None:
        self._schedule, self._lease = schedule, lease
        self._revision, self._next_write = -1, 0.0
        self._before = dict(schedule.stored)
        self._failures: dict[str, RunNote] = {}
        self.concerns: tuple[str, ...] = ()

    def update(self, ended: Outcome | None = None) -> None:
        """Call it after each start, before the job runs: a run that no record lists would seem to have left."""
        schedule = self._schedule
        if schedule.revision != self._revision or time.monotonic() >= self._next_write:
            self._write()
        if ended and ended.failure:
            job = schedule.wanted[ended.run.run_id]
            self._failures[job.run_id] = RunNote(job.run_id, job.labels.arm, ended.failure.partition("\n")[0])
        placed = [job for job in schedule.running.values() if job.run_id not in schedule.unplaced]
        running = tuple(RunNote(job.run_id, job.labels.arm, job.labels.role) for job in placed)
        self._lease.update(Activity(schedule.plan.file.name, running, tuple(self._failures.values()), self.concerns))

    def _write(self) -> None:
        started = time.monotonic()
        write_record(self._schedule.store, record_of_schedule(self._schedule))
        self._revision = self._schedule.revision
        self._next_write = started + max(_SECONDS_BETWEEN_WRITES, 100 * (time.monotonic() - started))

    def close(self) -> None:
        """Also bring up to date the records of other studies whose runs this sweep changed."""
        self._write()
        store, stored = self._schedule.store, self._schedule.stored
        changed = {run_id for run_id, run in stored.items() if self._before.get(run_id) != run}
        if not changed:
            return
        for stem in record_stems(store):
            with suppress(ResultsError):  # Another study's damaged record is that study's to write anew.
                record = read_record(store, stem)
                if record.name != self._schedule.plan.file.name and changed & {e.run_id for e in record.entries}:
                    entries = [entry.with_progress(stored.get(entry.run_id)) for entry in record.entries]
                    write_record(store, replace(record, entries=entries))


@contextmanager
def recording(schedule: Schedule, lease: Lease) -> Iterator[Recorder]:
    recorder = Recorder(schedule, lease)
    recorder.update()
    try:
        yield recorder
    except BaseException:
        with suppress(ResultsError):
            recorder.close()
        raise
    vanished = (schedule.uses.keys() & schedule.stored.keys()) - set(schedule.store.run_ids())
    for run_id in vanished:
        del schedule.stored[run_id]
    recorder.close()
    if vanished:
        raise ResultsError(
            f"{len(vanished)} finished run(s) were deleted from {schedule.store} during the sweep. "
            "The same command does them again."
        )
