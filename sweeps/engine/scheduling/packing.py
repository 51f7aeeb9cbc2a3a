"""Which runs to train as one pack, and how many."""

import math
from itertools import islice

from cbmcore.training.packs.packable import pack_key
from sweeps.engine.planning.job import Job
from sweeps.engine.scheduling.schedule import Schedule, State

# Of all the checkpoints of a pack's runs. A larger model keeps a CPU busy by itself, and gains nothing.
_BYTES_ON_A_CPU = 24e6
_LARGEST_ON_A_CPU = 2.5e6
_BYTES_ON_A_GPU = 1e9
_LOOKED_AT = 500


def _key(job: Job) -> tuple[object, ...]:
    """Return a key that is equal for jobs which differ only in their seed, their rates and their loss weights."""
    return job.facts.data_fingerprint, pack_key(job.config)


class Packer:
    """Finds a job's companions among the runs that are ready."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._most: dict[str, int] = {}
        """By run, the size that its pack must stay within, after one that failed."""
        self._wave: list[int] = []
        """The sizes of the next packs, which are equal so that the workers end together."""

    def _can_pack(self, job: Job) -> bool:
        return pack_key(job.config) is not None and self._most.get(job.run_id) != 1 and self._schedule.trains(job)

    def pack_for(self, job: Job, workers: int, checkpoint_bytes: int | None, on_gpu: bool) -> list[Job]:
        """Return the job with any companions. A job whose checkpoint size wasn't measured has none."""
        if checkpoint_bytes is None or not self._can_pack(job) or (checkpoint_bytes > _LARGEST_ON_A_CPU and not on_gpu):
            return [job]
        schedule = self._schedule
        fitting = (_BYTES_ON_A_GPU if on_gpu else _BYTES_ON_A_CPU) // checkpoint_bytes
        most = max(int(min(schedule.plan.options.pack, fitting, self._most.get(job.run_id, math.inf))), 1)
        if not self._wave:
            pending = len(schedule.runs_in(State.READY)) + sum(
                s.budget - s.asked for s in schedule.searches if s.is_selected
            )
            self._wave = [math.ceil(pending / (workers * math.ceil(pending / (most * workers))))] * workers
        size = min(self._wave.pop(), most)
        schedule.ask_along_with(job, size)
        key = _key(job)
        ready = [run.job for run in islice(schedule.runs_in(State.READY), _LOOKED_AT)]
        ready.sort(key=lambda other: (other.labels.seed != job.labels.seed, other.labels.seed))  # Those pack best.
        companions = (other for other in ready if other is not job and _key(other) == key and self._can_pack(other))
        return [job, *islice(companions, size - 1)]

    def failed(self, run_ids: list[str], size: int, for_memory: bool) -> None:
        """Limit the packs of these runs: to half the size after running out of memory, and otherwise to one run."""
        self._most |= dict.fromkeys(run_ids, max(size // 2, 1) if for_memory else 1)
