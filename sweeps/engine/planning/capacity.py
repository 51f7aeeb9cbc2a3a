"""What a cluster has or can start, and what each run asks of it. Nothing here starts Ray."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import yaml

from cbmcore.config.errors import UserError
from cbmcore.models.encoders.small_networks import BUILT_IN
from sweeps.engine.planning.job import Request
from sweeps.engine.planning.options import Options


@dataclass(frozen=True)
class Capacity:
    """The CPUs and GPUs that a cluster has, or can start."""

    nodes: tuple[tuple[float, float], ...]
    """The CPUs and GPUs of each node."""
    is_stated: bool = False
    """If so, only the totals are known, and they stand as one node."""

    @classmethod
    def stated(cls, options: Options) -> Self | None:
        """Read `--cluster-gpus` and `--cluster-cpus`. Without the latter, every GPU has the CPUs that its runs need."""
        if not options.cluster_gpus and not options.cluster_cpus:
            return None
        gpus = options.cluster_gpus or 0
        return cls(((options.cluster_cpus or gpus * options.runs_per_gpu * options.cpus, gpus),), is_stated=True)

    @classmethod
    def of_autoscaler(cls) -> Self | None:
        """Read a cluster's full size from the config that `ray up` leaves on the head.

        None for a fixed set of machines.
        """
        file = Path.home() / "ray_bootstrap_config.yaml"
        config = yaml.safe_load(file.read_text()) if file.is_file() else {}
        if config.get("provider", {}).get("type", "local") == "local":
            return None

        def size(name: str) -> tuple[float, float]:
            resources = config["available_node_types"][name].get("resources", {})
            return resources.get("CPU", 0), resources.get("GPU", 0)

        most = config.get("max_workers", 0)
        workers = [
            size(name)
            for name, kind in config["available_node_types"].items()
            for _ in range(kind.get("max_workers", 0 if name == config["head_node_type"] else most))
        ]
        return cls((size(config["head_node_type"]), *sorted(workers, key=lambda node: node[::-1], reverse=True)[:most]))

    @property
    def gpus(self) -> float:
        return sum(gpus for _, gpus in self.nodes)

    @property
    def cpus(self) -> float:
        return sum(cpus for cpus, _ in self.nodes)

    def __str__(self) -> str:
        nodes = "a cluster" if self.is_stated else f"{len(self.nodes)} node(s)"
        return f"{nodes} with {self.cpus:g} CPUs and {self.gpus:g} GPUs"

    def request(self, backbone: str, frozen: bool, options: Options) -> Request:
        """Return what one run takes.

        Fine-tuning and each Ray Train worker take a whole GPU, and small runs share one.
        """
        is_fine_tuning = self.gpus > 0 and not frozen and backbone not in BUILT_IN
        small_share = math.floor(1e4 / options.runs_per_gpu) / 1e4  # Ray counts in steps of 0.0001.
        share = 1.0 if is_fine_tuning or options.workers else small_share
        return Request(options.workers, options.cpus, share if self.gpus else 0)

    def _workers_that_fit(self, request: Request) -> int:
        return sum(
            int(min(cpus // request.cpus, gpus / request.gpus + 1e-6 if request.gpus else math.inf))
            for cpus, gpus in self.nodes
        )

    def holds(self, request: Request) -> bool:
        return self._workers_that_fit(request) >= request.processes

    def concurrency(self, request: Request) -> int:
        """Return how many such runs fit at once. A request that can never fit is refused."""
        if not self.holds(request):
            raise UserError(
                f"A run needs {request.processes} worker(s) x ({request.cpus} CPU + {request.gpus:g} GPU), but at "
                f"most {self._workers_that_fit(request)} such worker(s) fit on {self}. Lower --workers or --cpus. "
                "If more nodes will come, say so with --cluster-gpus or --cluster-cpus."
            )
        return self._workers_that_fit(request) // request.processes
