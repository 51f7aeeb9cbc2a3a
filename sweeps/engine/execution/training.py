"""Training one job: from its checkpoint, with validation, pruning and further checkpoints."""

import math
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from cbmcore.config.errors import Damaged, ResultsError
from cbmcore.evaluation.catalogue import find_part, objective_spec
from cbmcore.evaluation.evaluator import Evaluation, PartResult, without_hidden
from cbmcore.store.rows import Rows
from cbmcore.store.schema import checkpoint_file
from cbmcore.store.writer import Store
from cbmcore.training.loop import Diverged, Epoch, Trainer
from cbmcore.training.run import Run
from cbmcore.training.tensor_file import read_tensor_file, tensor_file_bytes
from cbmcore.training.upgrades import upgraded_tensors
from sweeps.engine.execution.measuring import value_of, watched_metric
from sweeps.engine.execution.messages import Ended, EpochReport, Paused, Report, Rung
from sweeps.engine.planning.job import Job

LEAST_SECONDS = 60
MOST_SHARE_OF_TIME = 0.02
MOST_BYTES_AN_HOUR = 2e9


def checkpoint_interval(size: int, seconds_to_write: float = 0) -> float:
    """Return the seconds of training between checkpoints of this many bytes, which is also what a lost node costs."""
    return max(LEAST_SECONDS, seconds_to_write / MOST_SHARE_OF_TIME, 3600 * size / MOST_BYTES_AN_HOUR)


# The shares of the last phase after which ASHA compares a trial with the others, by their step in Optuna. An
# earlier rung falls in the warm-up, where the ranking says little of the final one and the best configs get pruned.
RUNGS = {1: 1 / 6, 2: 1 / 3}
_EARLIEST_RUNG = 3  # Before this epoch a model is often still at chance, and pruning would be a lottery.
_SECONDS_BETWEEN_PAUSE_CHECKS = 5
_MOST_FAILED_UPLOADS = 3


class HistoryPoint(NamedTuple):
    """One row of the table `history`."""

    epoch: int
    split: str
    metric: str
    level: int | None
    value: float


@dataclass
class Log:
    """What a run has recorded so far. It is a checkpoint's header."""

    history: list[HistoryPoint] = field(default_factory=list)
    rungs: dict[int, float] = field(default_factory=dict)
    seconds: float = 0.0
    train_seconds: float = 0.0
    training_version: int = 1

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        log = cls(**fields)
        log.history = [HistoryPoint(*point) for point in fields["history"]]
        log.rungs = {int(step): value for step, value in fields["rungs"].items()}
        return log

    def rows(self) -> list[Rows]:
        columns = {name: [getattr(point, name) for point in self.history] for name in HistoryPoint._fields}
        return [Rows("history", columns)] if self.history else []


class Training:
    """One job's training, with its validation, checkpoints and reports."""

    def __init__(self, job: Job, store: Store, run: Run, validate_every: int, started: float) -> None:
        self.job = job
        self.store = store
        self.run = run
        self.trainer = Trainer(run)
        self.log = Log(training_version=job.facts.training_version)
        self._validate_every = validate_every
        self._saved = started
        self._reported = started
        self._counted = started
        self._pause_checked = started
        self._seconds_to_save = 0.0
        self._failed_uploads = 0
        self.share = 1.0
        """Of the time that passes, how much is spent on this run. It is less in a pack."""
        self.is_between_epochs = False
        """Whether it has just trained and recorded a whole epoch, so that a checkpoint now would be sound."""
        self._resumed_after = 0
        self._resume()
        self._epochs = self.trainer.epochs()
        self._is_pruned = False
        self._divergence: Diverged | None = None

        last_phase = self.trainer.head_phase.epochs
        earlier = self.trainer.phases.index(self.trainer.head_phase)
        self._first_validated = 1 + sum(phase.epochs for phase in self.trainer.phases[:earlier])
        ends = {math.ceil(last_phase * share): step for step, share in RUNGS.items()} if job.prunable else {}
        self._rung_after = {
            self._first_validated - 1 + end: step for end, step in ends.items() if end >= _EARLIEST_RUNG
        }

    def _resume(self) -> None:
        name = checkpoint_file(self.job.run_id)
        if not self.store.exists(name):
            return
        try:
            tensors, header, version = read_tensor_file(self.store.read(name), f"{self.store}/{name}")
        except Damaged:  # That costs time, not correctness: start again.
            if self.run.parallel.rank == 0:
                self.store.set_aside(name)
            return
        log = Log.from_json(header)
        if log.training_version == self.log.training_version:
            self.trainer.restore(upgraded_tensors(tensors, self.run.network.blueprint.to_json(), version))
            self.log = log
            self._resumed_after = self.trainer.done
            self._reported = -math.inf  # So that the first epoch's report says that it has resumed.

    def count_time(self) -> None:
        now = time.monotonic()
        self.log.seconds += self.share * (now - self._counted)
        self._counted = now

    def save(self) -> None:
        started = time.monotonic()
        if self.run.parallel.rank == 0:
            self.count_time()
            self.store.write(
                checkpoint_file(self.job.run_id), tensor_file_bytes(self.trainer.state(), asdict(self.log))
            )
        self._saved = time.monotonic()
        self._seconds_to_save = self._saved - started

    def _save_in_passing(self) -> None:
        """Save a checkpoint. If a bucket refuses it, train on: the next may succeed, and this one is only insurance."""
        try:
            self.save()
        except ResultsError:
            self._failed_uploads += 1
            if self.store.is_local or self._failed_uploads > _MOST_FAILED_UPLOADS:
                raise
            self._saved = time.monotonic()
        else:
            self._failed_uploads = 0

    def _is_checkpoint_due(self) -> bool:
        waited = time.monotonic() - self._saved
        if self.job.dispatch.checkpoint_seconds is not None:
            return waited >= self.job.dispatch.checkpoint_seconds
        if waited < LEAST_SECONDS:
            return False
        size = sum(tensor.nbytes for tensor in self.trainer.state().values())
        return waited >= checkpoint_interval(size, self._seconds_to_save)

    def _is_told_to_pause(self) -> bool:
        is_told = False
        if self.job.dispatch.pause_flag and time.monotonic() - self._pause_checked >= _SECONDS_BETWEEN_PAUSE_CHECKS:
            self._pause_checked = time.monotonic()
            is_told = self.store.exists(self.job.dispatch.pause_flag)
        return self.run.parallel.broadcast(is_told)

    def to_the_end(self, report: Report) -> bool:
        """Train the remaining epochs. Return False if the run was pruned."""
        while self.advance(report):
            pass
        if self._divergence:
            raise self._divergence
        return not self._is_pruned

    def advance(self, report: Report) -> bool:
        """Train one epoch. Returns False once the run is trained, is pruned or has diverged."""
        self.is_between_epochs = False
        try:
            epoch = None if self._is_pruned or self._divergence else next(self._epochs, None)
            if epoch is None:
                return False
            message = self._record(epoch)
        except Diverged as error:
            self._divergence = error
            if error.epoch:
                self._log_losses(error.epoch)
            return False
        self.is_between_epochs = True
        if self._is_checkpoint_due():
            self._save_in_passing()
        is_due = time.monotonic() - self._reported >= self.job.dispatch.report_seconds
        if is_due or message.rung or self.job.is_on_train:  # Workers must all report in the same epochs.
            self._reported = time.monotonic()
            self._is_pruned = report(message)
        if not self._is_pruned and self.trainer.done < self.trainer.total and self._is_told_to_pause():
            self.save()
            raise Ended(Paused())
        return not self._is_pruned

    def _record(self, epoch: Epoch) -> EpochReport:
        number = epoch.number
        log = self.log
        self._log_losses(epoch)
        if not self._is_validated(number):
            return self._report_of(epoch)

        results = self._validate()
        measurements = [measurement for result in results for measurement in result.measurements]
        log.history += [HistoryPoint(number, "val", m.metric, m.level, m.value) for m in measurements]
        rung = None
        if number in self._rung_after:
            value = value_of(self.job.objectives[0], results)
            if value is None or not math.isfinite(value):
                raise Diverged(f"The objective had no finite value after epoch {number}.")
            rung = Rung(self._rung_after[number], value)
            log.rungs[rung.step] = value
        return replace(self._report_of(epoch), validation={m.metric: m.value for m in measurements}, rung=rung)

    def _log_losses(self, epoch: Epoch) -> None:
        self.log.train_seconds += epoch.seconds
        self.log.history += [HistoryPoint(epoch.number, "train", name, None, v) for name, v in epoch.losses.items()]

    def _report_of(self, epoch: Epoch) -> EpochReport:
        name = watched_metric(self.job.objectives[0])
        values = (point.value for point in reversed(self.log.history) if (point.split, point.metric) == ("val", name))
        last = next(values, None)
        score = None if last is None else (name, last)
        return EpochReport(
            epoch.number, self.trainer.total, epoch.losses, score=score, resumed_after=self._resumed_after
        )

    def _is_validated(self, number: int) -> bool:
        if number < self._first_validated:
            return False
        is_regular = (number - self._first_validated + 1) % self._validate_every == 0
        return is_regular or self.trainer.done == self.trainer.total or number in self._rung_after

    def _validate(self) -> list[PartResult]:
        specs = [objective_spec(objective.metric.name) for objective in self.job.objectives]
        names = dict.fromkeys(["levels", *(spec.part for spec in specs if spec.each_epoch)])
        evaluation = Evaluation(self.run, ["val"], tuple(self.job.score_levels), in_training=True)
        return without_hidden([evaluation.measure(find_part(name), "val") for name in names])
