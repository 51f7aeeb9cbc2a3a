"""Filling the feature caches of a cluster's nodes, with each shard extracted on only one of them."""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import ray

from cbmcore.runtime.progress import progress

NODE_LOST = (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError, ray.exceptions.ObjectLostError)


def share_out(key: str, starts: Iterable[int], missing: Mapping[Any, set[int]]) -> None:
    """Extract each missing shard on one node, and send it to the others.

    `missing` has the shards that each node lacks.

    A finished shard goes to every node at once, so a lost node costs only the shard that it was working on.
    """
    waiting = deque(start for start in starts if any(start in shards for shards in missing.values()))
    alive = list(missing)
    deliveries = []
    working: dict[Any, tuple[Any, int]] = {}
    for _ in progress(range(len(waiting)), "Extracting features on every node", len(waiting)):
        while alive:
            busy = [node for node, _ in working.values()]
            for node in (node for node in alive if node not in busy):
                start = _next_shard(node, waiting, alive, missing)
                if start is not None:
                    waiting.remove(start)
                    working[node.shard.remote(key, start)] = node, start
            (done,), _ = ray.wait(list(working))
            node, start = working.pop(done)
            try:
                shard = ray.put(ray.get(done))  # Now it no longer depends on that node.
            except NODE_LOST:
                alive.remove(node)
                waiting.append(start)
                continue
            lacking = [other for other in alive if other is not node and start in missing[other]]
            deliveries += [other.keep.remote(key, start, shard) for other in lacking]
            break
    for delivery in deliveries:
        with suppress(*NODE_LOST):
            ray.get(delivery)


def _next_shard(node: Any, waiting: deque[int], alive: list[Any], missing: Mapping[Any, set[int]]) -> int | None:
    """Choose a node's next shard: one that it holds already, or else one that no node has."""
    held = (start for start in waiting if start not in missing[node])
    new = (start for start in waiting if all(start in missing[other] for other in alive))
    return next(held, next(new, None))
