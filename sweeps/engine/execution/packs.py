"""Carrying out several jobs as one pack. Each run is validated, saved, pruned and committed as it would be alone."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from cbmcore.config.errors import ResultsError
from cbmcore.store.runs import StoredRun
from cbmcore.training.packs.pack import Pack, can_be_packed, packs_of
from cbmcore.training.parallel import SingleProcess
from sweeps.engine.execution.messages import EpochReport, Outcome
from sweeps.engine.execution.training import Training
from sweeps.engine.execution.worker import finish_and_commit, start_training
from sweeps.engine.planning.job import Job


def execute_pack(
    jobs: Sequence[Job], report: Callable[[Job, EpochReport], bool], tell: Callable[[Outcome], None]
) -> None:
    """Train and commit several jobs, and `tell` each outcome. After an error, unfinished runs save a checkpoint."""
    unfinished: list[Training] = []

    def finish(training: Training) -> None:
        for other in unfinished:
            other.count_time()
            other.share = 1 if other is training else 0
        row = finish_and_commit(training, partial(report, training.job))
        unfinished.remove(training)
        tell(Outcome(StoredRun.of(row)))

    try:
        for job in jobs:
            training = start_training(job, SingleProcess())
            unfinished.append(training)
            training.run.share_feeds(unfinished[0].run)
            training.count_time()
            training.share = 0
        _train_together(unfinished, report, finish)
        while unfinished:
            finish(unfinished[0])
    except Exception:
        with suppress(ResultsError, MemoryError, RuntimeError):
            for training in (training for training in unfinished if training.is_between_epochs):
                training.save()
        raise


def _train_together(
    unfinished: list[Training], report: Callable[[Job, EpochReport], bool], finish: Callable[[Training], None]
) -> None:
    """Train the runs epoch by epoch in packs. Runs that resumed from an earlier epoch catch up first."""
    together: list[Training] = []
    packs: list[Pack] = []
    while True:
        packable = [training for training in unfinished if can_be_packed(training.trainer)]
        if len(packable) < 2:
            return
        earliest = min(training.trainer.done for training in packable)
        due = [training for training in packable if training.trainer.done == earliest]
        if due != together:
            together = due
            packs = packs_of([training.trainer for training in due])
        for training in unfinished:
            training.count_time()
            training.share = 1 / len(together) if training in together else 0
        for training in together:
            training.is_between_epochs = False
        for pack in packs:
            pack.train_epoch()
        for training in [training for training in together if not training.advance(partial(report, training.job))]:
            finish(training)
