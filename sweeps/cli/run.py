"""A sweep from start to finish: plan, check, run, summarise."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

import torch

from cbmcore.config.errors import Damaged, UserError
from cbmcore.config.registry import is_builtin
from cbmcore.data.summary.describe import warnings
from cbmcore.store.lease import Lease, work_folder
from cbmcore.store.reading import read_records
from cbmcore.store.writer import Store
from cbmcore.training.config import unused_head_rate
from cbmcore.training.network import sketch_model
from cbmcore.training.run import prepare_caches
from sweeps.cli import dashboards
from sweeps.cli.debug import debug_one_run
from sweeps.cli.progress import Progress, show_plan
from sweeps.cli.rehearse import rehearse_study
from sweeps.cli.summary import SweepResult, summarise
from sweeps.engine import cluster
from sweeps.engine.display import counts_line, say
from sweeps.engine.planning.capacity import Capacity
from sweeps.engine.planning.commands import sweep_command
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import StudyFile
from sweeps.engine.process_state import ending_like_ctrl_c
from sweeps.engine.ray import preflight, shipping
from sweeps.engine.scheduling.departures import departure_notes
from sweeps.engine.scheduling.limits import Limits
from sweeps.engine.scheduling.recorder import Recorder, counts_of, recording
from sweeps.engine.scheduling.schedule import Schedule

_SECONDS_BETWEEN_COUNTS = 1  # Of the cluster's nodes. Each count is a call to the head.


def sweep(file: StudyFile, options: Options) -> SweepResult:
    """Run a study from its plan to its summary. Both `cbmsweep run` and `Study.run` call this."""
    dashboards.require_loggers(options)
    with ending_like_ctrl_c(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        try:
            return _sweep(file, options, stack)
        except KeyboardInterrupt:
            with suppress(OSError):  # After SIGHUP there may be no terminal.
                say("Interrupted. The same command resumes the sweep.")
            raise


def _sweep(file: StudyFile, options: Options, stack: ExitStack) -> SweepResult:
    limits = Limits(options)
    out = cluster.lasting_location(options.out or f"results/{file.name}")
    store = Store(out)
    if options.rehearse and not options.dry_run:
        plan = Plan(file, _choose_preset(file, options, cluster.local_capacity()), options, "")
        _show_notes(plan)
        return SweepResult(store, file.name, exit_status=1 if rehearse_study(plan) else 0)
    address = None if options.debug else cluster.existing_address(options.address)

    def connect(preload: bool = False) -> list[str]:
        stage = partial(shipping.stage, file, options)
        hints = stack.enter_context(cluster.connected(address, stage, options.dashboard, preload))
        stack.enter_context(ending_like_ctrl_c())  # Ray has just set a handler of its own.
        return hints

    hints = connect() if address else []
    full_size = _full_size(options, on_cluster=address is not None)
    capacity = full_size or (cluster.live_capacity() if address else cluster.local_capacity())

    preset = _choose_preset(file, options, capacity)
    if preset == "smoke" and _holds_real_results(store):
        out = store.below("smoke").location
        store = Store(out)
        say(f"Note: A smoke test never takes the place of real results, so this one goes to {store}.")
    plan = Plan(file, preset, options, store.location, on_gpus=capacity.gpus > 0)
    _show_notes(plan)
    show_plan(plan)
    backbones = {setup.config.backbone for setup in plan.setups()}
    at_once = max(capacity.concurrency(capacity.request(b.name, b.frozen, options)) for b in backbones)
    if options.debug and not options.dry_run:
        return SweepResult(store, file.name, exit_status=0 if debug_one_run(Schedule(plan, store)) else 1)
    if options.dry_run:
        if all(setup.dataset is not None for setup in plan.setups()):
            schedule = Schedule(plan, store)
            say("\n".join([*departure_notes(schedule), f"So far: {counts_line(counts_of(schedule))}."]))
        else:
            say("Pass --data to check it against the data.")
        return SweepResult(store, file.name, exit_status=0)

    lease = stack.enter_context(Lease(store, options.overwrite).held())
    schedule = Schedule(plan, store, dashboards.fresh_journal(work_folder(store)))
    for note in schedule.notes:
        say(f"Note: {note}")
    for line in departure_notes(schedule):
        say(line)
    has_work = schedule.peek() is not None
    stop_reason = None
    if has_work:  # Before the record is replaced, so that a refusal leaves the report as it was.
        _prepare(schedule, at_once, capacity, on_cluster=address is not None)
    with recording(schedule, lease) as recorder:
        if has_work:
            fills_the_cpus = not capacity.gpus and min(at_once, sum(schedule.most_pending_runs())) == capacity.cpus
            hints = hints or connect(preload=fills_the_cpus and not options.workers)
            for line in (hints if options.dashboard else []) + dashboards.commands(options, work_folder(store)):
                say(line)
            # Ray may count fewer CPUs than this process sees, as under a container's limit.
            warm = 0 if address else at_once
            stop_reason = _run(schedule, recorder, _largest_seen(full_size, is_local=not address), limits, warm)
    return summarise(schedule, out, stop_reason)


def _holds_real_results(store: Store) -> bool:
    with suppress(Damaged):  # The plan reports it.
        entries = (entry for record in read_records(store) for entry in record.entries)
        return any(entry.labels.preset != "smoke" and store.has_run(entry.run_id) for entry in entries)
    return True


def _full_size(options: Options, on_cluster: bool) -> Capacity | None:
    """Return an autoscaling cluster's largest capacity, or None for a fixed cluster."""
    stated = Capacity.stated(options)
    if stated and not on_cluster and not options.dry_run:
        raise UserError("--cluster-gpus and --cluster-cpus describe a Ray cluster, and none was found. Give --address.")
    return stated or (Capacity.of_autoscaler() if on_cluster else None)


def _choose_preset(file: StudyFile, options: Options, capacity: Capacity) -> str:
    if options.preset:
        preset = options.preset
        reason = ""
    elif capacity.gpus:
        preset = "paper"
        reason = " (the cluster has or can start GPUs)"
    else:
        preset = "quick"
        reason = " (no GPUs were found)"
    say(f"{file.name}: preset {preset}{reason}, on {capacity}.")
    return preset


def _show_notes(plan: Plan) -> None:
    setups = [(setup.config, setup.dataset) for setup in plan.setups() if setup.dataset is not None]
    datasets = dict.fromkeys(dataset for _, dataset in setups)
    notes = plan.notes + [note for setup in plan.setups() for note in setup.notes]
    for setup in plan.setups():
        test_sets = plan.configs.test_sets_of(setup).items()
        notes += [f"The test set {further.name}: {note}" for further, data in test_sets for note in data.notes]
    for note in dict.fromkeys(notes):
        say(f"Note: {note}")
    found: list[str | None] = [warning for dataset in datasets for warning in warnings(dataset)]
    with_head_rate = {config.model_type: (config, dataset) for config, dataset in setups if config.train.head_lr}
    for model, (config, dataset) in with_head_rate.items():
        if not is_builtin(model):
            found.append(unused_head_rate(config, sketch_model(config, dataset)))
    for warning in dict.fromkeys(filter(None, found)):
        say(f"Warning: {warning}")


def _largest_seen(fixed: Capacity | None, is_local: bool) -> Callable[[], Capacity]:
    """Return a function that gives the largest capacity so far. A lost node may come back, so runs wait for it."""
    seen = fixed or cluster.live_capacity()
    counted = time.monotonic()

    def current() -> Capacity:
        nonlocal seen, counted
        if not fixed and time.monotonic() - counted > _SECONDS_BETWEEN_COUNTS:
            if is_local:
                cluster.require_local_raylet()
            seen = max(seen, cluster.live_capacity(), key=lambda capacity: len(capacity.nodes))
            counted = time.monotonic()
        return seen

    return current


def _prepare(schedule: Schedule, at_once: int, capacity: Capacity, on_cluster: bool) -> None:
    plan = schedule.plan
    store = schedule.store
    jobs = [upcoming.job for upcoming in schedule.upcoming()]
    trials, replicates = schedule.most_pending_runs()
    kept = {"all": replicates + trials, "replicates": replicates, "none": 0}[plan.options.keep]
    sizes = {(job.labels.arm, job.config["backbone.name"]): job for job in jobs}
    preflight.check_disk(
        store, [plan.configs.opened(job) for job in sizes.values()], kept, min(at_once, trials + replicates)
    )
    if on_cluster:
        say("Preparing the data on every node.")
        preflight.check_nodes(preflight.sharing_caches(jobs), store, capacity.gpus > 0)
    else:
        say("Preparing the data.")
        prepare_caches([plan.configs.opened(job) for job in preflight.sharing_caches(jobs)])


def _run(
    schedule: Schedule, recorder: Recorder, capacity: Callable[[], Capacity], limits: Limits, warm: int
) -> str | None:
    """Run the schedule on Ray. Return why the sweep stopped early, if it did."""
    from sweeps.engine.ray.driver import Driver  # These import Ray, which must wait for its settings.
    from sweeps.engine.ray.tuning import run_on_tune

    progress = Progress(schedule, recorder)
    driver = Driver(schedule, capacity, limits, progress, warm)
    try:
        with progress.shown():
            run_on_tune(driver, dashboards.callbacks(schedule.plan, work_folder(schedule.store)))
    except UserError as error:
        plan = schedule.plan
        raise type(error)(
            f"{error}\nThe sweep has stopped, and its finished runs are safe. Once that is mended, this resumes it:\n"
            f"{sweep_command(plan.file, plan.options, plan.out)}"
        ) from None
    return driver.stop_reason
