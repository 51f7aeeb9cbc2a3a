"""Handing jobs to Tune's trials, and telling the schedule what becomes of them."""

import secrets
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from cbmcore.config.errors import ResultsError
from cbmcore.store.writer import prune_flag
from sweeps.engine.execution.failures import death
from sweeps.engine.execution.messages import (
    IDLE_SECONDS,
    EpochReport,
    Failure,
    Outcome,
    Paused,
    StoreProblem,
    Timing,
    Workers,
    decode,
)
from sweeps.engine.execution.worker import record_failure
from sweeps.engine.planning.capacity import Capacity
from sweeps.engine.planning.job import RESTARTS, Dispatch, Job, Request
from sweeps.engine.ray import internals
from sweeps.engine.ray.nodes import NodeWatch
from sweeps.engine.ray.trial import MESSAGE
from sweeps.engine.scheduling import liveness
from sweeps.engine.scheduling.forecast import Forecast, TimingQueue, shape_of, warning_or_refusal
from sweeps.engine.scheduling.limits import Limits
from sweeps.engine.scheduling.liveness import Liveness
from sweeps.engine.scheduling.packing import Packer
from sweeps.engine.scheduling.schedule import Schedule, State

_SECONDS_TO_PAUSE = 600


class Listener(Protocol):
    """What the driver tells of a sweep's progress."""

    def epoch(self, job: Job, epoch: EpochReport) -> None: ...

    def changed(self, outcome: Outcome | None) -> None:
        """A job has ended with this outcome, or one has been taken from the schedule or put back."""

    def timed(self, forecast: Forecast) -> None: ...

    def concerned(self, concerns: tuple[str, ...]) -> None:
        """What holds the sweep up has changed."""

    def warn(self, text: str) -> None: ...


@dataclass
class _LiveTrial:
    """A job that has been given to a Tune trial."""

    job: Job
    share: float
    """Of the cluster."""
    pack: dict[str, Job] = field(default_factory=dict)
    """For a pack, its runs that haven't ended."""
    trial: Any = None
    liveness: Liveness | None = None
    """None until it has its workers."""
    is_silent: bool = False
    placement_group: str | None = None
    """That of its Ray Train workers."""

    def free_workers(self) -> None:
        if self.placement_group:
            _free(self.placement_group)
            self.placement_group = None


def _free(placement_group: str) -> None:
    """Remove Ray Train's placement group. Once a trial's actor is dead, Ray does that only where the dashboard runs."""
    remove_placement_group(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(placement_group))))


class Driver:
    """Feeds a schedule's jobs to Tune, and their outcomes back.

    The timings come first. Then as many jobs run as fit on the cluster, until none is left or a limit is reached.
    """

    def __init__(
        self, schedule: Schedule, capacity: Callable[[], Capacity], limits: Limits, listener: Listener, warm: int = 1
    ):
        """Prepare a sweep. `warm` is how many workers to start at once, before the timings are over.

        With 0, the first timing runs alone, so that one node shows a bad image or role before others are started.
        """
        self._first_goes_alone = warm == 0
        self._failed_downloads: Counter[str] = Counter()
        self.schedule = schedule
        self.capacity = capacity
        self.listener = listener
        self.live: dict[str, _LiveTrial] = {}
        self.stop_reason: str | None = None
        self._options = schedule.plan.options
        self._limits = limits
        self._timings: TimingQueue | None = TimingQueue(schedule, warm)
        self._packer = Packer(schedule)
        self._checkpoint_bytes: dict[str, int] = {}
        self._replays: deque[Job] = deque()
        """Runs that a pack has committed, and that those who watch Tune's trials have yet to see."""
        self._idle_until: dict[str, float] = {}
        """By placement group, for the Ray Train workers that wait for a further job."""
        self._nodes = NodeWatch(self._options.node_timeout)
        self._concerns: tuple[str, ...] = ()
        self._pause_flag = f"checkpoints/pause-{secrets.token_hex(8)}"
        self._pause_until = 0.0

    @property
    def has_more(self) -> bool:
        return self.stop_reason is None and (bool(self._replays) or not self.schedule.finished)

    def next_job(self, trial_id: str) -> Job | None:
        """Start the next job for a Tune trial. Return None if nothing more fits or is ready just now."""
        taken = sum(live.share for live in self.live.values())
        job = self._peek() if taken < 1 - 1e-6 else None
        if job is None:
            return None
        share = 1 / self._at_once(job)
        if taken + share > 1 + 1e-6:
            return None
        request = self._request(job)
        heartbeat = min(Dispatch.heartbeat_seconds, self._options.run_timeout / 5)
        settings = {"request": request, "heartbeat_seconds": heartbeat, "pause_flag": self._pause_flag}
        jobs = self._take(job, request)
        if len(jobs) > 1:
            settings |= {"is_packed": True, "report_seconds": Dispatch.report_seconds}
        jobs = [job.dispatched(**settings) for job in jobs]
        if not request.workers:
            self._free_idle_workers()
        for prunable in (job for job in jobs if job.prunable):
            self.schedule.store.delete(prune_flag(prunable.run_id))
        self.live[trial_id] = _LiveTrial(jobs[0], share, {job.run_id: job for job in jobs if len(jobs) > 1})
        # Not in the trial's config, all of which Tune's tools show.
        internals.put_value(trial_id, "\n".join(job.to_json() for job in jobs))
        return jobs[0]

    def _take(self, job: Job, request: Request) -> list[Job]:
        """Take the job that `_peek` gave, with any that are packed with it."""
        if self._timings or self._replays:
            return [(self._timings.waiting if self._timings else self._replays).popleft()]
        size = None if request.workers else self._checkpoint_bytes.get(shape_of(job))
        jobs = list(map(self.schedule.start, self._packer.pack_for(job, self._at_once(job), size, request.gpus > 0)))
        self.listener.changed(None)
        return jobs

    def _peek(self) -> Job | None:
        if self._timings:
            if self._first_goes_alone and any(not live.is_silent for live in self.live.values()):
                return None
            if self._timings.waiting:
                return self._timings.waiting[0]
            if any(not live.is_silent and self._timings.awaits(live.job) for live in self.live.values()):
                return None
            forecast = self._timings.forecast(self._at_once)
            if forecast:
                self.listener.timed(forecast)
            self._checkpoint_bytes = self._timings.checkpoint_bytes()
            self._timings = None
        return self._replays[0] if self._replays else self.schedule.peek()

    def _request(self, job: Job) -> Request:
        """Return a job's resources. A stored run that only lacks a metric needs one process, whatever trained it."""
        request = self.capacity().request(job.config["backbone.name"], job.config["backbone.frozen"], self._options)
        return request if job.dispatch.is_timing or self.schedule.trains(job) else replace(request, workers=0)

    def _at_once(self, job: Job) -> int:
        return self.capacity().concurrency(self._request(job))

    def on_start(self, trial: Any) -> None:
        live = self.live.get(trial.trial_id)
        if live:
            live.trial = trial
            live.liveness = None if live.job.is_on_train else Liveness(live.job, self.schedule.store)
            if live.job.dispatch.is_timing or live.pack:
                internals.forbid_restart(trial)

    def on_restart(self, trial: Any) -> None:
        live = self.live.get(trial.trial_id)
        if live:
            live.liveness = None
            live.free_workers()

    def on_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if trial_id not in self.live:  # It was ended from here.
            return
        live = self.live[trial_id]
        store = self.schedule.store
        if live.liveness:
            live.liveness.note_sign()
        match decode(result[MESSAGE]):
            case StoreProblem(text):
                raise ResultsError(text)
            case Workers(placement_group):
                live.placement_group = placement_group
                self._idle_until.pop(placement_group or "", None)
                live.liveness = Liveness(live.job, store) if placement_group else None
            case EpochReport() as epoch:
                job = live.pack.get(epoch.run_id, live.job)
                if self.schedule.is_pruned(job.run_id, epoch):
                    store.write(prune_flag(job.run_id), b"")
                if not job.dispatch.is_replay:
                    self.listener.epoch(job, epoch)
            case Timing() as found:
                job = self._release(trial_id)
                self._first_goes_alone = False
                if self._timings:
                    self._timings.add(job, found)
            case Paused():
                self._put_back(trial_id)
            case Failure() as failure:
                live.free_workers()
                self._fail(trial_id, replace(failure, text=f"{failure.text}\n\nOn {result['hostname']}."))
            case Outcome() as outcome:
                if not store.has_run(outcome.run.run_id):
                    where = f"What node {result['hostname']} writes to {store}"
                    raise ResultsError(f"{where} doesn't arrive here, or is deleted.")
                member = live.pack.pop(outcome.run.run_id, None)
                if member and self._options.is_watched:
                    self._replays.append(member.dispatched(is_packed=False, is_replay=True, report_seconds=0))
                if not live.pack:
                    self._release(trial_id)
                if not live.job.dispatch.is_replay:
                    self._finish(outcome)

    def on_lost(self, trial_id: str, error: BaseException | None) -> None:
        """Record a trial whose process kept dying, so that it couldn't report its own end."""
        if trial_id in self.live:
            live = self.live[trial_id]
            live.free_workers()
            failure = death(error, live.job)
            self._fail(trial_id, replace(failure, cause="memory") if live.pack else failure)  # It may have been that.

    def _release(self, trial_id: str) -> Job:
        live = self.live.pop(trial_id)
        if live.trial:
            internals.forbid_restart(live.trial)
        if live.placement_group:
            self._idle_until[live.placement_group] = time.monotonic() + 2 * IDLE_SECONDS
        internals.delete_value(trial_id)
        return live.job

    def _free_idle_workers(self, due_by: float = float("inf")) -> None:
        for group in [group for group, until in self._idle_until.items() if until <= due_by]:
            del self._idle_until[group]
            _free(group)

    def _fail(self, trial_id: str, failure: Failure) -> None:
        pack = list(self.live[trial_id].pack)
        if pack:  # No run fails for its pack. Alone, the one at fault will.
            self._packer.failed(pack, len(pack), for_memory=failure.cause == "memory")
            self._put_back(trial_id)
            return
        if self._may_download_again(self.live[trial_id].job, failure):
            self._put_back(trial_id)
            return
        job = self._release(trial_id)
        if not job.dispatch.is_timing and not job.dispatch.is_replay:
            self._finish(record_failure(job, failure))
        elif self._timings and self._timings.awaits(job):
            self._timings.add(job, None)
            self.listener.warn(warning_or_refusal(job, failure))

    def _may_download_again(self, job: Job, failure: Failure) -> bool:
        if failure.cause != "download" or job.dispatch.is_timing:
            return False
        self._failed_downloads[job.run_id] += 1
        return self._failed_downloads[job.run_id] <= RESTARTS

    def _finish(self, outcome: Outcome) -> None:
        self.schedule.finish(outcome)
        self._limits.count(outcome)
        self.listener.changed(outcome)
        self._check_limits()

    def _put_back(self, trial_id: str) -> None:
        pack = self.live[trial_id].pack
        job = self._release(trial_id)
        if not job.dispatch.is_timing and not job.dispatch.is_replay:
            for run_id in pack or [job.run_id]:
                self.schedule.put_back(run_id)
            self.listener.changed(None)

    def _kill(self, trial_id: str) -> None:
        """Kill a trial's actor. Tune's own stop would wait for the trial's next report."""
        trial = self.live[trial_id].trial
        actor = trial and internals.actor_of(trial)
        if actor:
            ray.kill(actor)
        self.live[trial_id].free_workers()

    def check_on_runs(self) -> None:
        """Apply the limits, and look for hung runs and missing nodes. Call this about once a second."""
        self.capacity()  # It raises if the cluster is gone for good.
        self._check_limits()
        self._free_idle_workers(due_by=time.monotonic())
        if self.stop_reason:
            self._wind_down()
        concerns = (*self._silent_runs(), *self._shortage())
        if concerns != self._concerns:
            self._concerns = concerns
            self.listener.concerned(concerns)

    def _check_limits(self) -> None:
        reason = self._limits.reached() if self.has_more else None
        if reason:
            self.stop_reason = reason
            self._pause_until = time.monotonic() + _SECONDS_TO_PAUSE
            if self.live:
                self.schedule.store.write(self._pause_flag, b"")
                self.listener.warn("Stopping. Each run first ends its epoch and saves a checkpoint.")

    def _wind_down(self) -> None:
        is_overdue = time.monotonic() > self._pause_until
        for trial_id, live in list(self.live.items()):
            if is_overdue or live.liveness is None or live.is_silent or live.job.dispatch.is_timing:
                self._kill(trial_id)
                self._put_back(trial_id)

    def _silent_runs(self) -> list[str]:
        concerns = []
        timeout = self._options.run_timeout
        for trial_id, live in list(self.live.items()):
            seconds = live.liveness.silent_seconds() if live.liveness else 0
            live.is_silent = seconds > liveness.SILENT_AFTER_SECONDS
            if seconds > timeout:
                self._kill(trial_id)
                self._fail(trial_id, Failure(f"It timed out: no sign of life for {timeout:g} s (--run-timeout)."))
            elif live.is_silent:
                concerns.append(
                    f"The run {live.job.name} has shown no sign of life for {liveness.SILENT_AFTER_SECONDS:g} s, and "
                    f"may hang. It is ended after {timeout:g} s (--run-timeout)."
                )
        return concerns

    def _shortage(self) -> list[str]:
        waiting = [live.job for live in self.live.values() if live.liveness is None]
        placed = [live.job for live in self.live.values() if live.liveness is not None]
        shortage = self._nodes.shortage(
            [job.dispatch.request for job in waiting], [job.dispatch.request for job in placed]
        )
        lacking = [live for live in self.live.values() if live.liveness is None and shortage]
        unplaced = {run_id for live in lacking for run_id in (live.job.run_id, *live.pack)}
        for run in self.schedule.runs_in(State.RUNNING):
            run.is_unplaced = run.job.run_id in unplaced
        return [shortage] if shortage else []

    def close(self) -> None:
        """Kill whatever still runs, so that nothing of this sweep goes on holding the cluster."""
        for trial_id in list(self.live):
            self._kill(trial_id)
            internals.delete_value(trial_id)
        self._free_idle_workers()
        if self.stop_reason:
            self.schedule.store.delete(self._pause_flag)
