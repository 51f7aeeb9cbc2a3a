"""What to run next, given the plan and what the store already holds. It knows nothing of Ray."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import optuna

from sweeps.engine.execution.worker import missing_parts
from sweeps.engine.planning.grid import GridPoint
from sweeps.engine.planning.job import Job
from sweeps.engine.planning.plan import Plan
from sweeps.engine.scheduling.search import Search
from sweeps.engine.storage.store import Row, Store, weights_file

_LABELS = ("arm", "search_id", "searched", "preset", "command")


class Schedule:
    def __init__(self, plan: Plan, store: Store, storage: optuna.storages.BaseStorage | None = None) -> None:
        self.plan, self.store = plan, store
        self._stored, damaged = store.outcomes()
        self.notes = [f"{why} That run will be redone if this sweep needs it." for why in damaged.values()]
        self._stale = set(damaged)
        if plan.options.retry:
            self._stale |= {i for i, row in self._stored.items() if row["status"] == "failed"}
        self.planned: Counter[str] = Counter()
        """Runs per arm, finished or not."""
        self.outcomes: dict[str, Row] = {}
        self.problems: list[Row] = []
        """The outcomes that have an error."""
        self._by_status: Counter[str] = Counter()
        self._by_arm: Counter[str] = Counter()
        self.running: dict[str, Job] = {}
        self._ready: deque[Job] = deque()
        self._waiting: dict[str, list[tuple[Search, int]]] = {}
        """The trials that each queued or running job answers; several if a search proposed one config twice."""
        self.searches = [Search(plan, variant, store, storage) for variant in plan.variants if variant.space]
        self.without_winner: list[str] = []
        for variant in plan.variants:
            if not variant.space:
                self._replicate(variant, {})
        for search in self.searches:
            self.planned[search.variant.arm] += search.budget + len(plan.seeds)
            while search.asked < len(search.proposals):
                self._ask(search)

    @property
    def total(self) -> int:
        return self.planned.total()

    @property
    def finished(self) -> bool:
        return not self._ready and not self.running and all(search.finished for search in self.searches)

    def counts(self) -> dict[str, int]:
        ended = {status: self._by_status[status] for status in ("done", "pruned", "diverged", "failed")}
        return ended | {"running": len(self.running), "left": self.total - len(self.outcomes) - len(self.running)}

    def left_by_arm(self) -> dict[str, int]:
        return dict(self.planned - self._by_arm)

    def most_replicates_left(self) -> int:
        """Every trial of a search on two objectives may end up on its front."""
        searches = [search for search in self.searches if not search.finished]
        winners = sum(search.budget if len(self.plan.objectives) > 1 else 1 for search in searches)
        return winners * len(self.plan.seeds) + sum(job.row["role"] == "replicate" for job in self._ready)

    def peek(self) -> Job | None:
        """The job that `start` would give. A search is asked only now, so that it has seen the most results."""
        while not self._ready and (open_searches := [s for s in self.searches if s.asked < s.budget]):
            self._ask(min(open_searches, key=lambda search: (len(search.open), search.asked)))
        return self._ready[0] if self._ready else None

    def start(self) -> Job:
        job = self._ready.popleft()
        if job.run_id in self._stale:
            self.store.forget(job.run_id)
        self.running[job.run_id] = job
        return job

    def should_prune(self, run_id: str, step: int, value: float) -> bool:
        search, number = self._waiting[run_id][0]
        return search.should_prune(number, step, value)

    def finish(self, outcome: Row) -> None:
        self.running.pop(outcome["run_id"], None)
        self._record(outcome)
        for search, number in self._waiting.pop(outcome["run_id"], []):
            self._tell(search, number, outcome)

    def _record(self, outcome: Row) -> None:
        self.outcomes[outcome["run_id"]] = outcome
        self._by_status[outcome["status"]] += 1
        self._by_arm[outcome["arm"]] += 1
        if outcome["error"]:
            self.problems.append(outcome)

    def _ask(self, search: Search) -> None:
        job = search.ask()
        self._submit(job)
        if job.run_id in self.outcomes:
            self._tell(search, job.row["trial"], self.outcomes[job.run_id])
        else:
            self._waiting[job.run_id].append((search, job.row["trial"]))

    def _tell(self, search: Search, number: int, outcome: Row) -> None:
        search.tell(number, outcome)
        if search.finished:
            self.planned[search.variant.arm] -= len(self.plan.seeds)
            if not (winners := search.winners()):
                self.without_winner.append(search.variant.arm)
            for params in winners:
                self._replicate(search.variant, params)

    def _replicate(self, variant: GridPoint, params: dict[str, Any]) -> None:
        self.planned[variant.arm] += len(self.plan.seeds)
        for seed in self.plan.seeds:
            self._submit(self.plan.job(variant, params, seed))

    def _submit(self, job: Job) -> None:
        """Queue a job, unless it is queued, or the store has all that it would give."""
        if job.run_id in self.outcomes or job.run_id in self._waiting:
            self.planned[job.row["arm"]] -= 1
            return
        stored = None if job.run_id in self._stale else self._stored.get(job.run_id)
        if stored is not None:
            self._relabel(job, stored)
            if not (missing := missing_parts(job, stored)) or not self.store.exists(weights_file(job.run_id)):
                if missing:
                    self.notes.append(f"Run {job.run_id} kept no weights, so it can't be given: {', '.join(missing)}.")
                self._record(stored | {"arm": job.row["arm"]})
                return
        self._waiting[job.run_id] = []
        self._ready.append(job)

    def _relabel(self, job: Job, stored: Row) -> None:
        """A finished run that now serves a renamed arm or another search is reported under that."""
        moved = stored["study"] == job.row["study"] and any(stored[key] != job.row[key] for key in _LABELS[:2])
        if moved and not self.plan.options.dry_run and (row := self.store.row(job.run_id)):
            self.store.commit(row | {key: job.row[key] for key in _LABELS})

    def upcoming(self) -> Iterator[Job]:
        """Every kind of job that may still start."""
        yield from self._ready
        for variant in (search.variant for search in self.searches if not search.finished):
            yield from (self.plan.job(variant, corner, 0) for corner in variant.corners())
