"""Running a schedule on Ray Tune, in reused actors."""

import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from sweeps.engine.planning.job import RESTARTS, Job
from sweeps.engine.ray import internals
from sweeps.engine.ray.driver import Driver
from sweeps.engine.ray.entry import start_trial
from sweeps.engine.ray.observers import PACK, TIMING, NeverCopied, Observer

# Tune keeps every trial that it has seen in memory, so a very long sweep is a series of Tuners.
_TRIALS_PER_TUNER = 5000
_SECONDS_BETWEEN_LOOKS = 1
_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "86400",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",  # The driver limits them, and pending ones wake an autoscaler.
    "RAY_AIR_NEW_OUTPUT": "0",
}


class _Session(NeverCopied):
    """What one Tuner's searcher, callback and stopper share."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.allowance = max(_TRIALS_PER_TUNER, 100 * int(driver.capacity().cpus))
        self.problem: Exception | None = None

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Call the driver.

        An exception is kept and stops the experiment, since Tune would take it for the trial's own.
        """
        try:
            return None if self.problem else action(*arguments)
        except Exception as error:
            self.problem = error
            self.driver.close()
            return None


def trial_config(job: Job) -> dict[str, Any]:
    """What Tune's tools show as a trial's hyperparameters."""
    labels = job.labels
    role = TIMING if job.dispatch.is_timing else PACK if job.dispatch.is_packed else labels.role
    place = {"study": labels.study, "arm": labels.arm, "role": role, "seed": labels.seed, "run_id": job.run_id}
    return place | job.config | asdict(job.dispatch.request)


class _Suggestions(Searcher):
    """A Tune searcher that proposes the driver's next job."""

    def __init__(self, session: _Session) -> None:
        super().__init__()
        self.session = session

    def suggest(self, trial_id: str) -> Any:
        session = self.session
        if session.problem or not session.allowance or not session.driver.has_more:
            return Searcher.FINISHED
        job = session.guarded(session.driver.next_job, trial_id)
        if job is None:
            return None
        session.allowance -= 1
        return trial_config(job)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing, since `_Events` gets the same event with the error's text."""


class _LiveOnly(FIFOScheduler):
    """A first-in, first-out scheduler that looks at live trials only.

    Tune's default looks through every past trial on each step, which makes a sweep's cost quadratic.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        return internals.first_pending_trial(tune_controller)


class _Events(tune.Callback):
    """A Tune callback that tells the driver what its trials do."""

    def __init__(self, session: _Session) -> None:
        self.session = session
        self._next_look = 0.0

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            self.session.guarded(self.session.driver.check_on_runs)

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.session.guarded(self.session.driver.on_start, trial)

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.session.guarded(self.session.driver.on_restart, trial)

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self.session.guarded(self.session.driver.on_result, trial.trial_id, result)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.session.guarded(self.session.driver.on_lost, trial.trial_id, trial.get_error())


class _Stop(tune.Stopper):
    """A Tune stopper that ends the experiment when the driver stops."""

    def __init__(self, session: _Session) -> None:
        self.session = session

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        driver = self.session.driver
        return self.session.problem is not None or (driver.stop_reason is not None and not driver.live)


def _resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    """Return what a Tune trial reserves.

    A trial that holds a Ray Train run only relays messages. It sits on the head, which is no spot node, and takes no
    CPU from its own workers.
    """
    if config["workers"]:
        return tune.PlacementGroupFactory([{internals.HEAD_RESOURCE: 0.001}])
    return tune.PlacementGroupFactory([{"CPU": config["cpus"], "GPU": config["gpus"]}])


def run_on_tune(driver: Driver, callbacks: Sequence[tune.Callback] = ()) -> None:
    os.environ.update(_TUNE_SETTINGS)
    observers = [Observer(callback, driver.listener.warn) for callback in callbacks]
    logger = logging.getLogger("ray")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        while driver.has_more:
            _run_tuner(_Session(driver), observers)
    finally:
        logger.setLevel(level)
    driver.close()


def _run_tuner(session: _Session, observers: list[Observer]) -> None:
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        tune_config = tune.TuneConfig(
            search_alg=_Suggestions(session),
            scheduler=_LiveOnly(),
            num_samples=-1,
            reuse_actors=True,
            trial_name_creator=lambda trial: session.driver.live[trial.trial_id].job.name,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        run_config = tune.RunConfig(
            name=Path(scratch).name,
            storage_path=scratch,
            verbose=0,
            progress_reporter=tune.CLIReporter(),  # In a notebook, the default would add an empty output.
            callbacks=[_Events(session), *observers],
            stop=_Stop(session),
            failure_config=tune.FailureConfig(max_failures=RESTARTS),
        )
        trainable = tune.with_resources(start_trial, _resources)
        with internals.no_census_of_callbacks():
            tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()
    if session.problem or session.driver.live:
        raise session.problem or KeyboardInterrupt
