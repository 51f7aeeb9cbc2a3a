"""`run --debug`: one run of a study in this process, where a breakpoint works and an error shows its traceback."""

from dataclasses import replace
from tempfile import TemporaryDirectory

from sweeps.engine.display import say
from sweeps.engine.execution.messages import EpochReport
from sweeps.engine.execution.worker import execute
from sweeps.engine.planning.job import Job
from sweeps.engine.scheduling.schedule import Schedule


def debug_one_run(schedule: Schedule) -> bool:
    """Train and evaluate one run from its start, in a temporary store. Return whether it went well."""
    job = _job_to_debug(schedule)
    say(f"Debugging the {job.labels.role} run {job.run_id} of {job.labels.arm}, in this process. Nothing is stored.")

    def show(epoch: EpochReport) -> bool:
        say(str(epoch))
        return False

    with TemporaryDirectory(prefix="cbmsweep-debug-") as scratch:
        outcome = execute(replace(job, out=scratch, prunable=False).dispatched(report_seconds=0), show)
    say(f"The run is {outcome.status}. {outcome.error or ''}".strip())
    return not outcome.error


def _job_to_debug(schedule: Schedule) -> Job:
    """Choose a run that failed or diverged, or else the first config of the first arm that is run now."""
    for outcome in schedule.outcomes:
        if outcome.error:
            return schedule.runs[outcome.run.run_id].job
    plan = schedule.plan
    point = plan.selected_points[0]
    first_values = {key: value for key, value in next(point.corners()).items() if key not in point.values}
    return plan.jobs.make(point, first_values, plan.options.first_seed)
