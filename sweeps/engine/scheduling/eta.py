"""How long a sweep will still take, judged by what each arm's own runs have taken."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from statistics import mean

from sweeps.engine.planning.job import Job
from sweeps.engine.scheduling.forecast import Forecast
from sweeps.engine.scheduling.schedule import Schedule, State

Kind = tuple[str, str]
"""A run's arm and its role. Replicates take longer than trials, since they are never pruned and are fully evaluated."""


@dataclass(frozen=True)
class Eta:
    """The expected time to the end of a sweep."""

    seconds: float
    omits_evaluation: bool
    """Whether an evaluation of unknown length is pending: of the first replicates, or of runs trained earlier."""

    def __str__(self) -> str:
        time = timedelta(seconds=round(self.seconds))
        return f"ETA {time} plus evaluation" if self.omits_evaluation else f"ETA {time}"


def estimate_eta(schedule: Schedule, forecast: Forecast, shares_done: Mapping[str, float]) -> Eta:
    """Add up the expected times of the pending runs. `shares_done` has each running run's share of its epochs."""
    times = _times_taken(schedule)
    unfinished = [run.job for run in (*schedule.runs_in(State.READY), *schedule.runs_in(State.RUNNING))]
    to_train = [job for job in unfinished if schedule.trains(job)]
    pending = _pending_runs(to_train, schedule.future_runs(), shares_done)
    evaluation_times = [
        max(mean(seconds) - _training_seconds(arm, times, forecast), 0)
        for (arm, role), seconds in times.items()
        if role == "replicate"
    ]

    def expected_seconds(arm: str, role: str) -> float:
        if (arm, role) in times:
            return mean(times[arm, role])
        training = _training_seconds(arm, times, forecast)
        return training + mean(evaluation_times) if role == "replicate" and evaluation_times else training

    run_seconds = sum(count * expected_seconds(*kind) for kind, count in pending.items())
    runs_at_once = min(forecast.run_seconds / forecast.sweep_seconds, max(sum(pending.values()), 1))
    has_pending_replicates = any(role == "replicate" for _, role in pending)
    omits_evaluation = len(to_train) < len(unfinished) or (has_pending_replicates and not evaluation_times)
    return Eta(run_seconds / runs_at_once, omits_evaluation)


def _training_seconds(arm: str, times: Mapping[Kind, list[float]], forecast: Forecast) -> float:
    """Return the time of a whole training: that of the arm's longest trial, or else what its timing predicts."""
    if (arm, "search") in times:
        return max(times[arm, "search"])
    return _forecast_seconds(arm, forecast) * _share_of_forecast_used(times, forecast)


def _forecast_seconds(arm: str, forecast: Forecast) -> float:
    return forecast.seconds_by_arm.get(arm) or mean(forecast.seconds_by_arm.values())


def _share_of_forecast_used(times: Mapping[Kind, list[float]], forecast: Forecast) -> float:
    """Return how much of their forecast the longest finished runs needed. It counts every epoch, but runs stop early.

    The share is at most 1, since the overhead of a quick arm's runs says nothing about a slow arm.
    """
    if not times:
        return 1
    taken = sum(max(seconds) for seconds in times.values())
    expected = sum(_forecast_seconds(arm, forecast) for arm, _ in times)
    return min(taken / expected, 1)


def _times_taken(schedule: Schedule) -> dict[Kind, list[float]]:
    times = defaultdict(list)
    for run in schedule.runs_in(State.SETTLED):
        if run.outcome and run.outcome.run.seconds is not None:
            times[run.job.labels.arm, run.job.labels.role].append(run.outcome.run.seconds)
    return dict(times)


def _pending_runs(jobs: list[Job], future: Mapping[Kind, float], shares_done: Mapping[str, float]) -> dict[Kind, float]:
    """Count the runs still to train, of each kind. A running one counts by the share of it that is left."""
    pending = defaultdict(float, future)
    for job in jobs:
        pending[job.labels.arm, job.labels.role] += 1 - shares_done.get(job.run_id, 0)
    return pending
