"""A few steps of a config on a real worker, before the sweep: does it fit, and how long will it take?"""

import math
import time
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from cbmcore.store.writer import Store
from cbmcore.training.loop import Trainer
from cbmcore.training.run import CALIBRATION_ROWS, Run
from sweeps.engine.execution.messages import Timing
from sweeps.engine.execution.worker import open_job
from sweeps.engine.planning.job import Job

# Of one sample's stored predictions, as measured on CUB.
_BYTES_A_LEVEL = 35
_BYTES_A_CONCEPT = 2


def time_steps(job: Job) -> Timing:
    """Time a few steps of a job, with the share of each batch that one of its workers would take."""
    Store(job.out).check_rights()
    config, settings, dataset = open_job(job)
    workers = job.dispatch.request.processes
    whole_batch = config.train.batch_size
    share = max(math.ceil(whole_batch / workers), 2)
    run = Run(replace(config, train=config.train.model_copy(update={"batch_size": share})), dataset, job.labels.seed)
    trainer = Trainer(run)
    train = len(dataset.rows("train"))
    val = len(dataset.rows("val"))
    steps = {"train": math.ceil(train / whole_batch), "val": math.ceil(val / whole_batch)}
    seconds = sum(phase.epochs * steps[phase.split] * trainer.seconds_per_step(phase) for phase in trainer.phases)

    validations = math.ceil(trainer.head_phase.epochs / settings.every)
    validations += trainer.total if config.train.watches_validation else 0
    passed = validations * (val + min(train, CALIBRATION_ROWS)) + len(dataset)
    seconds += passed / workers * _seconds_per_sample(run)
    per_sample = _BYTES_A_LEVEL * len(run.model.levels) + _BYTES_A_CONCEPT * job.facts.concepts
    return Timing(
        seconds=seconds,
        weights_bytes=_bytes_of(run.network.state_dict().values()),
        checkpoint_bytes=_bytes_of(trainer.state().values()),
        predictions_bytes=(val + len(dataset.rows("test"))) * per_sample if settings.predictions else 0,
    )


def _seconds_per_sample(run: Run) -> float:
    samples = run.config.train.batch_size
    run.calibrate(samples).output()
    started = time.perf_counter()
    seen = run.observe("train", samples)
    seen.output().cpu()  # Waits for the GPU.
    return (time.perf_counter() - started) / len(seen)


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
