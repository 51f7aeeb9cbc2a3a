"""One variant's search: Optuna's TPE proposes, and its successive halving (ASHA) prunes.

The record of a search is the list of its proposals, `OUT/search/ID.json`, and their runs. The Optuna study is rebuilt
from those at each start, so it survives a killed driver and needs no database on shared storage.
"""

import json
import warnings
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from analysis.store.schema import ResultsError
from analysis.store.selection import front, parse_objective
from cbmcore.base.ranges import Choice, LogUniform, Range
from sweeps.engine.planning.grid import GridPoint
from sweeps.engine.planning.job import Job
from sweeps.engine.planning.plan import FIRST_SEARCH_SEED, Plan
from sweeps.engine.storage.store import Row, Store

FORMAT_VERSION = 1
_RANDOM_START = 4
optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


class Search:
    def __init__(
        self, plan: Plan, variant: GridPoint, store: Store, storage: optuna.storages.BaseStorage | None
    ) -> None:
        self.plan, self.variant, self.store = plan, variant, store
        self.id = plan.search_id(variant)
        self.seed = FIRST_SEARCH_SEED + int(self.id, 16) % 10**9
        self._file = f"search/{self.id}.json"
        self.proposals: list[dict[str, Any]] = self._read()
        self.budget = max(plan.samples, len(self.proposals))
        self.asked = 0
        self.values: dict[int, list[float]] = {}
        """The objectives of each trial that ran to the end."""
        self.open: dict[int, optuna.Trial] = {}
        start = plan.resolve(next(variant.corners()))
        fields = {f"{s.prefix}.{name}": info for s in start.sections for name, info in type(s).model_fields.items()}
        self._defaults = {key: variant.values.get(key, fields[key].default) for key in variant.space}
        self._distributions = {key: _distribution(span, start.dotted()[key]) for key, span in variant.space.items()}
        self.study = optuna.create_study(
            storage=storage,
            study_name=f"{variant.arm} {self.id[:6]}",
            directions=["maximize" if parse_objective(label)[1] > 0 else "minimize" for label in plan.objectives],
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
        )

    def _read(self) -> list[dict[str, Any]]:
        if not self.store.exists(self._file):
            return []
        try:
            stored = json.loads(self.store.read(self._file))
            if stored["format_version"] > FORMAT_VERSION:
                raise ResultsError(
                    f"{self.store}/{self._file} was written by a newer cbmsweep. Upgrade to continue it."
                )
            return stored["proposals"]
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError):
            raise ResultsError(
                f"{self.store}/{self._file} is damaged. Delete it to search anew; finished runs stay."
            ) from None

    @property
    def finished(self) -> bool:
        return self.asked == self.budget and not self.open

    def ask(self) -> Job:
        """The next trial: a stored proposal, else the defaults as far as they are in range, else a new one."""
        number = self.asked
        # Seeded by the trial, so that a resumed search doesn't draw its first points again.
        seed = (self.seed + number) % 2**32
        self.study.sampler = (
            optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_START, multivariate=True, constant_liar=True)
            if self.plan.options.sampler == "tpe"
            else optuna.samplers.RandomSampler(seed)
        )
        if number < len(self.proposals):
            self.study.enqueue_trial(self.proposals[number])
        elif number == 0:
            self.study.enqueue_trial({k: v for k, v in self._defaults.items() if _within(self.variant.space[k], v)})
        trial = self.open[number] = self.study.ask(self._distributions)
        self.asked += 1
        if number == len(self.proposals):
            # Four digits keep the command that repeats a run readable.
            exact = {key for key, span in self.variant.space.items() if isinstance(span, Choice)}
            rounded = {
                k: float(f"{v:.4g}") if isinstance(v, float) and k not in exact else v for k, v in trial.params.items()
            }
            self.proposals.append(
                {k: v if _within(self.variant.space[k], v) else trial.params[k] for k, v in rounded.items()}
            )
            if not self.plan.options.dry_run:
                self.store.write(
                    self._file,
                    json.dumps({"format_version": FORMAT_VERSION, "proposals": self.proposals}).encode(),
                )
        return self.plan.job(self.variant, self.proposals[number], self.seed, number)

    def should_prune(self, number: int, step: int, value: float) -> bool:
        with warnings.catch_warnings(action="ignore"):  # A restarted worker reports a step again.
            self.open[number].report(value, step)
        return self.open[number].should_prune()

    def tell(self, number: int, outcome: Row) -> None:
        for step, value in json.loads(outcome["rungs"] or "{}").items():
            self.should_prune(number, int(step), value)
        trial = self.open.pop(number)
        if outcome["status"] == "done":
            self.values[number] = [outcome["objective"], outcome["objective_2"]][: len(self.plan.objectives)]
            self.study.tell(trial, self.values[number])
        else:
            self.study.tell(trial, state=TrialState.PRUNED if outcome["status"] == "pruned" else TrialState.FAIL)

    def winners(self) -> list[dict[str, Any]]:
        numbers = sorted(self.values)
        return [self.proposals[numbers[i]] for i in front([self.values[n] for n in numbers], self.plan.objectives)]


def _distribution(span: Range, example: object) -> BaseDistribution:
    if isinstance(span, Choice):
        return CategoricalDistribution(span.options)
    if isinstance(example, int):
        return IntDistribution(int(span.low), int(span.high), log=isinstance(span, LogUniform))
    return FloatDistribution(span.low, span.high, log=isinstance(span, LogUniform))


def _within(span: Range, value: Any) -> bool:
    if isinstance(span, Choice):
        return value in span.options
    return isinstance(value, int | float) and span.low <= value <= span.high
