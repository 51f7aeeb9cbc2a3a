"""How each arm takes part in a sweep.

`--arm` and `--seeds` narrow what is run now, and erase nothing. An arm that is left out keeps the flags with which it
was last run, and is planned again with those against the study's present code. So its runs stay in the report exactly
as long as they are still what the study describes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cbmcore.config.errors import UserError, unknown
from cbmcore.store.record import ArmRecord
from cbmcore.store.selection import Objective
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.parts import parse_objectives
from sweeps.engine.planning.study import Arm


@dataclass(frozen=True, eq=False)
class ArmPlan:
    """One arm, with the options and the seeds that it is planned with."""

    arm: Any
    """An `Arm` whose preset is picked."""
    base: dict[str, Any]
    """The study's, at that preset."""
    options: Options
    selected: bool
    """Whether it is run now."""
    is_optional: bool
    """It has never been run and isn't now, so it is listed only as far as the store has its runs."""
    seeds: tuple[int, ...]
    other_seeds: tuple[int, ...]
    """Replicates that aren't run now, but that count if they are finished."""
    seeds_to_record: list[int]
    samples: int
    objectives: list[Objective]

    @property
    def name(self) -> str:
        return self.arm.name

    @property
    def grid(self) -> dict[str, Any]:
        return self.arm.grid | self.options.grid

    def values_of(self, key: str) -> list[Any]:
        """Return the values that the flags, the arm or the study give a key: one, those of a grid, or none."""
        given = self.base | self.arm.config | self.options.pinned
        if key not in self.options.pinned and isinstance(self.grid.get(key), list | tuple):
            return list(self.grid[key])
        return [given[key]] if key in given else []

    @property
    def data_path(self) -> str | None:
        if self.options.data is None:
            return None
        folder = self.options.data.absolute()
        return str(folder / (self.arm.data or self.arm.config["data.name"]) if self.arm.task else folder)

    @property
    def lacks_data(self) -> bool:
        return bool(self.arm.data) and not (self.data_path and Path(self.data_path).exists())


def check_arms(study: Any, options: Options) -> None:
    names = [arm.name for arm in study.arms]
    if not names or len(set(names)) < len(names):
        raise UserError(f"A study needs arms with different names. It has: {', '.join(names) or 'none'}.")
    for arm in study.arms:
        if not isinstance(arm.winners, int) or arm.winners < 1:
            raise UserError(f"Arm {arm.name}: winners must be a whole number of 1 or more.")
    valid = list(dict.fromkeys(name for arm in study.arms for name in _names_of(arm)))
    for name in options.arms:
        if name not in valid:
            raise unknown("arm", name, valid)


def _names_of(arm: Any) -> list[str]:
    """Return the names by which `--arm` selects an arm. In a benchmark, its task and its model do too."""
    return [arm.task, arm.config["model.name"], arm.name] if arm.task else [arm.name]


def is_selected(arm: Arm, options: Options) -> bool:
    return not options.arms or not set(options.arms).isdisjoint(_names_of(arm))


def options_to_try(options: Options, earlier: ArmRecord | None) -> list[Options]:
    """Return the options to plan an unselected arm with: today's `--data` first, and then the data that it had."""
    flags = dict(earlier.flags if earlier else {})
    data = flags.pop("data", None)
    if data:
        return [options.changed(**flags), options.changed(**flags, data=Path(data))]
    return [options.changed(**flags), options.changed(**flags, data=None)] if flags else [options]


def plan_arm(study: Any, arm: Any, options: Options, earlier: ArmRecord | None, objective: str) -> ArmPlan:
    """Settle an arm's seeds, budget and objectives.

    `objective` applies if neither the study nor the options name one.
    """
    selected = is_selected(arm, options)
    seeds = tuple(range(options.first_seed, options.first_seed + (options.seeds or study.seeds)))
    flagged = []
    others = set()
    if options.seeds or options.first_seed:
        flagged = sorted({*seeds, *(earlier.seeds if earlier else [])})
        others = {*flagged, *range(study.seeds)} - set(seeds)
    is_optional = not selected and earlier is None
    if is_optional:
        others = {*seeds, *others}
        seeds = ()
    return ArmPlan(
        arm=arm,
        base=study.base,
        options=options,
        selected=selected,
        is_optional=is_optional,
        seeds=seeds,
        other_seeds=tuple(sorted(others)),
        seeds_to_record=flagged,
        samples=options.samples or arm.samples or study.samples,
        objectives=parse_objectives(options.objective or arm.objective or study.objective or objective),
    )
