"""What to run next, given the plan and what the store already holds. It knows nothing of Ray."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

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


class Schedule:
    """The queue of runs still to do. A run that several arms share is trained once."""

    def __init__(self, plan: Plan, store: Store, storage: optuna.storages.BaseStorage | None = None) -> None:
        self.plan, self.store = plan, store
        self.stored, damaged = store.stored_runs()
        """What the store holds of each run, whether or not it is in the study."""
        self.notes = [
            f"{why} If this sweep needs that run, its files are set aside and it is redone." for why in damaged.values()
        ]
        self._damaged = set(damaged)
        self.uses: dict[str, dict[str, Job]] = {}
        """By run and arm."""
        self.revision = 0
        """Rises whenever `uses` changes."""
        self.wanted: dict[str, Job] = {}
        """For each run that this sweep is to complete, one job that serves all its uses."""
        self.outcomes: dict[str, Outcome] = {}
        """Of the wanted runs that have nothing left to do."""
        self.running: dict[str, Job] = {}
        self.unplaced: set[str] = set()
        """Those of the running that wait for a node."""
        self.lacking_weights: dict[str, list[str]] = {}
        """The parts that finished runs can't be given."""
        self._ready: dict[str, None] = {}
        self._attempted: set[str] = set()
        self._trials: dict[str, list[tuple[Search, int]]] = defaultdict(list)
        """The open trials that each run answers; several if a search proposed one config twice."""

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

    def _open_searches(self) -> list[Search]:
        return [search for search in self.searches if search.is_selected and not search.finished]

    @property
    def finished(self) -> bool:
        return not self._ready and not self.running and not self._open_searches()

    def unproposed(self, selected_only: bool = False) -> Counter[str]:
        """By arm, how many runs the unfinished searches will add if each has one winner."""
        counts: Counter[str] = Counter()
        for search in self._open_searches() if selected_only else self.searches:
            if not search.finished:
                counts[search.point.arm.name] += search.budget - search.asked + replicate_count(search.points)
        return counts

    @property
    def total(self) -> int:
        """How many runs this sweep is to complete."""
        return len(self.wanted) + self.unproposed(selected_only=True).total()

    def most_runs_left(self) -> tuple[int, int]:
        """Trials and replicates. Every trial of a search on two objectives may end up on its front."""
        trials = sum(self.wanted[run_id].is_trial for run_id in self._ready)
        replicates = len(self._ready) - trials
        for search in self._open_searches():
            arm = search.point.arm
            trials += search.budget - search.asked
            replicates += len(arm.seeds) * (search.budget if len(arm.objectives) > 1 else 1)
        return trials, replicates

    def trains(self, job: Job) -> bool:
        """False if the job only evaluates weights that are stored."""
        is_due = self._is_retried(job.run_id) or job.needs_training(self.stored.get(job.run_id))
        return is_due and job.trained_as is None

    def upcoming(self) -> Iterator[Upcoming]:
        """Every kind of job that may still start. A search's remaining runs are spread evenly over its corners."""
        for run_id in self._ready:
            job = self.wanted[run_id]
            trains = self.trains(job)
            yield Upcoming(job, trials=int(trains and job.is_trial), replicates=int(trains and not job.is_trial))
        for search in self._open_searches():
            corners = list(search.point.corners())
            trials, replicates = search.budget - search.asked, len(search.point.arm.seeds)
            for corner in corners:
                yield Upcoming(self.plan.job(search.point, corner, 0), trials / len(corners), replicates / len(corners))

    def peek(self) -> Job | None:
        """The job that `start` would give. A search is asked only now, so that it has seen the most results."""
        while not self._next() and (searches := [s for s in self._open_searches() if s.asked < s.budget]):
            self._ask(min(searches, key=lambda search: (len(search.open), search.asked)))
        return self._next()

    def _next(self) -> Job | None:
        """A job that uses another run's weights waits for that run."""
        jobs = (self.wanted[run_id] for run_id in self._ready)
        return next(
            (job for job in jobs if job.trained_as not in self._ready and job.trained_as not in self.running), None
        )

    def start(self) -> Job:
        job = self._next()
        assert job is not None
        run_id = job.run_id
        del self._ready[run_id]
        if run_id in self._damaged:
            self.store.set_run_aside(run_id)
            self._damaged.remove(run_id)
        elif self._is_retried(run_id):
            self.store.forget(run_id)
            del self.stored[run_id]
        self._attempted.add(run_id)
        self.running[run_id] = self.wanted[run_id]
        return self.running[run_id]

    def put_back(self, run_id: str) -> None:
        """The run has stopped before its end, and a later sweep resumes it."""
        del self.running[run_id]
        self._ready[run_id] = None

    def is_pruned(self, run_id: str, epoch: EpochReport) -> bool:
        if epoch.rung is None:
            return False
        search, number = self._trials[run_id][0]
        return search.should_prune(number, epoch.rung)

    def finish(self, outcome: Outcome) -> None:
        run_id = outcome.run.run_id
        job = self.running.pop(run_id)
        self.stored[run_id] = outcome.run
        if outcome.failure or self.wanted[run_id] is job:
            self._settle(outcome)
        else:  # While it ran, another arm came to want it, perhaps with further parts.
            self._review(run_id)

    def _ask(self, search: Search) -> None:
        number, params = search.ask()
        for point in search.points:
            job = self.plan.job(point, params, search.seed, number)
            self._use(job, point.arm.selected)
        if job.run_id in self.outcomes or (job.run_id in self.stored and job.run_id not in self.wanted):
            self._tell(search, number, self.stored[job.run_id])
        else:
            self._trials[job.run_id].append((search, number))

    def _tell(self, search: Search, number: int, run: StoredRun) -> None:
        search.tell(number, run)
        if search.finished:
            for params in search.winners():
                for point in search.points:
                    self._replicate(point, params)

    def _replicate(self, point: GridPoint, params: Params) -> None:
        for seed in point.arm.seeds:
            self._use(self.plan.job(point, params, seed), point.arm.selected)
        for seed in point.arm.other_seeds:
            if self.plan.replicate_id(point, params, seed) in self.stored:
                self._use(self.plan.job(point, params, seed), is_wanted=False)

    def _use(self, job: Job, is_wanted: bool) -> None:
        run_id, arm = job.run_id, job.labels.arm
        if run_id in self.stored:
            job = job.with_parts(self.plan.added_parts(job, self.stored[run_id]))
        uses = self.uses.setdefault(run_id, {})
        uses[arm] = uses[arm].with_parts(job.parts) if arm in uses else job
        self.revision += 1
        if is_wanted:
            self.wanted[run_id] = self.wanted[run_id].with_parts(job.parts) if run_id in self.wanted else job
            if run_id not in self.running:
                self._review(run_id)

    def _is_retried(self, run_id: str) -> bool:
        has_failed = run_id in self.stored and self.stored[run_id].status == "failed"
        return has_failed and self.plan.options.retry and run_id not in self._attempted

    def _review(self, run_id: str) -> None:
        """Queue a wanted run, unless the store has all that its job would give."""
        if run_id in self.outcomes and self.outcomes[run_id].failure:
            return
        stored = self.stored.get(run_id)
        if stored is None or self._is_retried(run_id) or self._can_be_improved(stored):
            self.outcomes.pop(run_id, None)
            self._ready[run_id] = None
        else:
            self._settle(Outcome(stored))

    def _can_be_improved(self, stored: StoredRun) -> bool:
        job = self.wanted[stored.run_id]
        missing = job.missing_parts(stored)
        has_weights = bool(missing) and self.store.has_weights(job.run_id)
        only_training_helps = job.has_old_training(stored) or (bool(job.old_parts(stored)) and not has_weights)
        if only_training_helps and self.plan.options.redo_outdated:
            self.wanted[job.run_id] = replace(job, redo=True)
            return True
        if missing and not has_weights:
            self.lacking_weights[job.run_id] = missing
        return has_weights

    def _settle(self, outcome: Outcome) -> None:
        self.outcomes[outcome.run.run_id] = outcome
        for search, number in self._trials.pop(outcome.run.run_id, []):
            self._tell(search, number, outcome.run)
