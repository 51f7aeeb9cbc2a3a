"""How each arm takes part in a sweep.

`--arm` and `--seeds` narrow what is run now, and erase nothing. An arm that is left out keeps the flags with which it
was last run, and is planned again with those against the study's present code. So its runs stay in the report exactly
as long as they are still what the study describes.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from analysis.store.record import ArmRecord, StudyRecord
from analysis.store.selection import Objective
from cbmcore.base.errors import UserError, unknown
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.parts import parse_objectives
from sweeps.engine.planning.study import Arm

_REMEMBERED = ("seeds", "first_seed", "samples", "pinned", "grid", "objective", "sampler", "prune")


@dataclass(frozen=True, eq=False)
class ArmPlan:
    arm: Arm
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
    def data_path(self) -> str | None:
        if self.options.data is None:
            return None
        arm: Any = self.arm  # Its preset is picked.
        return str(self.options.data.absolute() / (arm.config["data.name"] if arm.task else ""))

    def flags(self) -> dict[str, Any]:
        data = self.options.data and str(self.options.data.absolute())
        return {name: getattr(self.options, name) for name in _REMEMBERED} | {"data": data}


def check_arms(study: Any, options: Options) -> None:
    names = [arm.name for arm in study.arms]
    if not names or len(set(names)) < len(names):
        raise UserError(f"A study needs arms with different names. It has: {', '.join(names) or 'none'}.")
    valid = list(dict.fromkeys(name for arm in study.arms for name in _names_of(arm)))
    for name in options.arms:
        if name not in valid:
            raise unknown("arm", name, valid)


def _names_of(arm: Any) -> list[str]:
    """In a benchmark, `--arm` also takes a task or a model."""
    return [arm.task, arm.config["model.name"], arm.name] if arm.task else [arm.name]


def is_selected(arm: Arm, options: Options) -> bool:
    return not options.arms or not set(options.arms).isdisjoint(_names_of(arm))


def options_to_try(arm: Arm, options: Options, record: StudyRecord | None) -> list[Options]:
    """An arm that is left out takes today's `--data`, or else its own, in case the arms read different datasets."""
    earlier = record.arms.get(arm.name) if record else None
    if is_selected(arm, options) or earlier is None:
        return [options]
    remembered = replace(options, **{name: earlier.flags[name] for name in _REMEMBERED})
    own_data = Path(earlier.flags["data"]) if earlier.flags["data"] else None
    return [remembered, replace(remembered, data=own_data)]


def plan_arm(study: Any, arm: Arm, options: Options, earlier: ArmRecord | None) -> ArmPlan:
    """`study` has its preset picked."""
    selected = is_selected(arm, options)
    seeds = tuple(range(options.first_seed, options.first_seed + (options.seeds or study.seeds)))
    flagged, others = [], set()
    if options.seeds or options.first_seed:
        flagged = sorted({*seeds, *(earlier.seeds if earlier else [])})
        others = {*flagged, *range(study.seeds)} - set(seeds)
    is_optional = not selected and earlier is None
    if is_optional:
        seeds, others = (), {*seeds, *others}
    return ArmPlan(
        arm=arm,
        options=options,
        selected=selected,
        is_optional=is_optional,
        seeds=seeds,
        other_seeds=tuple(sorted(others)),
        seeds_to_record=flagged,
        samples=options.samples or study.samples,
        objectives=parse_objectives(options.objective or study.objective),
    )
