"""The Tune callbacks behind `--dashboard`."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.tune.logger import LoggerCallback
from tensorboardX import SummaryWriter
from tensorboardX.summary import hparams


class TensorBoard(LoggerCallback):
    """Curves, and a row in the HParams tab from the moment that a trial starts.

    Tune's own logger hides its files in Ray's session folder, and writes hyperparameters only at a trial's end.
    """

    def __init__(self, folder: Path, keys: Sequence[str]) -> None:
        self._folder = folder
        self._keys = keys
        self._writers: dict[str, SummaryWriter] = {}

    def log_trial_start(self, trial: Any) -> None:
        if trial.trial_id in self._writers:
            return
        name = "".join(letter if letter.isalnum() or letter == "-" else "_" for letter in str(trial))
        writer = SummaryWriter(str(self._folder / name), flush_secs=5)
        self._writers[trial.trial_id] = writer
        shown = {key: trial.config[key] for key in self._keys if trial.config.get(key) is not None}
        # Without a summary of the whole experiment, TensorBoard takes its columns from all trials, not from the first.
        _, session_start, _ = hparams(shown, {})
        writer.file_writer.add_summary(session_start)

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        for name, value in result.items():
            if name in ("loss", "objective") or name.endswith("_loss") or name.startswith("val_"):
                self._writers[trial.trial_id].add_scalar(name, value, result["training_iteration"])

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        writer = self._writers.pop(trial.trial_id, None)
        if writer:
            writer.close()


class NamedTasks(LoggerCallback):
    """A callback that makes Ray's dashboard show each trial by name.

    The dashboard names an actor once, and ours serve many trials. So each trial also gets an idle task of its name.
    """

    def __init__(self) -> None:
        self._actor: Any = None
        self._tasks: dict[str, Any] = {}

    def setup(self, **info: Any) -> None:
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        options = {"num_cpus": 0, "scheduling_strategy": here, "max_concurrency": 100_000}
        self._actor = self._actor or ray.remote(_Trials).options(**options).remote()

    def log_trial_start(self, trial: Any) -> None:
        if trial.trial_id not in self._tasks:
            self._tasks[trial.trial_id] = self._actor.run.options(name=str(trial)).remote(trial.trial_id)

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        if self._tasks.pop(trial.trial_id, None):
            self._actor.end.options(enable_task_events=False).remote(trial.trial_id, failed)


class _Trials:
    """An actor that holds one open task for each running trial."""

    def __init__(self) -> None:
        self._ends: dict[str, asyncio.Queue[bool]] = defaultdict(asyncio.Queue)

    async def run(self, trial_id: str) -> None:
        has_failed = await self._ends[trial_id].get()
        del self._ends[trial_id]
        if has_failed:
            raise RuntimeError("The run failed. `cbmsweep status` gives the cause.")

    async def end(self, trial_id: str, failed: bool) -> None:
        self._ends[trial_id].put_nowait(failed)
