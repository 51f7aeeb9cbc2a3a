"""What a sweep prints of its plan and of its progress."""

import time
from contextlib import AbstractContextManager, nullcontext

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar

from sweeps.engine.display import console, counts_line, say, show_table
from sweeps.engine.execution.messages import EpochReport, Outcome
from sweeps.engine.planning.job import Job
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.point import GridPoint
from sweeps.engine.scheduling.eta import estimate_eta
from sweeps.engine.scheduling.forecast import Forecast
from sweeps.engine.scheduling.recorder import Recorder, counts_of
from sweeps.engine.scheduling.schedule import Schedule

_SECONDS_BETWEEN_LINES = 30
"""In a log, between two lines on one running run."""


def _run_counts(plan: Plan, points: list[GridPoint]) -> tuple[int, int]:
    """Count the trials and the replicates of some grid points."""
    distinct = {plan.search_id(point): point for point in points}.values()
    trials = sum(point.weight * point.trials for point in distinct)
    replicates = sum(point.weight * point.replicates for point in distinct)
    return round(trials), round(replicates)


def show_plan(plan: Plan) -> None:
    rows = []
    for arm in plan.arms:
        if arm.selected:
            points = [point for point in plan.selected_points if point.arm.name == arm.name]
            trials, replicates = _run_counts(plan, points)
            places = len({repr(point.place) for point in points})
            grid = f"{places} x ({', '.join(points[0].place)})" if points[0].place else ""
            rows.append((arm.name, trials, replicates, grid, ", ".join(points[0].searched_keys)))
    show_table(["arm", "trials", "replicates", "grid", "searched"], rows)
    total = sum(_run_counts(plan, plan.selected_points))
    objectives = " and ".join(objective.label for objective in plan.objectives)
    say(f"{total} runs in all. Objective, on validation: {objectives}.")


class Progress:
    """Shows a sweep's progress, as a live bar on a terminal or as a line for each run in a log, and updates the
    recorder.
    """

    def __init__(self, schedule: Schedule, recorder: Recorder) -> None:
        self._recorder = recorder
        self._schedule = schedule
        self._forecast: Forecast | None = None
        self._next_line: dict[str, float] = {}
        self._next_drawing = 0.0
        self._live = Live(console=console, transient=True, refresh_per_second=2)

    def shown(self) -> AbstractContextManager[object]:
        return self._live if console.is_terminal else nullcontext()

    def _eta(self) -> str:
        shares = {run_id: report.epoch / report.epochs for run_id, report in self._recorder.epochs.items()}
        return str(estimate_eta(self._schedule, self._forecast, shares)) if self._forecast else "ETA unknown"

    def timed(self, forecast: Forecast) -> None:
        self._forecast = forecast
        say(
            f"Expected time: {_duration(forecast.sweep_seconds)}, for {_duration(forecast.run_seconds)} of runs in "
            "all, if each trains for all its epochs. Pruning and early stopping shorten that, and correction curves "
            "and probes add to it."
        )
        say(
            f"Expected storage: {_size(forecast.results_bytes)} of weights and predictions. A run's checkpoint has up "
            f"to {_size(forecast.checkpoint_bytes)}, and is written every {forecast.checkpoint_seconds:.0f} s at most."
        )

    def warn(self, text: str) -> None:
        say(f"Warning: {text}")

    def concerned(self, concerns: tuple[str, ...]) -> None:
        for concern in concerns:
            if concern not in self._recorder.concerns:
                say(concern)
        self._recorder.concerns = concerns
        self.changed(None)

    def epoch(self, job: Job, epoch: EpochReport) -> None:
        earlier = self._recorder.epochs.get(job.run_id)
        self._recorder.epochs[job.run_id] = epoch
        self._recorder.update_status()
        has_just_resumed = epoch.resumed_after != (earlier.resumed_after if earlier else 0)
        now = time.monotonic()
        is_due = now >= self._next_line.setdefault(job.run_id, now + _SECONDS_BETWEEN_LINES)
        if has_just_resumed or (is_due and not console.is_terminal):
            self._next_line[job.run_id] = now + _SECONDS_BETWEEN_LINES
            say(f"  {job.labels.arm} {job.run_id}: {epoch}")
        self._draw()

    def changed(self, outcome: Outcome | None) -> None:
        if outcome:
            self._ended(outcome)
        self._draw()
        self._recorder.update(outcome)

    def _ended(self, outcome: Outcome) -> None:
        schedule = self._schedule
        run = outcome.run
        self._recorder.epochs.pop(run.run_id, None)
        self._next_line.pop(run.run_id, None)
        if outcome.error or not console.is_terminal:
            objective = "" if run.objectives[0] is None else f"{run.objectives[0]:.4f}"
            detail = outcome.error.partition("\n")[0] if outcome.error else objective
            place = f"[{schedule.settled}/{schedule.total}, {self._eta()}]"
            say(f"{place} {schedule.runs[run.run_id].job.labels.arm} {run.run_id} {outcome.status} {detail}")

    def _draw(self) -> None:
        if not console.is_terminal or time.monotonic() < self._next_drawing:
            return
        self._next_drawing = time.monotonic() + 0.2
        schedule = self._schedule
        running = [f"  {note.arm} {note.run_id}: {note.text}" for note in self._recorder.running()]
        bar = ProgressBar(schedule.total, schedule.settled, width=50)
        self._live.update(Group(bar, "", f"{counts_line(counts_of(schedule))}. {self._eta()}", *running[:8]))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 0.1):.1f} MB"
