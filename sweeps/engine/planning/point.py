"""One point of an arm's grid: a config, or a space of configs to search."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cbmcore.config.ranges import Choice, Range
from cbmcore.config.train import START_FROM
from cbmcore.parents import Parent, ParentRun
from sweeps.engine.planning.arms import ArmPlan
from sweeps.engine.planning.search_function import Params, SearchFunction

_MOST_CORNERS = 2000


class Start(NamedTuple):
    """A parent, and the values that a point has if it starts from it."""

    parent: Parent
    values: dict[str, Any]


@dataclass(frozen=True, eq=False)
class GridPoint:
    """One combination of an arm's grid values. It has one config, or one search."""

    arm: ArmPlan
    values: dict[str, Any]
    """Dotted keys, `eval.*` among them. For a searched key this is the value to try first, if any."""
    space: dict[str, Range]
    """The ranges to search, if any."""
    place: dict[str, Any]
    """Its values on the grid's axes."""
    function: SearchFunction | None = None
    starts: dict[str, Start] = field(default_factory=dict)
    """By the parent's key, which is the value of `train.start_from` here. A search chooses among several."""
    whole: "GridPoint | None" = None
    """If it is one replicate's share of a point, on that replicate's own data: that point."""
    inert_axes: tuple[str, ...] = ()
    """The axes of the arm's grid that have no effect here."""
    weight: float = 1.0
    """While its parent is still to be trained, how many of the eventual points it stands for."""

    @property
    def searched_keys(self) -> list[str]:
        return [*self.space, *(self.function.keys if self.function else ())]

    @property
    def is_searched(self) -> bool:
        return bool(self.space or self.function)

    @property
    def trials(self) -> int:
        return self.arm.samples if self.is_searched else 0

    @property
    def replicates(self) -> int:
        winners = min(self.arm.arm.winners, self.trials) if self.is_searched else 1
        return winners * len(self.arm.seeds)

    def at(self, params: Params) -> dict[str, Any]:
        """Return its values with a choice of its searched keys."""
        start = self.starts.get(params.get(START_FROM, ""))
        return (start.values if start else self.values) | params

    def parent_run(self, values: dict[str, Any], seed: int | None) -> ParentRun | None:
        """Return the run that a replicate starts from or, without a seed, the one that every search trial does."""
        if not self.starts:
            return None
        parent = self.starts[values[START_FROM]].parent
        draw = values.get("data.draw")
        return parent.run_for(parent.runs[0].seed if seed is None else seed, None if draw is None else int(draw))

    def corners(self) -> Iterator[dict[str, Any]]:
        """Yield every combination of choices and both ends of each range, which is enough to find a bad value early."""
        choices = {key: span.options for key, span in self.space.items() if isinstance(span, Choice)}
        numbers = {key: (span.low, span.high) for key, span in self.space.items() if not isinstance(span, Choice)}
        proposals = self.function.corners() if self.function else [{}]
        all_chosen = (
            proposed | dict(zip(choices, options, strict=True))
            for options in itertools.product(*choices.values())
            for proposed in proposals
        )
        chosen = list(itertools.islice(all_chosen, _MOST_CORNERS))
        low, high = ({key: ends[end] for key, ends in numbers.items()} for end in (0, 1))
        yield from (self.at(low | options) for options in chosen)
        if numbers:
            yield self.at(high | chosen[0])

    def without(self, keys: Collection[str]) -> "GridPoint":
        """Return the point that neither searches these keys nor has them as axes."""
        axes = tuple(key for key in self.place if key in keys)
        function = self.function and self.function.without(keys)
        return replace(
            self,
            values=_without(self.values, axes),
            space=_without(self.space, keys),
            place=_without(self.place, axes),
            function=function if function and function.keys else None,
            starts={key: Start(parent, _without(values, axes)) for key, (parent, values) in self.starts.items()},
            whole=self.whole and self.whole.without(keys),
            inert_axes=axes,
        )

    @property
    def signature(self) -> str:
        """Equal for two points of one arm that would train the same runs."""
        return repr(sorted(self.values.items()))


def _without(values: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
