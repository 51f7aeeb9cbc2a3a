"""Running a schedule on Ray Tune, in reused actors."""

import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from analysis.store.schema import ResultsError
from sweeps.engine.execution.messages import EpochReport, Outcome, StoreProblem, decode
from sweeps.engine.execution.worker import record_failure
from sweeps.engine.planning.capacity import Capacity
from sweeps.engine.planning.job import RESTARTS, Job
from sweeps.engine.ray_backend.trial import run_trial
from sweeps.engine.scheduling.schedule import Schedule
from sweeps.engine.storage.store import prune_flag

# Tune keeps every trial that it has seen in memory, so a very long sweep is a series of Tuners.
_TRIALS_PER_TUNER = 5000
_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "86400",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",  # The driver limits them, and pending ones wake an autoscaler.
    "RAY_AIR_NEW_OUTPUT": "0",
}

OnEpoch = Callable[[Job, EpochReport], None]
OnChange = Callable[[Outcome | None], None]
"""Is called after a job has been taken from the schedule, with None, and after one has ended."""


@dataclass
class _Driver:
    """Hands Tune as many jobs as fit on the cluster, and tells the schedule what becomes of them."""

    schedule: Schedule
    capacity: Callable[[], Capacity]
    on_epoch: OnEpoch
    on_change: OnChange
    allowance: int = 0
    problem: Exception | None = None
    live: dict[str, tuple[Job, float]] = field(default_factory=dict)
    """Each trial's job, and its share of the cluster."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its searcher and callbacks to restore them later. The store does that job here."""
        return dict, ()

    def __deepcopy__(self, memo: object) -> "_Driver":
        return self

    def suggest(self, trial_id: str) -> Any:
        taken = sum(share for _, share in self.live.values())
        job = self.schedule.peek() if self.allowance and taken < 1 - 1e-6 else None
        if job is None:
            return Searcher.FINISHED if self.schedule.finished or not self.allowance else None
        capacity = self.capacity()
        request = capacity.request(
            job.config["backbone.name"], job.config["backbone.frozen"], self.schedule.plan.options
        )
        share = 1 / capacity.concurrency(request)
        if taken + share > 1 + 1e-6:
            return None
        job = replace(self.schedule.start(), request=request)
        self.live[trial_id], self.allowance = (job, share), self.allowance - 1
        if job.prunable:
            self.schedule.store.delete(prune_flag(job.run_id))
        self.on_change(None)
        return {"job": job.to_json()}

    def on_result(self, trial_id: str, result: dict[str, Any]) -> None:
        job, store = self.live[trial_id][0], self.schedule.store
        message = decode(result["message"])
        if isinstance(message, StoreProblem):
            raise ResultsError(message.text)
        if isinstance(message, EpochReport):
            if self.schedule.is_pruned(job.run_id, message):
                store.write(prune_flag(job.run_id), b"")
            self.on_epoch(job, message)
        elif store.has_run(job.run_id):
            self._finish(trial_id, message)
        else:
            raise ResultsError(f"What node {result['hostname']} writes to {store} doesn't arrive here, or is deleted.")

    def on_lost(self, trial_id: str, error: BaseException | None) -> None:
        """The trial's process kept dying, so it couldn't record its own end."""
        if trial_id in self.live:
            self._finish(
                trial_id,
                record_failure(self.live[trial_id][0], f"Its worker died {RESTARTS + 1} times: {error}"),
            )

    def _finish(self, trial_id: str, outcome: Outcome) -> None:
        del self.live[trial_id]
        self.schedule.finish(outcome)
        self.on_change(outcome)

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Tune would take an exception of ours for the trial's own. It is kept, and the experiment stopped."""
        try:
            return None if self.problem else action(*arguments)
        except Exception as error:
            self.problem = error
            return None


class _Suggestions(Searcher):
    def __init__(self, driver: _Driver) -> None:
        super().__init__()
        self.driver = driver

    def suggest(self, trial_id: str) -> Any:
        suggestion = self.driver.guarded(self.driver.suggest, trial_id)
        return Searcher.FINISHED if self.driver.problem else suggestion

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Results` hears of it too, with the error's text."""


class _LiveOnly(FIFOScheduler):
    """Tune's default looks through every past trial on each step, which makes a sweep's cost quadratic."""

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        return next((trial for trial in tune_controller.get_live_trials() if trial.status == trial.PENDING), None)


class _Results(tune.Callback):
    def __init__(self, driver: _Driver) -> None:
        self.driver = driver

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self.driver.guarded(self.driver.on_result, trial.trial_id, result)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.driver.guarded(self.driver.on_lost, trial.trial_id, trial.get_error())


class _OnProblem(tune.Stopper):
    def __init__(self, driver: _Driver) -> None:
        self.driver = driver

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return getattr(self.driver, "problem", None) is not None


def _resources(config: dict[str, str]) -> dict[str, float]:
    """A trial that holds a Train run only relays messages. It sits on the head, which is no spot node, and takes no CPU
    from its own workers."""
    request = Job.from_json(config["job"]).request
    return {"node:__internal_head__": 0.001} if request.workers else {"CPU": request.cpus, "GPU": request.gpus}


def _trial_name(trial: Any) -> str:
    job = Job.from_json(trial.config["job"])
    return f"{job.labels.arm}-{job.run_id}"


def run_on_tune(schedule: Schedule, capacity: Callable[[], Capacity], on_epoch: OnEpoch, on_change: OnChange) -> None:
    driver = _Driver(schedule, capacity, on_epoch, on_change)
    os.environ.update(_TUNE_SETTINGS)
    logger = logging.getLogger("ray")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        _run_tuners(driver)
    finally:
        logger.setLevel(level)


def _run_tuners(driver: _Driver) -> None:
    while not driver.schedule.finished:
        driver.allowance = max(_TRIALS_PER_TUNER, 100 * int(sum(cpus for cpus, _ in driver.capacity().nodes)))
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
            tune_config = tune.TuneConfig(
                search_alg=_Suggestions(driver),
                scheduler=_LiveOnly(),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=_trial_name,
                trial_dirname_creator=lambda trial: trial.trial_id,
            )
            run_config = tune.RunConfig(
                name=Path(scratch).name,
                storage_path=scratch,
                verbose=0,
                callbacks=[_Results(driver)],
                stop=_OnProblem(driver),
                failure_config=tune.FailureConfig(max_failures=RESTARTS),
            )
            trainable = tune.with_resources(run_trial, lambda config: tune.PlacementGroupFactory([_resources(config)]))
            tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()
        if driver.problem or driver.live:
            raise driver.problem or KeyboardInterrupt
