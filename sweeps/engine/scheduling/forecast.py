"""Which configs to time before a sweep, and what their timings say of its time and storage."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import mean

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError
from cbmcore.config.section import Mark
from cbmcore.training.config import all_section_types, keys_marked
from sweeps.engine.execution.messages import Failure, Timing
from sweeps.engine.execution.training import checkpoint_interval
from sweeps.engine.planning.job import Job
from sweeps.engine.scheduling.schedule import Schedule

_MOST_SHAPES = 100


def shape_keys(job: Job) -> list[str]:
    """Return the keys that can change the memory and the time of a step. Rates and loss weights don't."""
    harmless = keys_marked(Mark.SAME_STEP, all_section_types())
    return [key for key, value in job.config.items() if key not in harmless and not isinstance(value, float)]


def shape_of(job: Job) -> str:
    return digest({key: job.config[key] for key in shape_keys(job)})


@dataclass(frozen=True)
class Forecast:
    """The time and storage that a sweep is expected to take."""

    run_seconds: float
    """Summed over runs."""
    sweep_seconds: float
    results_bytes: float
    checkpoint_bytes: int
    """The largest."""
    checkpoint_seconds: float
    """The time between those."""
    seconds_by_arm: dict[str, float]
    """The mean time of an arm's run."""


class TimingQueue:
    """The timings that come before a sweep, one for each shape of config."""

    def __init__(self, schedule: Schedule, at_once: int = 1) -> None:
        """Queue the timings. Some are repeated to make up `at_once`, so that all workers start together."""
        self._options = schedule.plan.options
        self._upcoming = [upcoming for upcoming in schedule.upcoming() if upcoming.runs]
        shapes = {shape_of(upcoming.job): upcoming.job for upcoming in reversed(self._upcoming)}
        self.waiting = deque(job.dispatched(is_timing=True) for job in list(shapes.values())[-_MOST_SHAPES:])
        self._open = {shape_of(job) for job in self.waiting}
        runs = sum(upcoming.runs for upcoming in self._upcoming)
        self.waiting.extend(islice(cycle(list(self.waiting)), max(int(min(at_once, runs)) - len(self.waiting), 0)))
        self._found: dict[str, tuple[Job, Timing]] = {}

    def awaits(self, job: Job) -> bool:
        return shape_of(job) in self._open

    def add(self, job: Job, found: Timing | None) -> None:
        self._open.discard(shape_of(job))
        if found:
            self._found[shape_of(job)] = job, found

    def checkpoint_bytes(self) -> dict[str, int]:
        """Return the size of a checkpoint, by shape of config."""
        return {shape: found.checkpoint_bytes for shape, (_, found) in self._found.items()}

    def forecast(self, at_once: Callable[[Job], int]) -> Forecast | None:
        """Predict the sweep's time and storage. A shape that wasn't timed counts as an average one."""
        if not self._found:
            return None
        run_seconds = 0.0
        sweep_seconds = 0.0
        longest = 0.0
        results_bytes = 0.0
        by_arm: dict[str, list[float]] = defaultdict(list)
        for upcoming in self._upcoming:
            job = upcoming.job
            shape = shape_of(upcoming.job)
            alike = [self._found[shape]] if shape in self._found else self._found.values()
            an_epoch = mean(found.seconds / timed.config["train.epochs"] for timed, found in alike)
            seconds = an_epoch * job.config["train.epochs"]
            run_seconds += upcoming.runs * seconds
            sweep_seconds += upcoming.runs * seconds / at_once(job)
            by_arm[job.labels.arm].append(seconds)
            longest = max(longest, seconds)
            kept = {"all": upcoming.runs, "replicates": upcoming.replicates, "none": 0}[self._options.keep]
            results_bytes += kept * mean(found.weights_bytes for _, found in alike)
            results_bytes += upcoming.replicates * mean(found.predictions_bytes for _, found in alike)
        largest = max(found.checkpoint_bytes for _, found in self._found.values())
        given = self._options.checkpoint_seconds
        interval = checkpoint_interval(largest) if given is None else given
        seconds_by_arm = {arm: mean(times) for arm, times in by_arm.items()}
        return Forecast(run_seconds, max(sweep_seconds, longest), results_bytes, largest, interval, seconds_by_arm)


def warning_or_refusal(job: Job, failure: Failure) -> str:
    """Refuse a sweep that can't work on these workers. For any other failed timing, return a warning."""
    what = f"A trial step of the arm {job.labels.arm} ({job.config['model.name']}, {job.config['backbone.name']})"
    if failure.cause == "gpu":
        raise UserError(failure.headline)
    if failure.cause == "memory":
        raise UserError(f"{what} ran out of memory, so the sweep hasn't started. {failure.headline}")
    return f"{what} failed: {failure.headline}"
