"""What a cluster has or can start, and what each run asks of it. Nothing here starts Ray."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import yaml

from cbmcore.base.errors import UserError
from cbmcore.models.parts.small_networks import BUILT_IN
from sweeps.engine.planning.job import Request
from sweeps.engine.planning.options import Options


@dataclass(frozen=True)
class Capacity:
    nodes: tuple[tuple[float, float], ...]
    """The CPUs and GPUs of each node."""

    @classmethod
    def of_autoscaler(cls) -> Self | None:
        """At full scale, from the config that `ray up` leaves on the head. None for a fixed set of machines."""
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

    def __str__(self) -> str:
        cpus = sum(cpus for cpus, _ in self.nodes)
        return f"{len(self.nodes)} node(s) with {cpus:g} CPUs and {self.gpus:g} GPUs"

    def request(self, backbone: str, frozen: bool, options: Options) -> Request:
        """Fine-tuning on GPUs takes whole ones through Ray Train. Small runs share a GPU."""
        is_fine_tuning = self.gpus > 0 and not frozen and backbone not in BUILT_IN
        workers = options.workers or (1 if is_fine_tuning else 0)
        share = 1.0 if workers else math.floor(1e4 / options.runs_per_gpu) / 1e4  # Ray counts in steps of 0.0001.
        return Request(workers, options.cpus, share if self.gpus else 0)

    def concurrency(self, request: Request) -> int:
        """How many such runs fit at once. A request that can never fit is refused."""
        per_node = [
            int(min(cpus // request.cpus, gpus / request.gpus + 1e-6 if request.gpus else math.inf))
            for cpus, gpus in self.nodes
        ]
        workers = max(request.workers, 1)
        if sum(per_node) < workers:
            raise UserError(
                f"A run needs {workers} worker(s) x ({request.cpus} CPU + {request.gpus:g} GPU), but at most "
                f"{sum(per_node)} such worker(s) fit on {self}. Lower --workers or --cpus."
            )
        return sum(per_node) // workers
