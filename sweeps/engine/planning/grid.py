"""Expanding an arm and the flags into the points of its grid."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import Any

from cbmcore.built_in import MODELS, SOURCES
from cbmcore.config.errors import UserError, unknown
from cbmcore.config.ranges import Choice, LogUniform, Uniform
from cbmcore.config.registry import is_builtin
from cbmcore.config.section import Section
from cbmcore.config.train import START_FROM
from cbmcore.data.source import DataSource
from cbmcore.data.tables.description import SUFFIXES
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.parents import Parent
from cbmcore.training.config import all_section_types, section_types, within
from sweeps.engine.planning.arms import ArmPlan
from sweeps.engine.planning.lineage import Candidates, Lineage
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.point import GridPoint, Start
from sweeps.engine.planning.search_function import SearchFunction

MOST_POINTS = 100_000
_TEST_NOISE = "data.test_noise"
_TRAINING = ("backbone.", "model.", "train.")
_NO_PARENT = Candidates((), False, 1)


def check_base(base: dict[str, Any]) -> None:
    everywhere = _keys_of(all_section_types())
    unknown_names = base.keys() - everywhere
    if unknown_names:
        raise unknown("key", min(unknown_names), everywhere)


def check_flags(options: Options, points: list[GridPoint]) -> None:
    """Refuse a key of `--set` or `--grid` that applies to no arm."""
    usable = _keys_of({section for point in points for section in section_types(point.values).values()})
    for key in sorted({*options.pinned, *options.grid} - usable):
        if key in _keys_of(all_section_types()):
            raise UserError(f"No arm of this study has the key {key}.")
        raise unknown("key", key, usable)


def lacks_needs(arm: ArmPlan) -> bool:
    given = {*arm.base, *arm.options.pinned, *arm.options.grid}
    return bool(arm.arm.needs) and given.isdisjoint(arm.arm.needs)


def _keys_of(sections: Iterable[type[Section]]) -> set[str]:
    return {key for section in sections for key in section.dotted_keys()} | set(EvalConfig.dotted_keys())


def expand(plan: ArmPlan, lineage: Lineage) -> list[GridPoint]:
    """Return an arm's grid points. An axis that its model has no key for adds none."""
    return _Expansion(plan, lineage).points()


class _Expansion:
    """One arm with the flags applied, from which its points are made."""

    def __init__(self, plan: ArmPlan, lineage: Lineage) -> None:
        arm = plan.arm
        self._plan = plan
        self._lineage = lineage
        self._pinned = _implied_by_data(plan) | plan.options.pinned
        self._ranges = {} if callable(arm.search) else arm.search
        self._function = SearchFunction.tried(arm.search, arm.name) if callable(arm.search) else None
        for key, axis in plan.grid.items():
            if not isinstance(axis, list | tuple) or not axis:
                raise UserError(f"Arm {arm.name}: the grid of {key} must be a list of values.")
        for key in self._function.keys if self._function else self._ranges:
            _check_searchable(arm.name, key)
        for key, span in self._ranges.items():
            _check_range(arm.name, key, span)
        self._axes = {key: axis for key, axis in plan.grid.items() if key not in self._pinned}
        size = math.prod(map(len, self._axes.values()))
        if size > MOST_POINTS:
            sizes = " x ".join(f"{len(axis):,} ({key})" for key, axis in self._axes.items())
            raise UserError(
                f"Arm {arm.name}: the grid has {sizes} = {size:,} points, and the limit is {MOST_POINTS:,}. Search "
                "some of its keys instead."
            )

    def points(self) -> list[GridPoint]:
        plan = self._plan
        points: dict[str, GridPoint] = {}
        for combination in itertools.product(*self._axes.values()):
            place = dict(zip(self._axes, combination, strict=True))
            address = (plan.base | plan.arm.config | place | self._pinned).get(START_FROM)
            shared_place = _among(place, plan.options.grid)
            for candidates in self._lineage.candidates(str(address), shared_place) if address else [_NO_PARENT]:
                for point in self._points_from(candidates, place):
                    first = points.setdefault(point.signature, point)
                    if _parent_ids(first) != _parent_ids(point):
                        raise UserError(
                            f"Arm {plan.name}: its grid starts from two seeds of one config. Name their arm instead."
                        )
        return list(points.values())

    def _points_from(self, candidates: Candidates, place: dict[str, Any]) -> Iterator[GridPoint]:
        """Yield the points at one place. A search chooses among the parents, and otherwise each has its own point."""
        point = self._point(candidates, place)
        if point.space.keys() - {START_FROM} or point.function or not candidates.parents:
            yield from self._by_draw(point, candidates, place)
            return
        weight = candidates.weight * candidates.winners / len(candidates.parents)
        for parent in candidates.parents:
            alone = replace(candidates, parents=(parent,), weight=weight)
            yield from self._by_draw(self._point(alone, place), alone, place)

    def _point(self, candidates: Candidates, place: dict[str, Any], draw: int | None = None) -> GridPoint:
        arm = self._plan.arm
        starts = {
            p.key: Start(p, self._values(place, p, candidates.is_of_this_study, draw)) for p in candidates.parents
        }
        values = next(iter(starts.values())).values if starts else self._values(place, None, False, draw)
        keys = _keys_of(section_types(values).values())
        self._check_keys(keys)

        fixed = place | self._pinned
        function = self._function and self._function.given(fixed)
        function = function and function.without(set(function.keys) - keys)
        declared = MODELS[values["model.name"]].search if arm.own_search else {}
        taken = {*arm.config, *(function.keys if function else ())}
        ranges = {key: span for key, span in declared.items() if key not in taken} | self._ranges
        if len(starts) > 1:
            fixed = _among(fixed, fixed.keys() - {START_FROM})
            ranges[START_FROM] = Choice(*starts)
        parents_place = candidates.parents[0].place if candidates.parents else {}
        return GridPoint(
            arm=self._plan,
            values=values,
            space=_among(ranges, keys - fixed.keys()),
            place=_among(_among(parents_place, parents_place.keys() - arm.config.keys()) | place, values),
            function=function if function and function.keys else None,
            starts=starts,
            weight=candidates.weight,
        )

    def _values(
        self, place: dict[str, Any], parent: Parent | None, is_of_this_study: bool, draw: int | None
    ) -> dict[str, Any]:
        """Return the keys that are set at one place, as far as its model and its data have them.

        A parent of this study has the same base, so what it changed of that is kept. A stored parent's settings only
        fill in what this study leaves open.
        """
        plan = self._plan
        values = plan.base
        if parent and is_of_this_study:
            values = values | parent.run_for(0, draw).inherited("data.", "eval.", *_TRAINING)
        elif parent:
            values = parent.run_for(0, draw).inherited(*_TRAINING) | values
        values = values | plan.arm.config | place | self._pinned
        if parent:
            values[START_FROM] = parent.key
        if draw is not None:
            values["data.draw"] = draw
        keys = _keys_of(section_types(values).values())
        if plan.arm.authors_training:
            model = MODELS[values["model.name"]]
            values = model.authors | model.authors_by_mode.get(values.get("train.mode", "joint"), {}) | values
        return self._with_noise_as_test_sets(_among(values, keys))

    def _with_noise_as_test_sets(self, values: dict[str, Any]) -> dict[str, Any]:
        """Turn every value of `data.test_noise` into a further test set, since none of them changes the training."""
        if _TEST_NOISE not in values or SOURCES[values["data.name"]].redefines("test_noise"):
            return values
        sources = [_source_of(values | {_TEST_NOISE: share}) for share in self._plan.values_of(_TEST_NOISE)]
        noisy = [f"noise={source.test_noise:g}" for source in sources if source.test_noise]
        test_sets = ",".join(filter(None, [_source_of(values).common("test_sets"), *noisy]))
        return _among(values, values.keys() - {_TEST_NOISE}) | {"data.test_sets": test_sets}

    def _check_keys(self, keys: set[str]) -> None:
        arm = self._plan.arm
        if not {"model.name", "data.name"}.isdisjoint([*self._axes, *self._pinned]):
            keys = keys | _keys_of(all_section_types())  # Its own keys may not apply to what the flags have chosen.
        unknown_names = {*arm.config, *arm.grid, *self._ranges} - keys
        if unknown_names:
            raise unknown(f"key in arm {arm.name}:", min(unknown_names), keys)
        if self._function and set(self._function.keys) - keys:
            error = unknown("key", min(set(self._function.keys) - keys), keys)
            raise UserError(f"{self._function.description} returns a wrong key. {error}")

    def _by_draw(self, point: GridPoint, candidates: Candidates, place: dict[str, Any]) -> Iterator[GridPoint]:
        """Split a point by replicate, where each replicate has its own data and so needs its own search.

        One search for all of them would choose its winner on rows that another replicate tests on.
        """
        arm = point.arm
        source = _source_of(point.values)
        if not source.has_draws or source.draw is not None:
            yield point
            return
        if point.is_searched and (len(arm.objectives) > 1 or arm.arm.winners > 1):
            raise UserError(
                f"Arm {arm.name}: each replicate has its own search here, so give one objective and one winner."
            )
        folds = source.common("folds")
        if folds:
            arm = replace(arm, seeds=tuple(range(folds)), other_seeds=())
        shares = {seed: replace(arm, seeds=(seed,), other_seeds=()) for seed in arm.seeds}
        for seed in arm.other_seeds:
            shares[seed] = replace(arm, seeds=(), other_seeds=(seed,), selected=False, is_optional=True)
        for seed, share in shares.items():
            if not (candidates.is_of_this_study and _lacks_draw(candidates.parents[0], seed)):
                yield replace(self._point(candidates, place, seed), arm=share, whole=point)


def _lacks_draw(parent: Parent, draw: int) -> bool:
    """Whether a trained parent has runs on other draws of the data, and none on this one."""
    first = parent.runs[0]
    return bool(first.run_id) and first.settings.get("data.draw") is not None and not parent.on_draw(draw)


def _parent_ids(point: GridPoint) -> list[str]:
    return [run.run_id for start in point.starts.values() for run in start.parent.runs]


def _implied_by_data(plan: ArmPlan) -> dict[str, Any]:
    """Return the keys that `--data` implies: a description takes the place of a study's built-in dataset."""
    data = plan.options.data
    source = SOURCES.entries.get((plan.base | plan.arm.config).get("data.name", ""))
    is_description = data is not None and data.suffix.lower() in SUFFIXES
    is_replaced = is_description and source not in (None, SOURCES["table"]) and is_builtin(source)
    return {"data.name": "table"} if is_replaced else {}


def _source_of(values: dict[str, Any]) -> DataSource:
    return SOURCES[values["data.name"]].parse(within(values, "data"))


def _among(values: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys}


def _check_searchable(arm: str, key: str) -> None:
    if key.startswith(("data.", "eval.")) or key in ("model.name", START_FROM):
        raise UserError(f"Arm {arm}: {key} can't be searched, since its results wouldn't be comparable. Use a grid.")


def _check_range(arm: str, key: str, span: object) -> None:
    numeric = (
        isinstance(span, Uniform | LogUniform) and span.low < span.high and (span.low > 0 or isinstance(span, Uniform))
    )
    if not numeric and not (isinstance(span, Choice) and span.options):
        raise UserError(
            f"Arm {arm}: {key} needs Choice(...), Uniform(low, high) or LogUniform(low, high) with low > 0."
        )
