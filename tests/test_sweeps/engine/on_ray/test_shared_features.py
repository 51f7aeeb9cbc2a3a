"""Real Ray actors stand for three nodes. `benchmarks/features.py` does the same with real nodes and a real network."""

import json
import subprocess
import sys

SCRIPT = """
import json, os
from sweeps.engine import cluster

class Node:
    def __init__(self, cache, dies):
        self.cache, self.dies, self.extracted = cache, dies, []

    def shard(self, key, start):
        if self.dies:
            os._exit(1)
        if start not in self.cache:
            self.extracted.append(start)
        return self.cache.setdefault(start, f"{key} {start}")

    def keep(self, key, start, features):
        self.cache[start] = features

    def contents(self):
        return self.extracted, [self.cache[start] for start in sorted(self.cache)]

with cluster.connected(None):
    import ray
    from sweeps.engine.ray.shared_features import share_out

    start = ray.remote(num_cpus=0)(Node).remote
    lost, empty, begun = start({}, True), start({}, False), start({5: "k 5"}, False)
    share_out("k", range(6), {lost: set(range(6)), empty: set(range(6)), begun: set(range(5))})
    print(json.dumps(ray.get([node.contents.remote() for node in (empty, begun)])))
"""


def test_each_shard_is_extracted_once_and_reaches_every_node_that_is_left():
    output = subprocess.run([sys.executable, "-c", SCRIPT], check=True, capture_output=True, text=True).stdout
    (first, first_cache), (second, second_cache) = json.loads(output.splitlines()[-1])
    assert first
    assert sorted(first + second) == [0, 1, 2, 3, 4]
    assert first_cache == second_cache == [f"k {start}" for start in range(6)]
