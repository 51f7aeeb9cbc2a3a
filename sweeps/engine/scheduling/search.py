"""One grid point's search: Optuna's TPE proposes, and its successive halving (ASHA) prunes.

The record of a search is the list of its proposals, `OUT/search/ID.json`, and their runs. The Optuna study is rebuilt
from those at each start, so it survives a killed driver and needs no database on shared storage.
"""

import json
import random
from collections.abc import Sequence
from itertools import islice, product
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from cbmcore.config.errors import ResultsError
from cbmcore.config.ranges import Choice, LogUniform, Range
from cbmcore.store.runs import StoredRun
from cbmcore.store.selection import front
from cbmcore.store.writer import Store
from sweeps.engine.execution.messages import Rung
from sweeps.engine.planning.plan import FIRST_SEARCH_SEED, Plan
from sweeps.engine.planning.point import GridPoint
from sweeps.engine.planning.quiet_optuna import quietly
from sweeps.engine.planning.search_function import Params

FORMAT_VERSION = 2
_RANDOM_START = 4
_MOST_LISTED = 10_000


def search_file(search_id: str) -> str:
    return f"search/{search_id}.json"


class Search:
    """One search: its proposals, their results, and the Optuna study that makes the next."""

    @quietly()
    def __init__(self, plan: Plan, point: GridPoint, store: Store) -> None:
        self.point = point
        self._store = store
        self._configs = plan.configs
        self._is_dry = plan.options.dry_run or plan.options.debug
        self.points = [point]
        """Every grid point that this search serves."""
        self.id = plan.search_id(point)
        self.seed = FIRST_SEARCH_SEED + int(self.id, 16) % 10**9
        self.budget = point.arm.samples
        """It grows by one for each trial that fails through no fault of its config, to at most twice its size."""
        self.proposals: list[Params] = []
        """Each trial's config keys."""
        self._parameters: list[Params] = []
        """What Optuna chose for each trial. A search function gives those its own names, and some have no effect."""
        self._read()
        self.asked = 0
        self.values: dict[int, list[float]] = {}
        """The objectives of each trial that ran to the end."""
        self.open: dict[int, optuna.Trial] = {}

        start = plan.configs.setup(next(point.corners()), point.arm.data_path).config
        fields = {f"{s.prefix}.{name}": info for s in start.sections for name, info in type(s).model_fields.items()}
        self._defaults = {key: point.values.get(key, fields[key].default) for key in point.space}
        self._distributions = {key: _distribution(span, start.dotted()[key]) for key, span in point.space.items()}
        self.study = optuna.create_study(
            directions=["maximize" if objective.sign > 0 else "minimize" for objective in point.arm.objectives],
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
        )

    def _read(self) -> None:
        name = search_file(self.id)
        if not self._store.exists(name):
            return
        try:
            stored = json.loads(self._store.read(name))
            version = stored["format_version"]
            proposals = stored["proposals"]
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError):
            raise ResultsError(
                f"{self._store}/{name} is damaged. Move it away to search anew; finished runs stay."
            ) from None
        if version > FORMAT_VERSION:
            raise ResultsError(f"{self._store}/{name} was written by a newer cbmsweep. Upgrade to continue it.")
        self.proposals = proposals
        self._parameters = stored["parameters"] if version >= 2 else list(proposals)

    @property
    def is_selected(self) -> bool:
        return self.point.arm.selected

    @property
    def most_at_once(self) -> int:
        """How many trials may be open without loss: those that are random anyway, and then an eighth of the budget."""
        if self.point.arm.options.sampler == "random":
            return self.budget
        return max(_RANDOM_START - self.asked + len(self.open), self.budget // 8, 2)

    @property
    def finished(self) -> bool:
        return self.asked == self.budget and not self.open

    @quietly()
    def ask(self) -> tuple[int, Params]:
        """Return the next trial: a stored proposal, else the defaults as far as they are in range, else a new
        proposal.

        No option of a choice is repeated while another is untried, and neither is a whole config.
        """
        number = self.asked
        self.study.sampler = self._sampler(number)
        if number < len(self.proposals):
            self.study.enqueue_trial(self._parameters[number])
        elif number == 0:
            self.study.enqueue_trial(self._defaults_in_range())
        elif self._untried_options(number):
            self.study.enqueue_trial(self._untried_options(number))
        self.open[number] = self.study.ask(self._distributions)
        is_new = number == len(self.proposals)
        other = self._instead_of(self.open[number].params, number) if is_new else None
        if other:
            self.study.tell(self.open[number], state=TrialState.FAIL)
            self.study.enqueue_trial(other)
            self.open[number] = self.study.ask(self._distributions)
        self.asked += 1
        trial = self.open[number]
        # The function is called for a stored proposal too, since Optuna learns its ranges only from the calls.
        proposed = self.point.function.propose(trial) if self.point.function else {}
        if is_new:
            in_ranges = {key: _rounded(span, trial.params[key]) for key, span in self.point.space.items()}
            self._parameters.append(trial.params | in_ranges)
            self.proposals.append(self._configs.with_effect(self.point, in_ranges | proposed))
            self._write()
        return number, self.proposals[number]

    def _write(self) -> None:
        if not self._is_dry:
            record = {"format_version": FORMAT_VERSION, "proposals": self.proposals, "parameters": self._parameters}
            self._store.write(search_file(self.id), json.dumps(record).encode())

    def _defaults_in_range(self) -> Params:
        return {key: value for key, value in self._defaults.items() if _within(self.point.space[key], value)}

    def _untried_options(self, number: int) -> Params:
        """Pick an untried option for each `Choice` that still has one."""
        draws = random.Random(self.seed + number)
        fixed = {}
        at_defaults = False
        for key, span in self.point.space.items():
            tried = [parameters[key] for parameters in self._parameters]
            untried = [option for option in span.options if option not in tried] if isinstance(span, Choice) else []
            if untried:
                fixed[key] = draws.choice(untried)
                at_defaults |= isinstance(span, Choice) and span.at_defaults
        return self._defaults_in_range() | fixed if at_defaults else fixed

    def _instead_of(self, params: Params, number: int) -> Params | None:
        """Return the nearest untried config if this one was tried already and the space is finite, and otherwise
        None.
        """
        values = [_values_of(distribution) for distribution in self._distributions.values()]
        if params not in self._parameters or not all(values) or self.point.function:
            return None
        configs = (dict(zip(self._distributions, config, strict=True)) for config in product(*values))
        untried = [
            config for config in islice(configs, len(self.proposals) + _MOST_LISTED) if config not in self._parameters
        ]
        random.Random(self.seed + number).shuffle(untried)
        return min(untried, key=lambda config: sum(config[key] != params[key] for key in params), default=None)

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        """Make a sampler that is seeded by the trial, so that a resumed search doesn't draw its first points again."""
        seed = (self.seed + number) % 2**32
        function = self.point.function
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
        if self.point.arm.options.sampler == "tpe":
            sampler = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=_RANDOM_START, multivariate=True, group=bool(function), constant_liar=True
            )
        return optuna.samplers.PartialFixedSampler(function.fixed, sampler) if function and function.fixed else sampler

    @quietly()
    def should_prune(self, number: int, rung: Rung) -> bool:
        self.open[number].report(rung.objective, rung.step)
        return self.open[number].should_prune()

    @quietly()
    def tell(self, number: int, run: StoredRun) -> None:
        for step, value in run.rungs.items():
            self.should_prune(number, Rung(step, value))
        trial = self.open.pop(number)
        if run.is_infrastructure_failure and self.budget < 2 * self.point.arm.samples:
            self.budget += 1
        if run.status == "done":
            self.values[number] = [value for value in run.objectives if value is not None]
            self.study.tell(trial, self.values[number])
        else:
            self.study.tell(trial, state=TrialState.PRUNED if run.status == "pruned" else TrialState.FAIL)

    def winners(self) -> list[Params]:
        """Return the best configs, the best first. With two objectives, that is at least the whole Pareto front."""
        numbers = sorted(self.values)
        winners: list[Params] = []
        while numbers and len(winners) < self.point.arm.arm.winners:
            best = front([self.values[number] for number in numbers], self.point.arm.objectives)
            winners += [self.proposals[numbers[place]] for place in best]
            numbers = [number for number in numbers if self.proposals[number] not in winners]
        return winners


def _rounded(span: Range, value: Any) -> Any:
    """Round a proposal to four digits, which keeps the command that repeats a run readable."""
    if isinstance(span, Choice) or not isinstance(value, float):
        return value
    rounded = float(f"{value:.4g}")
    return rounded if _within(span, rounded) else value


def _distribution(span: Range, example: object) -> BaseDistribution:
    if isinstance(span, Choice):
        return CategoricalDistribution(span.options)
    if isinstance(example, int):
        return IntDistribution(int(span.low), int(span.high), log=isinstance(span, LogUniform))
    return FloatDistribution(span.low, span.high, log=isinstance(span, LogUniform))


def _values_of(distribution: BaseDistribution) -> Sequence[Any]:
    """List a distribution's values. A continuous range has none."""
    if isinstance(distribution, IntDistribution):
        return range(distribution.low, distribution.high + 1)[:_MOST_LISTED]
    return distribution.choices if isinstance(distribution, CategoricalDistribution) else ()


def _within(span: Range, value: Any) -> bool:
    if isinstance(span, Choice):
        return value in span.options
    return isinstance(value, int | float) and span.low <= value <= span.high
