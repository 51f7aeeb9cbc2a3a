"""What to run next, given the plan and what the store already holds. It knows nothing of Ray."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import optuna

from cbmcore.config.errors import UserError
from cbmcore.parents import Parent, parents_among
from cbmcore.store.runs import StoredRun
from cbmcore.store.writer import Store
from sweeps.engine.execution.messages import EpochReport, Outcome
from sweeps.engine.planning.job import Job
from sweeps.engine.planning.plan import Plan, WaitingArm
from sweeps.engine.planning.point import GridPoint
from sweeps.engine.planning.search_function import Params
from sweeps.engine.scheduling.search import Search
from sweeps.engine.scheduling.search_display import SearchDisplay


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

        self._storage = storage
        self._displays: dict[Search, SearchDisplay] = {}
        self.searches: list[Search] = []
        self._add(list(plan.points))
        self._release_children()
        for waiting in plan.waiting:
            self._require_parents(waiting)

    def _add(self, points: list[GridPoint]) -> None:
        searches: dict[tuple[str, int, int], Search] = {}
        for point in points:
            key = self.plan.search_id(point), point.arm.samples, point.arm.arm.winners
            if not point.is_searched:
                self._replicate(point, {})
            elif key in searches:
                searches[key].points.append(point)
            else:
                searches[key] = Search(self.plan, point, self.store)
        for search in searches.values():
            if search.point.arm.is_optional and not search.proposals:
                continue
            self.searches.append(search)
            if self._storage and search.is_selected:
                self._displays[search] = SearchDisplay(search, self.store, self._storage)
            while search.asked < min(len(search.proposals), search.budget):
                self._ask(search)

    def _release_children(self) -> None:
        """Add the points of each waiting arm whose parent arms have ended."""
        while True:
            due = [waiting for waiting in self.plan.waiting if all(map(self._has_ended, waiting.parent_arms))]
            if not due:
                return
            points = []
            for waiting in due:
                parents = {name: self._finished_configs(name) for name in waiting.parent_arms}
                self._require_parents(waiting)
                points += self.plan.release(waiting, parents)
            self._add(points)
            self.revision += 1

    def _has_ended(self, arm: str) -> bool:
        if any(waiting.arm.name == arm for waiting in self.plan.waiting):
            return False
        if any(point.arm.name == arm for search in self.searches if not search.finished for point in search.points):
            return False
        unfinished = [*self.runs_in(State.RUNNING), *self.runs_in(State.READY)]
        unfinished += [run for run in self.runs_in(State.LISTED) if run.job.run_id not in self.stored]
        return not any(arm in run.uses for run in unfinished)

    def _finished_configs(self, arm: str) -> list[Parent]:
        jobs = [run.uses[arm] for run in self.runs.values() if arm in run.uses and not run.uses[arm].is_trial]
        done = [job for job in jobs if job.run_id in self.stored and self.stored[job.run_id].status == "done"]
        entries = [replace(job.entry(), training_version=self.stored[job.run_id].training_version) for job in done]
        return parents_among(f"#{arm}", self.store.location, entries)

    def _require_parents(self, waiting: WaitingArm) -> None:
        """Refuse to run an arm whose parent is neither finished nor run now."""
        run_now = {arm.name for arm in self.plan.arms if arm.selected}
        for name in waiting.parent_arms if waiting.arm.selected else ():
            if name not in run_now and not (self._has_ended(name) and self._finished_configs(name)):
                raise UserError(
                    f"The arm {waiting.arm.name} starts from {name}, which isn't finished. Run that too, with --arm."
                )

    def _previews(self, selected_only: bool = True) -> list[GridPoint]:
        return [p for p in self.plan.previews if p.arm.selected or not (selected_only or p.arm.is_optional)]

    def future_runs(self, selected_only: bool = True) -> dict[tuple[str, str], float]:
        """By arm and role, how many runs the unfinished searches and the waiting arms are expected to add."""
        counts: dict[tuple[str, str], float] = defaultdict(float)
        for search in self.open_searches() if selected_only else self.searches:
            if not search.finished:
                counts[search.point.arm.name, "search"] += search.budget - search.asked
                counts[search.point.arm.name, "replicate"] += search.point.replicates
        for point in self._previews(selected_only):
            counts[point.arm.name, "search"] += point.weight * point.trials
            counts[point.arm.name, "replicate"] += point.weight * point.replicates
        return dict(counts)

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
        return not (
            self.runs_in(State.READY) or self.runs_in(State.RUNNING) or self.open_searches() or self._previews()
        )

    def unproposed(self, selected_only: bool = False) -> Counter[str]:
        """By arm, how many runs the unfinished searches and the waiting arms are expected to add."""
        counts: Counter[str] = Counter()
        for (arm, _), count in self.future_runs(selected_only).items():
            counts[arm] += round(count)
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
            replicates += len(arm.seeds) * search.budget if len(arm.objectives) > 1 else search.point.replicates
        trials += round(sum(point.weight * point.trials for point in self._previews()))
        replicates += round(sum(point.weight * point.replicates for point in self._previews()))
        return trials, replicates

    def trains(self, job: Job) -> bool:
        """Whether a job trains, as opposed to evaluating weights that are stored."""
        return self._is_retried(job.run_id) or job.needs_training(self.stored.get(job.run_id))

    def upcoming(self) -> Iterator[Upcoming]:
        """Yield every kind of job that may still start.

        A search's remaining runs are spread evenly over its corners.
        """
        for job in (run.job for run in self.runs_in(State.READY)):
            trains = self.trains(job)
            yield Upcoming(job, trials=int(trains and job.is_trial), replicates=int(trains and not job.is_trial))
        for search in self.open_searches():
            yield from self._spread(search.point, search.budget - search.asked, search.point.replicates)
            for point in search.points[1:]:  # They share its runs, but may have other test sets.
                yield Upcoming(self.plan.jobs.make(point, next(point.corners()), 0), trials=0, replicates=0)
        for point in self._previews():
            yield from self._spread(point, point.weight * point.trials, point.weight * point.replicates)

    def _spread(self, point: GridPoint, trials: float, replicates: float) -> Iterator[Upcoming]:
        corners = list(point.corners())
        for corner in corners:
            yield Upcoming(self.plan.jobs.make(point, corner, 0), trials / len(corners), replicates / len(corners))

    def peek(self) -> Job | None:
        """Return the job that `start` would start. A search is asked only now, so that it has seen the most results."""
        while not self._next():
            self._release_children()
            if self._next():
                break
            searches = [search for search in self.open_searches() if search.asked < search.budget]
            if not searches:
                break
            self._ask(min(searches, key=lambda search: (len(search.open), search.asked)))
        return self._next()

    def _next(self) -> Job | None:
        return next((run.job for run in self.runs_in(State.READY)), None)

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
        """Note a run's epoch, and return whether its search stops it there."""
        for search, number in self.runs[run_id].trials:
            if search in self._displays:
                self._displays[search].report(number, epoch.epoch, epoch.validation)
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
        self._release_children()

    def _ask(self, search: Search) -> None:
        number, params = search.ask()
        for point in search.points:
            run = self._use(self.plan.jobs.make(point, params, search.seed, number), point.arm.selected)
        if run.state in (State.LISTED, State.SETTLED) and run.job.run_id in self.stored:
            self._tell(search, number, self.stored[run.job.run_id])
        else:
            run.trials.append((search, number))
            if search in self._displays:
                self._displays[search].begin(number, run.job.run_id)

    def _tell(self, search: Search, number: int, run: StoredRun) -> None:
        if search in self._displays:
            self._displays[search].end(number, run)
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
