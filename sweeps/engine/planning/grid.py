"""Expanding a study and the command line's flags into variants: one per arm and grid point."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cbmcore.base.errors import UserError, unknown
from cbmcore.base.ranges import Choice, LogUniform, Range, Uniform
from cbmcore.base.section import Section
from cbmcore.built_in import MODELS
from cbmcore.evaluation.evaluator import EvalConfig
from cbmcore.training.config import all_section_types, section_types
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.study import Arm, Study, pick

_MOST_CORNERS = 2000


@dataclass(frozen=True)
class GridPoint:
    arm: str
    values: dict[str, Any]
    """Dotted keys, `eval.*` among them. For a searched key this is the value to try first, if any."""
    space: dict[str, Range]
    point: dict[str, Any]
    """Its place on the arm's grid."""

    def corners(self) -> Iterator[dict[str, Any]]:
        """Every combination of choices, and both ends of each range: enough to find a bad value before anything
        starts."""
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


def expand(study: Study, preset: str, options: Options) -> tuple[list[GridPoint], list[str]]:
    """The variants, and a note on each arm that was left out."""
    arms, base = pick(study.arms, preset), pick(study.base, preset)
    names = [arm.name for arm in arms]
    if not names or len(set(names)) < len(names):
        raise UserError(f"A study needs arms with different names. It has: {', '.join(names) or 'none'}.")
    for name in options.arms:
        if name not in names:
            raise unknown("arm", name, names)
    if both := sorted(options.pinned.keys() & options.grid.keys()):
        raise UserError(f"{both[0]} is in both --set and --grid. Use one of them.")
    everywhere = _keys_of(all_section_types())
    for key in sorted(base.keys() - everywhere):
        raise unknown("key", key, everywhere)

    variants, notes, usable = [], [], set()
    for arm in arms:
        if options.arms and arm.name not in options.arms:
            continue
        if arm.needs and not set(arm.needs) & {*base, *options.pinned, *options.grid}:
            notes.append(f"The arm {arm.name} is left out: it needs --set {' or '.join(arm.needs)}.")
            continue
        for variant, keys in _expand_arm(arm, base, preset, options):
            usable |= keys
            if variant not in variants:
                variants.append(variant)
    if not variants:
        raise UserError(" ".join(notes))
    for key in sorted({*options.pinned, *options.grid} - usable):
        raise (
            UserError(f"No arm of this study has the key {key}.") if key in everywhere else unknown("key", key, usable)
        )
    return variants, notes


def _keys_of(sections: Iterable[type[Section]]) -> set[str]:
    return {key for section in sections for key in section.dotted_keys()} | set(EvalConfig.dotted_keys())


def _expand_arm(arm: Arm, base: dict[str, Any], preset: str, options: Options) -> Iterator[tuple[GridPoint, set[str]]]:
    own, grid, search = (pick(keys, preset) for keys in (arm.config, arm.grid, arm.search))
    for key, axis in grid.items():
        if not isinstance(axis, list | tuple) or not axis:
            raise UserError(f"Arm {arm.name}: the grid of {key} must be a list of values.")
    for key, span in search.items():
        _check_range(arm.name, key, span)
    axes = {key: axis for key, axis in (grid | options.grid).items() if key not in options.pinned}
    renamed = {"model.name", "data.name"} & {*axes, *options.pinned}
    for combination in itertools.product(*axes.values()):
        point = dict(zip(axes, combination, strict=True))
        values = base | own | point | options.pinned
        keys = _keys_of(section_types(values).values())
        for key in [] if renamed else sorted({*own, *grid, *search} - keys):
            raise unknown(f"key in arm {arm.name}:", key, keys)
        model = MODELS[values["model.name"]]
        if pick(arm.authors_training, preset):
            values = model.authors | values
        declared = (
            {key: span for key, span in model.search.items() if key not in own} if pick(arm.own_search, preset) else {}
        )
        space = {key: span for key, span in (declared | search).items() if key in keys - {*point, *options.pinned}}
        values, point = ({key: value for key, value in part.items() if key in keys} for part in (values, point))
        yield GridPoint(arm.name, values, space, point), keys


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
