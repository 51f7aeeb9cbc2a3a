"""A sweep from start to finish: plan, check, run, summarise."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from analysis.store.folder import without_credentials
from analysis.store.schema import ResultsError
from cbmcore.data.describe import warnings
from sweeps.engine import cluster
from sweeps.engine.commands import dashboards as watching
from sweeps.engine.commands.display import Progress, counts_line, say, show_plan, show_table
from sweeps.engine.planning.capacity import Capacity
from sweeps.engine.planning.job import Job
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile
from sweeps.engine.ray_backend import preflight
from sweeps.engine.scheduling.schedule import Schedule
from sweeps.engine.storage.lease import Lease, work_folder
from sweeps.engine.storage.store import Row, Store


def sweep(file: StudyFile, options: Options) -> int:
    """Returns the exit status: 1 if a run failed or an arm has no result, else 0."""
    out = options.out or f"results/{file.name}"
    store, address = Store(out), cluster.existing_address(options.address)
    with ExitStack() as stack:
        connect = cache(lambda: stack.enter_context(cluster.connected(address, file, options.dashboard)))
        if address:
            connect()
        fixed = Capacity.of_autoscaler() if address else cluster.local_capacity()
        capacity = fixed or cluster.live_capacity()
        preset = options.preset or ("paper" if capacity.gpus else "quick")
        reason = " (the cluster has or can start GPUs)" if capacity.gpus else " (no GPUs were found)"
        say(f"{file.name}: preset {preset}{'' if options.preset else reason}, on {capacity}.")

        plan = Plan(file, preset, options, store.location)
        datasets = [dataset for source in {c.data for c in plan.configs.values()} if (dataset := plan.dataset(source))]
        for note in dict.fromkeys(plan.notes + [note for dataset in datasets for note in dataset.notes]):
            say(f"Note: {note}")
        for warning in dict.fromkeys(warning for dataset in datasets for warning in warnings(dataset)):
            say(f"Warning: {warning}")
        show_plan(plan)
        requests = {capacity.request(c.backbone.name, c.backbone.frozen, options) for c in plan.configs.values()}
        at_once = max(map(capacity.concurrency, requests))
        if options.dry_run:
            say(
                f"So far: {counts_line(Schedule(plan, store).counts())}."
                if datasets
                else "Pass --data to check it against the data."
            )
            return 0

        lease = stack.enter_context(Lease(store).held())
        lease.update(code=lease.status.get("code", {}) | {arm: sorted(keys) for arm, keys in plan.code_by_arm.items()})
        schedule = Schedule(plan, store, watching.fresh_journal(work_folder(store)))
        for note in schedule.notes:
            say(f"Note: {note}")
        _publish(lease, schedule)
        if schedule.peek() is not None:
            _prepare(schedule, at_once, capacity, on_cluster=address is not None)
            hints = connect()
            for line in [*hints, *watching.commands(work_folder(store))] if options.dashboard else []:
                say(line)
            # Ray may count fewer CPUs than this process sees, as under a container's limit.
            _run(schedule, lease, _largest_seen(fixed if address else None))
        _publish(lease, schedule)
    return _summarise(schedule, without_credentials(out))


def _largest_seen(fixed: Capacity | None) -> Callable[[], Capacity]:
    """A fixed cluster may gain nodes. One that it loses may come back, so runs wait for it instead of being refused."""
    seen = fixed or cluster.live_capacity()

    def current() -> Capacity:
        nonlocal seen
        seen = fixed or max(seen, cluster.live_capacity(), key=lambda capacity: len(capacity.nodes))
        return seen

    return current


def _prepare(schedule: Schedule, at_once: int, capacity: Capacity, on_cluster: bool) -> None:
    plan, store = schedule.plan, schedule.store
    jobs = list(schedule.upcoming())
    opened = {job.row["config_id"]: (config := plan.resolve(job.values), plan.load(config.data)) for job in jobs}
    left, replicates = schedule.counts()["left"], schedule.most_replicates_left()
    trials = sum(search.budget - search.asked + len(search.open) for search in schedule.searches)
    kept = {"all": replicates + trials, "replicates": replicates, "none": 0}[plan.options.keep]
    sizes = {(job.row["arm"], job.row["backbone.name"]): opened[job.row["config_id"]] for job in jobs}
    preflight.check_disk(store, list(sizes.values()), kept, min(at_once, left))
    say("Preparing the data" + (" on every node." if on_cluster else "."))
    if on_cluster:
        preflight.check_nodes(preflight.sharing_caches(jobs), store, capacity.gpus > 0)
    for job in [] if on_cluster else preflight.sharing_caches(jobs):
        preflight.prepare(*opened[job.row["config_id"]])


def _publish(lease: Lease, schedule: Schedule) -> None:
    running = [
        {"run_id": job.run_id, "arm": job.row["arm"], "role": job.row["role"]} for job in schedule.running.values()
    ]
    problems = [
        {key: row[key].partition("\n")[0] for key in ("run_id", "arm", "status", "error")} for row in schedule.problems
    ]
    lease.update(
        study=schedule.plan.file.name,
        counts=schedule.counts(),
        left=schedule.left_by_arm(),
        running=running,
        problems=problems,
    )


def _run(schedule: Schedule, lease: Lease, capacity: Callable[[], Capacity]) -> None:
    from sweeps.engine.ray_backend.tuning import run_on_tune  # Imports Ray, which must wait for its settings.

    progress, curves = Progress(schedule), watching.Curves(work_folder(schedule.store))

    def on_epoch(job: Job, message: dict[str, Any]) -> None:
        progress.epoch(job.run_id, message)
        if schedule.plan.options.dashboard:
            curves.add(job, message)

    def on_change(outcome: Row | None) -> None:
        progress.changed(outcome)
        curves.close(outcome["run_id"] if outcome else "")
        _publish(lease, schedule)

    try:
        with progress.live:
            run_on_tune(schedule, capacity, on_epoch, on_change)
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes the sweep.")
        raise
    except ResultsError as error:
        raise ResultsError(
            f"{error}\nThe sweep has stopped. Finished runs are safe: mend that, and the same command resumes."
        ) from None


def _summarise(schedule: Schedule, out: str) -> int:
    from analysis.stats.summary import winners
    from analysis.store.results import load  # Not at the top, so that a dry run doesn't wait for pandas.

    counts = schedule.counts()
    say(f"\n{counts_line(counts)}.")
    done = [run_id for run_id, row in schedule.outcomes.items() if row["status"] == "done"]
    if done:
        table = winners(load(schedule.store.location, tables=["metrics"], run_ids=done))
        show_table(list(table.columns), table.itertuples(index=False))
    empty = sorted({*schedule.without_winner, *(schedule.planned.keys() - {schedule.outcomes[i]["arm"] for i in done})})
    empty = [arm for arm in empty if schedule.planned[arm]]
    if empty:
        say(f"No run of {', '.join(empty)} finished.")
    if counts["failed"]:
        say(
            f"{counts['failed']} run(s) failed: `cbmsweep status {shlex.quote(out)}` gives the causes, and --retry "
            "runs them again."
        )
    say(f"Next: python -m analysis.report {shlex.quote(out)}")
    return int(bool(counts["failed"] or empty))
