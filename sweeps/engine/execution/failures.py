"""Telling what kind of failure an exception is, and what would help."""

import errno
import traceback

import torch

from cbmcore.config.errors import ResultsError, Unavailable, UserError
from cbmcore.runtime.device import unusable_gpu
from sweeps.engine.execution.messages import Ended, Failure, Paused, StoreProblem
from sweeps.engine.planning.job import RESTARTS, Job

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "alloc_failed", "running low on memory")
_LOST_PEER = ("gloo", "NCCL", "Connection closed by peer", "Connection reset by peer")


def require_gpu(job: Job) -> None:
    """Fail a job whose GPU torch can't use.

    It would otherwise train on the CPU of a machine that is billed for its GPU.
    """
    if not job.dispatch.request.gpus:
        return
    problem = unusable_gpu(job.config["train.precision"])
    if problem:
        raise Ended(Failure(f"Ray gave this worker a GPU that torch can't use. {problem}", "gpu"))


def message_for(error: Exception, job: Job) -> Failure | Paused | StoreProblem:
    if isinstance(error, Ended):
        return error.message
    if isinstance(error, ResultsError):
        return StoreProblem(str(error))
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return StoreProblem(f"A disk is full: {error}.")
    headline = " ".join(traceback.format_exception_only(error)[0].strip().splitlines()[:3])[:400]
    where = "".join(traceback.format_exception(error))[-3000:]
    if _is_out_of_memory(error):
        return Failure(f"{headline} {memory_advice(job)}\n\n{where}", "memory")
    if isinstance(error, Unavailable):
        return Failure(f"{headline}\n\n{where}", "download")
    return Failure(f"{headline}\n\n{where}", "config" if isinstance(error, UserError) else "other")


def death(error: BaseException | None, job: Job) -> Failure:
    """Describe the failure of a process that couldn't report its own end. Ray kills workers when memory runs low."""
    times = "" if job.dispatch.is_timing else f" {RESTARTS + 1} times"
    if error is not None and _is_out_of_memory(error):
        return Failure(f"Its worker ran out of memory and died{times}. {memory_advice(job)}\n\n{error}", "memory")
    return Failure(f"Its worker died{times}: {error}")


def is_from_lost_peer(error: Exception) -> bool:
    """Whether an error only says that another worker of the same run has died."""
    is_named = isinstance(error, RuntimeError) and any(word in str(error) for word in _LOST_PEER)
    return is_named or isinstance(error, torch.distributed.DistError)


def _is_out_of_memory(error: BaseException) -> bool:
    is_named = any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)


def memory_advice(job: Job) -> str:
    config = job.config
    keys = [
        f"raise train.accumulation (now {config['train.accumulation']}), which keeps the batch",
        f"lower train.batch_size (now {config['train.batch_size']})",
    ]
    if not config["backbone.frozen"]:
        keys += ["lower backbone.image_size", "set backbone.frozen=true", "add --workers"]
    keys += [f"lower {key} (now {config[key]})" for key in ("model.samples", "model.embedding_size") if key in config]
    if 0 < job.dispatch.request.gpus < 1:
        keys.append("lower --runs-per-gpu")
    return f"To need less memory: {'; '.join(keys)}."
