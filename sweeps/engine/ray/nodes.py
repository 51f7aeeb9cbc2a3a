"""Waiting for nodes: what is missing, why the autoscaler can't get it, and when to give up."""

import math
import time
from collections.abc import Sequence

import ray

from cbmcore.config.errors import UserError
from sweeps.engine.planning.capacity import Capacity
from sweeps.engine.planning.job import Request
from sweeps.engine.ray import internals
from sweeps.engine.ray.autoscaler_log import AutoscalerLog

_SECONDS_BETWEEN_QUESTIONS = 5


def live_capacity() -> Capacity:
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return Capacity(tuple((node.get("CPU", 0), node.get("GPU", 0)) for node in resources))


class NodeWatch:
    """Says what the cluster lacks while runs wait for it, and gives up after a timeout."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._stalled_since: float | None = None
        self._reason = ""
        self._next_question = 0.0
        self._log = AutoscalerLog(internals.logs_folder())

    def shortage(self, waiting: Sequence[Request], placed: Sequence[Request]) -> str | None:
        """Say what the cluster lacks for these runs. Raise once it has held none of them for the whole timeout."""
        present = live_capacity() if waiting else None
        missing = _missing([*waiting, *placed], present) if present else None
        if present is None or placed or any(map(present.holds, waiting)):
            self._stalled_since = None
        else:
            self._stalled_since = self._stalled_since or time.monotonic()
            missing = missing or f"a node with {waiting[0].cpus} CPUs and {waiting[0].gpus:g} GPUs"
        if missing is None:
            if self._reason:
                self._log.forget()
                self._reason = ""
                self._next_question = 0.0
            return None
        if time.monotonic() >= self._next_question:
            self._reason = self._log.failure() or _autoscalers_activity()
            self._next_question = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
        if self._stalled_since and time.monotonic() - self._stalled_since > self._timeout:
            raise UserError(
                f"Gave up waiting for {missing} after {self._timeout:g} s. {self._reason} "
                "--node-timeout SECONDS waits longer."
            )
        return f"The sweep is waiting for {missing}. {self._reason}"


def _missing(requests: Sequence[Request], present: Capacity) -> str | None:
    gpus = sum(request.gpus * request.processes for request in requests) - present.gpus
    cpus = sum(request.cpus * request.processes for request in requests) - present.cpus
    for name, amount in (("GPU", gpus), ("CPU", cpus)):
        count = math.ceil(amount - 1e-3)
        if count > 0:
            return f"{count} {name}{'s' if count > 1 else ''}"
    return None


def _autoscalers_activity() -> str:
    try:
        status = internals.autoscaler_status()
    except ray.exceptions.RpcError:
        return "The autoscaler doesn't answer."
    if status.pending_launches or status.pending_nodes:
        return "The autoscaler is starting nodes."
    return "No autoscaler reports that it is starting a node: see `ray status`, or the pods' events on Kubernetes."
