"""The parents that a study's arms start from: stored runs, or earlier arms of the same study."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError, unknown
from cbmcore.config.train import START_FROM
from cbmcore.parents import Parent, ParentRun, find_parents
from cbmcore.store.folder import Folder
from sweeps.engine.planning.arms import ArmPlan
from sweeps.engine.planning.options import as_text
from sweeps.engine.planning.point import GridPoint

_MOST_PREVIEWS = 50


@dataclass(frozen=True)
class Candidates:
    """The configs that one grid point of a parent arm reports: one, or a search's several winners."""

    parents: tuple[Parent, ...]
    is_of_this_study: bool
    winners: int
    """How many there are or, for a preview, how many there will be."""
    weight: float = 1.0
    """For a preview, how many of the parent's points it stands for."""


class Lineage:
    """Finds what a value of `train.start_from` names.

    An arm of this study is previewed by the corners of its search until it has been trained. That is enough to check
    and to time its children before any work starts.
    """

    def __init__(self, arm_names: list[str], out: str) -> None:
        self.arm_names = arm_names
        self._out = out
        self._of_arms: dict[str, list[Candidates]] = {}
        self._stored = cache(self._find_stored)
        self.has_parent_arms = False

    def add_arms(self, names: list[str]) -> None:
        """Know also the arms that the study has at another preset."""
        self.arm_names = list(dict.fromkeys([*self.arm_names, *names]))

    def parent_arms(self, arm: ArmPlan) -> list[str]:
        """Return the arms of this study that an arm starts from."""
        names = [name for name in map(self._arm_named, arm.values_of(START_FROM)) if name]
        earlier = self.arm_names[: self.arm_names.index(arm.name)]
        for name in names:
            if name not in earlier:
                raise UserError(f"The arm {arm.name} starts from {name}, which must come before it in the study.")
        self.has_parent_arms |= bool(names)
        return names

    def _arm_named(self, address: object) -> str | None:
        name = str(address).removeprefix("#")
        return name if name in self.arm_names else None

    def preview(self, name: str, points: Iterable[GridPoint]) -> None:
        """Let the corners of an arm's points stand for the configs that it will report."""
        self._of_arms[name] = []
        for point in {point.whole or point: point for point in points}.values():
            corners = list(islice(point.corners(), _MOST_PREVIEWS))
            winners = min(point.arm.arm.winners, point.trials) or 1
            for corner in corners:
                run = ParentRun(self._out, "", 0, corner)
                parent = Parent(digest("preview", repr(corner)), f"#{name}", (run,), point.place)
                self._of_arms[name].append(Candidates((parent,), True, winners, point.weight / len(corners)))

    def trained(self, name: str, parents: list[Parent]) -> None:
        self._of_arms[name] = _by_place(parents, is_of_this_study=True)

    def candidates(self, address: str, shared_place: dict[str, Any]) -> list[Candidates]:
        """Return what an address names. `shared_place` has the child's values on the axes that every arm has."""
        name = self._arm_named(address)
        if name is None:
            return self._stored(address)

        def agrees(place: dict[str, Any]) -> bool:
            return all(as_text(place[key]) == as_text(shared_place[key]) for key in place.keys() & shared_place)

        return [found for found in self._of_arms[name] if agrees(found.parents[0].place)]

    def _find_stored(self, address: str) -> list[Candidates]:
        location, _, name = address.rpartition("#")
        if not location:
            run_ids = Folder(self._out).run_ids() if self._out else []
            if not name or not any(run_id.startswith(name) for run_id in run_ids):
                error = unknown("arm to start from:", name, self.arm_names)
                raise UserError(f"{error} A stored run is named by {START_FROM}=RESULTS#ARM or RESULTS#RUN_ID.")
        return _by_place(find_parents(f"{location or self._out}#{name}"), is_of_this_study=False)


def _by_place(parents: list[Parent], is_of_this_study: bool) -> list[Candidates]:
    groups: dict[str, list[Parent]] = defaultdict(list)
    for parent in parents:
        groups[repr(parent.place)].append(parent)
    return [Candidates(tuple(group), is_of_this_study, len(group)) for group in groups.values()]
