"""Expanding an arm and the flags into the points of its grid."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from cbmcore.built_in import MODELS, SOURCES
from cbmcore.config.errors import UserError, unknown
from cbmcore.config.ranges import Choice, LogUniform, Range, Uniform
from cbmcore.config.registry import is_builtin
from cbmcore.config.section import Section
from cbmcore.data.source import DataSource
from cbmcore.data.tables.description import SUFFIXES
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.training.config import all_section_types, section_types, within
from sweeps.engine.planning.arms import ArmPlan
from sweeps.engine.planning.options import Options, as_text

TEST_NOISE = "data.test_noise"
MOST_POINTS = 100_000
_MOST_CORNERS = 2000


@dataclass(frozen=True, eq=False)
class GridPoint:
    """One combination of an arm's grid values. It has one config, or one search."""

    arm: ArmPlan
    values: dict[str, Any]
    """Dotted keys, `eval.*` among them. For a searched key this is the value to try first, if any."""
    space: dict[str, Range]
    """The keys to search, if any."""
    place: dict[str, Any]
    """Its values on the grid's axes."""
    is_drawn: bool = False
    """Whether it is one replicate's share of a point, on that replicate's own data."""

    def corners(self) -> Iterator[dict[str, Any]]:
        """Yield every combination of choices and both ends of each range, which is enough to find a bad value early."""
        choices = {key: span.options for key, span in self.space.items() if isinstance(span, Choice)}
        numbers = {key: (span.low, span.high) for key, span in self.space.items() if not isinstance(span, Choice)}
        chosen = [
            dict(zip(choices, options, strict=True))
            for options in itertools.islice(itertools.product(*choices.values()), _MOST_CORNERS)
        ]
        low, high = ({key: ends[end] for key, ends in numbers.items()} for end in (0, 1))
        yield from (self.values | low | options for options in chosen)
        if numbers:
            yield self.values | high | chosen[0]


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


def expand(plan: ArmPlan) -> list[GridPoint]:
    """Return an arm's grid points. An axis that its model has no key for adds none."""
    arm = plan.arm
    pinned = _implied_by_data(plan) | plan.options.pinned
    grid = arm.grid | plan.options.grid
    for key, axis in grid.items():
        if not isinstance(axis, list | tuple) or not axis:
            raise UserError(f"Arm {arm.name}: the grid of {key} must be a list of values.")
    for key, span in arm.search.items():
        _check_range(arm.name, key, span)
    axes = {key: axis for key, axis in grid.items() if key not in pinned}
    size = math.prod(map(len, axes.values()))
    if size > MOST_POINTS:
        sizes = " x ".join(f"{len(axis):,} ({key})" for key, axis in axes.items())
        raise UserError(
            f"Arm {arm.name}: the grid has {sizes} = {size:,} points, and the limit is {MOST_POINTS:,}. Search some "
            "of its keys instead."
        )
    is_redirected = not {"model.name", "data.name"}.isdisjoint([*axes, *pinned])  # Its own keys may then not apply.

    points: dict[str, GridPoint] = {}
    for combination in itertools.product(*axes.values()):
        place = dict(zip(axes, combination, strict=True))
        values = plan.base | arm.config | place | pinned
        keys = _keys_of(section_types(values).values())
        unknown_names = {*arm.config, *arm.grid, *arm.search} - keys
        if unknown_names and not is_redirected:
            raise unknown(f"key in arm {arm.name}:", min(unknown_names), keys)

        model = MODELS[values["model.name"]]
        if arm.authors_training:
            values = model.authors | model.authors_by_mode.get(values.get("train.mode", "joint"), {}) | values
        declared = {key: span for key, span in model.search.items() if key not in arm.config} if arm.own_search else {}
        open_keys = keys - {*place, *pinned}
        if TEST_NOISE in values and as_text(values[TEST_NOISE]) in ("0", "0.0"):  # One spelling, as its twins have.
            values[TEST_NOISE] = 0
        point = GridPoint(plan, _among(values, keys), _among(declared | arm.search, open_keys), _among(place, keys))
        for twin in (*_clean_twin(point), point):
            points.setdefault(repr(sorted(twin.values.items())), twin)
    return [share for point in points.values() for share in _by_draw(point)]


def _implied_by_data(plan: ArmPlan) -> dict[str, Any]:
    """Return the keys that `--data` implies: a description takes the place of a study's built-in dataset."""
    data = plan.options.data
    source = SOURCES.entries.get((plan.base | plan.arm.config).get("data.name", ""))
    is_description = data is not None and data.suffix.lower() in SUFFIXES
    is_replaced = is_description and source not in (None, SOURCES["table"]) and is_builtin(source)
    return {"data.name": "table"} if is_replaced else {}


def _source_of(values: dict[str, Any]) -> DataSource:
    return SOURCES[values["data.name"]].parse(within(values, "data"))


def replicate_count(points: list[GridPoint]) -> int:
    """Count the replicates of points that share a search.

    Each level of test noise has its own, though one is trained.
    """
    return len(points[0].arm.seeds) * len({point.values.get(TEST_NOISE) or 0 for point in points})


def without_test_noise(values: dict[str, Any]) -> dict[str, Any] | None:
    """Return the config that is trained for one with noisy test images, or None if it has no noise."""
    if TEST_NOISE not in values or not _source_of(values).common("test_noise"):
        return None
    return values | {TEST_NOISE: 0}


def _clean_twin(point: GridPoint) -> list[GridPoint]:
    clean = without_test_noise(point.values)
    return [] if clean is None else [replace(point, values=clean, place=point.place | {TEST_NOISE: 0})]


def _by_draw(point: GridPoint) -> list[GridPoint]:
    """Split a point by replicate, where each replicate has its own data and so needs its own search.

    One search for all of them would choose its winner on rows that another replicate tests on.
    """
    arm = point.arm
    source = _source_of(point.values)
    if not source.has_draws or source.draw is not None:
        return [point]
    if point.space and len(arm.objectives) > 1:
        raise UserError(f"Arm {arm.name}: each replicate has its own search here, so give one objective, not two.")
    folds = source.common("folds")
    if folds:
        arm = replace(arm, seeds=tuple(range(folds)), other_seeds=())
    shares = {seed: replace(arm, seeds=(seed,), other_seeds=()) for seed in arm.seeds}
    for seed in arm.other_seeds:
        shares[seed] = replace(arm, seeds=(), other_seeds=(seed,), selected=False, is_optional=True)
    return [
        GridPoint(share, point.values | {"data.draw": seed}, point.space, point.place, True)
        for seed, share in shares.items()
    ]


def _among(values: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys}


def _check_range(arm: str, key: str, span: object) -> None:
    if key.startswith(("data.", "eval.")) or key == "model.name":
        raise UserError(f"Arm {arm}: {key} can't be searched, since its results wouldn't be comparable. Use a grid.")
    numeric = (
        isinstance(span, Uniform | LogUniform) and span.low < span.high and (span.low > 0 or isinstance(span, Uniform))
    )
    if not numeric and not (isinstance(span, Choice) and span.options):
        raise UserError(
            f"Arm {arm}: {key} needs Choice(...), Uniform(low, high) or LogUniform(low, high) with low > 0."
        )
