"""What a sweep prints: its plan, one progress display, and its winners."""

import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

if TYPE_CHECKING:
    from sweeps.engine.planning.plan import Plan
    from sweeps.engine.scheduling.schedule import Schedule

# Names come from users' files, so nothing is read as markup.
console = Console(markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    console.print(text, soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(str, row))
    (console if console.is_terminal else Console(markup=False, highlight=False, emoji=False, width=170)).print(table)


def show_plan(plan: "Plan") -> None:
    rows = []
    for arm in dict.fromkeys(variant.arm for variant in plan.variants):
        variants = [variant for variant in plan.variants if variant.arm == arm]
        trials = plan.samples * sum(bool(variant.space) for variant in variants)
        grid = f"{len(variants)} x ({', '.join(variants[0].point)})" if variants[0].point else ""
        rows.append((arm, trials, len(variants) * len(plan.seeds), grid, ", ".join(variants[0].space)))
    show_table(["arm", "trials", "replicates", "grid", "searched"], rows)
    say(
        f"{sum(row[1] + row[2] for row in rows)} runs in all. Objective, on validation: "
        f"{' and '.join(plan.objectives)}."
    )


def counts_line(counts: dict[str, int]) -> str:
    return ", ".join(f"{n} {status}" for status, n in counts.items() if n or status not in ("pruned", "diverged"))


class Progress:
    """A live bar on a terminal. In a log, a line for each run that ends."""

    def __init__(self, schedule: "Schedule") -> None:
        self._schedule, self._started, self._already = schedule, time.monotonic(), len(schedule.outcomes)
        self._shares: dict[str, float] = {}
        self.live = Live(console=console, transient=True, refresh_per_second=2)

    def _eta(self) -> str:
        ended = len(self._schedule.outcomes) + sum(self._shares.values())
        if ended - self._already < 0.01:
            return "ETA unknown"
        pace = (time.monotonic() - self._started) / (ended - self._already)
        return f"ETA {timedelta(seconds=round(pace * (self._schedule.total - ended)))}"

    def epoch(self, run_id: str, message: dict[str, Any]) -> None:
        self._shares[run_id] = message["epoch"] / message["epochs"]
        self.changed(None)

    def changed(self, outcome: dict[str, Any] | None) -> None:
        schedule = self._schedule
        if outcome:
            self._shares.pop(outcome["run_id"], None)
            if outcome["error"] or not console.is_terminal:
                detail = (outcome["error"] or "").partition("\n")[0] or (
                    f"{outcome['objective']:.4f}" if outcome["objective"] else ""
                )
                place = f"[{len(schedule.outcomes)}/{schedule.total}, {self._eta()}]"
                say(f"{place} {outcome['arm']} {outcome['run_id']} {outcome['status']} {detail}")
        if console.is_terminal:
            running = [
                f"  {job.row['arm']} ({job.row['role']}) {self._shares.get(i, 0):.0%}"
                for i, job in schedule.running.items()
            ]
            bar = ProgressBar(schedule.total, len(schedule.outcomes), width=50)
            self.live.update(Group(bar, "", f"{counts_line(schedule.counts())}. {self._eta()}", *running[:8]))
