"""What to run next, given the plan and what the store already holds. It knows nothing of Ray."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import optuna

from cbmcore.store.runs import StoredRun
from cbmcore.store.writer import Store
from sweeps.engine.execution.messages import EpochReport, Outcome
from sweeps.engine.planning.grid import GridPoint, replicate_count
from sweeps.engine.planning.job import Job
from sweeps.engine.planning.plan import Plan
from sweeps.engine.scheduling.search import Params, Search


@dataclass(frozen=True)
class Upcoming:
    """A job, and how many runs like it are still to be trained."""

    job: Job
    trials: float
    replicates: float

    @property
    def runs(self) -> float:
        return self.trials + self.replicates


class State(Enum):
    """Where a run of the study stands in this sweep."""

    LISTED = auto()
    """It belongs to an arm or a seed that isn't run now."""
    READY = auto()
    RUNNING = auto()
    SETTLED = auto()
    """It has nothing left to do."""


@dataclass
class PlannedRun:
    """One run of the study, and what this sweep has done about it."""

    job: Job
    """One job that serves all the arms that are run now."""
    uses: dict[str, Job] = field(default_factory=dict)
    """By arm."""
    state: State = State.LISTED
    started_as: Job | None = None
    is_unplaced: bool = False
    """Whether it has started, and waits for a node."""
    outcome: Outcome | None = None
    lacking_parts: list[str] = field(default_factory=list)
    """Those that it can't be given, since it kept no weights."""
    trials: list[tuple[Search, int]] = field(default_factory=list)
    """The open search trials that it answers."""


class Schedule:
    """The queue of runs still to do. A run that several arms share is trained once."""

    def __init__(self, plan: Plan, store: Store, storage: optuna.storages.BaseStorage | None = None) -> None:
        self.plan = plan
        self.store = store
        self.stored, damaged = store.stored_runs()
        """What the store holds of each run, whether or not it is in the study."""
        self.notes = [
            f"{why} If this sweep needs that run, its files are set aside and it is redone." for why in damaged.values()
        ]
        self._damaged = set(damaged)
        self.runs: dict[str, PlannedRun] = {}
        self.revision = 0
        """Rises whenever a run gains a use."""
        self._by_state: dict[State, dict[str, PlannedRun]] = {state: {} for state in State}

        self.searches = self._searches(storage)
        for point in plan.points:
            if not point.space:
                self._replicate(point, {})
        for search in self.searches:
            while search.asked < min(len(search.proposals), search.budget):
                self._ask(search)

    def _searches(self, storage: optuna.storages.BaseStorage | None) -> list[Search]:
        searches: dict[tuple[str, int], Search] = {}
        for point in self.plan.points:
            if point.space:
                key = self.plan.search_id(point), point.arm.samples
                if key in searches:
                    searches[key].points.append(point)
                else:
                    searches[key] = Search(self.plan, point, self.store, storage if point.arm.selected else None)
        return [search for search in searches.values() if search.proposals or not search.point.arm.is_optional]

    def open_searches(self) -> list[Search]:
        return [search for search in self.searches if search.is_selected and not search.finished]

    def runs_in(self, state: State) -> Collection[PlannedRun]:
        """Return the runs in a state, in the order in which they entered it."""
        return self._by_state[state].values()

    def _move(self, run: PlannedRun, state: State) -> None:
        if run.state != state:
            del self._by_state[run.state][run.job.run_id]
        run.state = state
        self._by_state[state][run.job.run_id] = run

    @property
    def settled(self) -> int:
        return len(self.runs_in(State.SETTLED))

    @property
    def outcomes(self) -> list[Outcome]:
        return [run.outcome for run in self.runs_in(State.SETTLED) if run.outcome]

    @property
    def finished(self) -> bool:
        return not self.runs_in(State.READY) and not self.runs_in(State.RUNNING) and not self.open_searches()

    def unproposed(self, selected_only: bool = False) -> Counter[str]:
        """By arm, how many runs the unfinished searches will add if each has one winner."""
        counts: Counter[str] = Counter()
        for search in self.open_searches() if selected_only else self.searches:
            if not search.finished:
                counts[search.point.arm.name] += search.budget - search.asked + replicate_count(search.points)
        return counts

    @property
    def total(self) -> int:
        """How many runs this sweep is to complete."""
        return len(self.runs) - len(self.runs_in(State.LISTED)) + self.unproposed(selected_only=True).total()

    def most_pending_runs(self) -> tuple[int, int]:
        """Return the most trials and replicates that may still run.

        With two objectives, every trial may be a winner.
        """
        trials = sum(run.job.is_trial for run in self.runs_in(State.READY))
        replicates = len(self.runs_in(State.READY)) - trials
        for search in self.open_searches():
            arm = search.point.arm
            trials += search.budget - search.asked
            replicates += len(arm.seeds) * (search.budget if len(arm.objectives) > 1 else 1)
        return trials, replicates

    def trains(self, job: Job) -> bool:
        """Whether a job trains, as opposed to evaluating weights that are stored."""
        is_due = self._is_retried(job.run_id) or job.needs_training(self.stored.get(job.run_id))
        return is_due and job.trained_as is None

    def upcoming(self) -> Iterator[Upcoming]:
        """Yield every kind of job that may still start.

        A search's remaining runs are spread evenly over its corners.
        """
        for job in (run.job for run in self.runs_in(State.READY)):
            trains = self.trains(job)
            yield Upcoming(job, trials=int(trains and job.is_trial), replicates=int(trains and not job.is_trial))
        for search in self.open_searches():
            corners = list(search.point.corners())
            trials = search.budget - search.asked
            replicates = len(search.point.arm.seeds)
            for corner in corners:
                yield Upcoming(
                    self.plan.jobs.make(search.point, corner, 0), trials / len(corners), replicates / len(corners)
                )
            for point in search.points[1:]:  # They use the winner's weights, but may test on other inputs.
                yield Upcoming(self.plan.jobs.make(point, next(point.corners()), 0), trials=0, replicates=0)

    def peek(self) -> Job | None:
        """Return the job that `start` would start. A search is asked only now, so that it has seen the most results."""
        while not self._next():
            searches = [search for search in self.open_searches() if search.asked < search.budget]
            if not searches:
                break
            self._ask(min(searches, key=lambda search: (len(search.open), search.asked)))
        return self._next()

    def _next(self) -> Job | None:
        """Return the first ready job, passing over any that waits for another run's weights."""
        ready = self._by_state[State.READY]
        running = self._by_state[State.RUNNING]
        jobs = (run.job for run in ready.values())
        return next((job for job in jobs if job.trained_as not in ready and job.trained_as not in running), None)

    def ask_along_with(self, job: Job, most: int) -> None:
        """If the job is a search's trial, ask that search for as many more as it can propose at one time."""
        for search, _ in self.runs[job.run_id].trials[:1]:
            while search.asked < search.budget and len(search.open) < min(most, search.most_at_once):
                self._ask(search)

    def start(self, job: Job | None = None) -> Job:
        """Mark a ready job as running, by default the next one, and return it."""
        job = job or self._next()
        assert job is not None
        if job.run_id in self._damaged:
            self.store.set_run_aside(job.run_id)
            self._damaged.remove(job.run_id)
        elif self._is_retried(job.run_id):
            self.store.forget(job.run_id)
            del self.stored[job.run_id]
        run = self.runs[job.run_id]
        run.started_as = job
        run.is_unplaced = False
        self._move(run, State.RUNNING)
        return job

    def put_back(self, run_id: str) -> None:
        """Queue again a run that has stopped before its end."""
        self._move(self.runs[run_id], State.READY)

    def is_pruned(self, run_id: str, epoch: EpochReport) -> bool:
        if epoch.rung is None:
            return False
        search, number = self.runs[run_id].trials[0]
        return search.should_prune(number, epoch.rung)

    def finish(self, outcome: Outcome) -> None:
        run = self.runs[outcome.run.run_id]
        self.stored[outcome.run.run_id] = outcome.run
        if outcome.failure or run.job is run.started_as:
            self._settle(run, outcome)
        else:  # While it ran, another arm came to want it, perhaps with further parts.
            self._review(run)

    def _ask(self, search: Search) -> None:
        number, params = search.ask()
        for point in search.points:
            run = self._use(self.plan.jobs.make(point, params, search.seed, number), point.arm.selected)
        if run.state in (State.LISTED, State.SETTLED) and run.job.run_id in self.stored:
            self._tell(search, number, self.stored[run.job.run_id])
        else:
            run.trials.append((search, number))

    def _tell(self, search: Search, number: int, run: StoredRun) -> None:
        search.tell(number, run)
        if search.finished:
            for params in search.winners():
                for point in search.points:
                    self._replicate(point, params)

    def _replicate(self, point: GridPoint, params: Params) -> None:
        for seed in point.arm.seeds:
            self._use(self.plan.jobs.make(point, params, seed), point.arm.selected)
        for seed in point.arm.other_seeds:
            if self.plan.jobs.replicate_id(point, params, seed) in self.stored:
                self._use(self.plan.jobs.make(point, params, seed), is_wanted=False)

    def _use(self, job: Job, is_wanted: bool) -> PlannedRun:
        run_id = job.run_id
        arm = job.labels.arm
        if run_id in self.stored:
            job = job.with_parts(self.plan.jobs.added_parts(job, self.stored[run_id]))
        if run_id not in self.runs:
            self.runs[run_id] = PlannedRun(job)
            self._by_state[State.LISTED][run_id] = self.runs[run_id]
        run = self.runs[run_id]
        run.uses[arm] = run.uses[arm].with_parts(job.parts) if arm in run.uses else job
        self.revision += 1
        if is_wanted:
            run.job = job if run.state == State.LISTED else run.job.with_parts(job.parts)
            if run.state != State.RUNNING:
                self._review(run)
        return run

    def _is_retried(self, run_id: str) -> bool:
        has_failed = run_id in self.stored and self.stored[run_id].status == "failed"
        return has_failed and self.plan.options.retry and not (run_id in self.runs and self.runs[run_id].started_as)

    def _review(self, run: PlannedRun) -> None:
        """Queue a wanted run, unless the store has all that its job would give."""
        if run.outcome and run.outcome.failure:
            return
        stored = self.stored.get(run.job.run_id)
        if stored is None or self._is_retried(stored.run_id) or self._can_be_improved(run, stored):
            self._move(run, State.READY)
        else:
            self._settle(run, Outcome(stored))

    def _can_be_improved(self, run: PlannedRun, stored: StoredRun) -> bool:
        job = run.job
        missing = job.missing_parts(stored)
        has_weights = bool(missing) and self.store.has_weights(job.run_id)
        only_training_helps = job.has_old_training(stored) or (bool(job.old_parts(stored)) and not has_weights)
        if only_training_helps and self.plan.options.redo_outdated:
            run.job = replace(job, redo=True)
            return True
        run.lacking_parts = [] if has_weights else missing
        return has_weights

    def _settle(self, run: PlannedRun, outcome: Outcome) -> None:
        trials = run.trials
        run.outcome = outcome
        run.trials = []
        self._move(run, State.SETTLED)
        for search, number in trials:
            self._tell(search, number, outcome.run)
