"""A sweep from start to finish: plan, check, run, summarise."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial

import torch

from analysis.store.schema import ResultsError
from cbmcore.base.errors import UserError
from cbmcore.base.registry import is_builtin
from cbmcore.data.describe import warnings
from cbmcore.training.config import unused_head_rate
from cbmcore.training.network import sketch_model
from cbmcore.training.run import prepare_caches
from sweeps.engine import cluster
from sweeps.engine.commands import dashboards
from sweeps.engine.commands.display import counts_line, say
from sweeps.engine.commands.progress import Progress, show_plan
from sweeps.engine.commands.rehearse import rehearse_study
from sweeps.engine.commands.summary import Swept, summarise
from sweeps.engine.planning.capacity import Capacity
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile
from sweeps.engine.process_state import ending_like_ctrl_c
from sweeps.engine.ray_backend import preflight, shipping
from sweeps.engine.scheduling.limits import Limits
from sweeps.engine.scheduling.recorder import Recorder, counts_of, recording
from sweeps.engine.scheduling.schedule import Schedule
from sweeps.engine.storage.lease import Lease, work_folder
from sweeps.engine.storage.store import Store

_SECONDS_BETWEEN_COUNTS = 1  # Of the cluster's nodes. Each count is a call to the head.


def sweep(file: StudyFile, options: Options) -> Swept:
    """What both `cbmsweep run` and `Study.run` do."""
    dashboards.require_loggers(options)
    with ending_like_ctrl_c(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        try:
            return _sweep(file, options, stack)
        except KeyboardInterrupt:
            with suppress(OSError):  # After SIGHUP there may be no terminal.
                say("Interrupted. The same command resumes the sweep.")
            raise


def _sweep(file: StudyFile, options: Options, stack: ExitStack) -> Swept:
    limits, out = Limits(options), cluster.lasting_location(options.out or f"results/{file.name}")
    store = Store(out)
    if options.rehearse and not options.dry_run:
        plan = Plan(file, _choose_preset(file, options, cluster.local_capacity()), options, "")
        _show_notes(plan)
        return Swept(store, file.name, exit_status=1 if rehearse_study(plan) else 0)
    address = cluster.existing_address(options.address)

    @cache
    def connect() -> list[str]:
        hints = stack.enter_context(
            cluster.connected(address, partial(shipping.stage, file, options), options.dashboard)
        )
        stack.enter_context(ending_like_ctrl_c())  # Ray has just set a handler of its own.
        return hints

    if address:
        connect()
    full_size = _full_size(options, on_cluster=address is not None)
    capacity = full_size or (cluster.live_capacity() if address else cluster.local_capacity())

    plan = Plan(file, _choose_preset(file, options, capacity), options, store.location)
    _show_notes(plan)
    show_plan(plan)
    backbones = {setup.config.backbone for setup in plan.setups()}
    at_once = max(capacity.concurrency(capacity.request(b.name, b.frozen, options)) for b in backbones)
    if options.dry_run:
        has_data = all(setup.dataset is not None for setup in plan.setups())
        so_far = f"So far: {counts_line(counts_of(Schedule(plan, store)))}." if has_data else None
        say(so_far or "Pass --data to check it against the data.")
        return Swept(store, file.name, exit_status=0)

    lease = stack.enter_context(Lease(store).held())
    schedule = Schedule(plan, store, dashboards.fresh_journal(work_folder(store)))
    for note in schedule.notes:
        say(f"Note: {note}")
    has_work, stop_reason = schedule.peek() is not None, None
    if has_work:  # Before the record is replaced, so that a refusal leaves the report as it was.
        _prepare(schedule, at_once, capacity, on_cluster=address is not None)
    with recording(schedule, lease) as recorder:
        if has_work:
            hints = connect()
            for line in (hints if options.dashboard else []) + dashboards.commands(options, work_folder(store)):
                say(line)
            # Ray may count fewer CPUs than this process sees, as under a container's limit.
            warm = 1 if address else at_once  # A cluster starts no further node before a rehearsal has passed.
            stop_reason = _run(schedule, recorder, _largest_seen(full_size), limits, warm)
    return summarise(schedule, out, stop_reason)


def _full_size(options: Options, on_cluster: bool) -> Capacity | None:
    """Of a cluster that starts nodes when they are asked for."""
    stated = Capacity.stated(options)
    if stated and not on_cluster and not options.dry_run:
        raise UserError("--cluster-gpus and --cluster-cpus describe a Ray cluster, and none was found. Give --address.")
    return stated or (Capacity.of_autoscaler() if on_cluster else None)


def _choose_preset(file: StudyFile, options: Options, capacity: Capacity) -> str:
    if options.preset:
        preset, reason = options.preset, ""
    elif capacity.gpus:
        preset, reason = "paper", " (the cluster has or can start GPUs)"
    else:
        preset, reason = "quick", " (no GPUs were found)"
    say(f"{file.name}: preset {preset}{reason}, on {capacity}.")
    return preset


def _show_notes(plan: Plan) -> None:
    setups = [(setup.config, setup.dataset) for setup in plan.setups() if setup.dataset is not None]
    datasets = dict.fromkeys(dataset for _, dataset in setups)
    for note in dict.fromkeys(plan.notes + [note for setup in plan.setups() for note in setup.notes]):
        say(f"Note: {note}")
    found: list[str | None] = [warning for dataset in datasets for warning in warnings(dataset)]
    with_head_rate = {config.model_type: (config, dataset) for config, dataset in setups if config.train.head_lr}
    for model, (config, dataset) in with_head_rate.items():
        if not is_builtin(model):
            found.append(unused_head_rate(config, sketch_model(config, dataset)))
    for warning in dict.fromkeys(filter(None, found)):
        say(f"Warning: {warning}")


def _largest_seen(fixed: Capacity | None) -> Callable[[], Capacity]:
    """A fixed cluster may gain nodes. One that it loses may come back, so runs wait for it instead of being refused."""
    seen, counted = fixed or cluster.live_capacity(), time.monotonic()

    def current() -> Capacity:
        nonlocal seen, counted
        if not fixed and time.monotonic() - counted > _SECONDS_BETWEEN_COUNTS:
            seen = max(seen, cluster.live_capacity(), key=lambda capacity: len(capacity.nodes))
            counted = time.monotonic()
        return seen

    return current


def _prepare(schedule: Schedule, at_once: int, capacity: Capacity, on_cluster: bool) -> None:
    plan, store = schedule.plan, schedule.store
    jobs = [upcoming.job for upcoming in schedule.upcoming()]
    trials, replicates = schedule.most_runs_left()
    kept = {"all": replicates + trials, "replicates": replicates, "none": 0}[plan.options.keep]
    sizes = {(job.labels.arm, job.config["backbone.name"]): job for job in jobs}
    preflight.check_disk(store, [plan.opened(job) for job in sizes.values()], kept, min(at_once, trials + replicates))
    if on_cluster:
        say("Preparing the data on every node.")
        preflight.check_nodes(preflight.sharing_caches(jobs), store, capacity.gpus > 0)
    else:
        say("Preparing the data.")
        for job in preflight.sharing_caches(jobs):
            prepare_caches(*plan.opened(job))


def _run(
    schedule: Schedule, recorder: Recorder, capacity: Callable[[], Capacity], limits: Limits, warm: int
) -> str | None:
    """Returns why the sweep stopped early, if it did."""
    from sweeps.engine.ray_backend.driver import Driver  # These import Ray, which must wait for its settings.
    from sweeps.engine.ray_backend.tuning import run_on_tune

    progress = Progress(schedule, recorder)
    driver = Driver(schedule, capacity, limits, progress, warm)
    try:
        with progress.shown():
            run_on_tune(driver, dashboards.callbacks(schedule.plan, work_folder(schedule.store)))
    except (ResultsError, UserError) as error:
        raise type(error)(
            f"{error}\nThe sweep has stopped. Finished runs are safe: mend that, and the same command resumes."
        ) from None
    return driver.stop_reason
