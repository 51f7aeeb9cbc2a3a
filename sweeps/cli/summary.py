"""What a sweep says when it ends, and its exit status."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cbmcore.config.errors import some, without_credentials
from cbmcore.store.writer import Store
from sweeps.engine.display import counts_line, say, show_table
from sweeps.engine.scheduling.recorder import counts_of
from sweeps.engine.scheduling.schedule import Schedule

if TYPE_CHECKING:
    from cbmcore.store.results import StoredResults


@dataclass(frozen=True)
class SweepResult:
    """Where a finished sweep's results are, and how it ended."""

    store: Store
    study: str
    exit_status: int
    """1 if a run failed or the sweep has ended and an arm has no result. Else 0."""

    def results(self, tables: Iterable[str] | None = None) -> "StoredResults":
        """Load the study's own results, as the report reads them. They are empty if nothing has been run."""
        from cbmcore.store.reader import Reader  # Not at the top, so that a dry run doesn't wait for pandas.

        reader = Reader(tables, study=self.study)
        reader.add(self.store)
        reader.save_indexes()
        return reader.results()


def summarise(schedule: Schedule, out: str, stop_reason: str | None = None) -> SweepResult:
    from analysis.stats.summary import winners

    failed = sum(outcome.status == "failed" for outcome in schedule.outcomes)
    empty = [] if stop_reason else _arms_without_result(schedule)
    result = SweepResult(schedule.store, schedule.plan.file.name, exit_status=1 if failed or empty else 0)
    results = result.results(["metrics"])
    shown = shlex.quote(without_credentials(out))

    say(f"\n{counts_line(counts_of(schedule))}.")
    table = winners(results)
    if len(table):
        show_table(list(table.columns), table.itertuples(index=False))
    for notice in results.notices:
        say(f"Note: {notice}")
    lacking = [run.lacking_parts for run in schedule.runs.values() if run.lacking_parts]
    if lacking:
        parts = dict.fromkeys(part for missing in lacking for part in missing)
        say(
            f"Note: {len(lacking)} run(s) kept no weights, so they can't be given or brought up to date: {some(parts)}."
        )
    if empty:
        say(f"No replicate of {', '.join(empty)} finished.")
    if failed:
        say(f"{failed} run(s) failed: `cbmsweep status {shown}` gives the causes, and --retry runs them again.")
    if stop_reason:
        say(f"The sweep stopped early. {stop_reason}\nThe same command resumes it.")
    _say_the_answer(results, without_credentials(out))
    say(f"Next: cbmsweep report {shown}")
    return result


def _say_the_answer(results: "StoredResults", out: str) -> None:
    """Print the verdict of the report's first screen. A benchmark has a leaderboard in its place."""
    from analysis.stats.answer import answer_of
    from analysis.stats.scoreboard import scoreboard, setting_of
    from analysis.stats.sections import sections

    is_benchmark = any(record.protocol for record in results.records.values())
    for answer in filter(None, (answer_of(section.main) for section in ([] if is_benchmark else sections(results)))):
        say("\n".join(["", setting_of(answer.comparison), answer.verdict, ""]))
        scores = scoreboard(answer)
        show_table(list(scores.columns), scores.itertuples(index=False))
        say("\n".join([answer.comparison.selection_rule, "", *answer.sentences()]))
        command = answer.export_command(out)
        if command:
            say(f"To export it: {command}")


def _arms_without_result(schedule: Schedule) -> list[str]:
    """Return the arms that have a grid point or a search without a finished replicate."""
    finished = set()
    for run_id, run in schedule.runs.items():
        if run_id in schedule.stored and schedule.stored[run_id].status == "done":
            finished |= {(arm, job.labels.search_id) for arm, job in run.uses.items() if not job.is_trial}
    plan = schedule.plan
    planned = {(point.arm.name, plan.search_id(point) if point.is_searched else None) for point in plan.selected_points}
    with_points = {arm for arm, _ in planned}
    planned |= {(arm.name, None) for arm in plan.arms if arm.selected and arm.name not in with_points}
    return sorted({arm for arm, _ in planned - finished})
