"""The files behind optuna-dashboard and TensorBoard, and how to open them."""

import shlex
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from sweeps.engine.execution.messages import EpochReport
from sweeps.engine.planning.job import Job

_JOURNAL, _EVENTS = "optuna.log", "tensorboard"


def fresh_journal(folder: Path) -> JournalStorage:
    """Searches rebuild their studies from the store, so whatever a killed driver left here can go."""
    for name in (_JOURNAL, f"{_JOURNAL}.lock"):
        (folder / name).unlink(missing_ok=True)
    return JournalStorage(JournalFileBackend(str(folder / _JOURNAL)))


def commands(folder: Path) -> list[str]:
    return [
        f"TensorBoard:   {shlex.join(['tensorboard', '--logdir', str(folder / _EVENTS)])}",
        f"Optuna:        {shlex.join(['optuna-dashboard', str(folder / _JOURNAL)])}",
    ]


class Curves:
    """What each trial reports to Tune, as TensorBoard events. Tune's own logger would hide them in its session
    folder until the sweep ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / _EVENTS
        self._writers: dict[str, Any] = {}

    def add(self, job: Job, epoch: EpochReport) -> None:
        from tensorboardX import SummaryWriter

        if job.run_id not in self._writers:
            arm = "".join(letter if letter.isalnum() else "_" for letter in job.labels.arm)
            self._writers[job.run_id] = SummaryWriter(str(self._folder / f"{arm}-{job.run_id}"), flush_secs=5)
        for name, value in epoch.curves().items():
            self._writers[job.run_id].add_scalar(name, value, epoch.epoch)

    def close(self, run_id: str) -> None:
        if writer := self._writers.pop(run_id, None):
            writer.close()
