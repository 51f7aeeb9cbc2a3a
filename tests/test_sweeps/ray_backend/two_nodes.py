"""A two-node Ray cluster on loopback. It prints its address, and kills its second node when it reads a line."""

import os
import sys
from pathlib import Path

assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
assert (Path.home() / "ray_bootstrap_config.yaml").exists(), "without it, Ray asks the clouds' metadata services"

from ray.cluster_utils import Cluster  # noqa: E402  Only once the start is known to be quiet.

small = {"object_store_memory": 100 * 2**20, "include_dashboard": False}
quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "_system_config": quick, **small})
second = cluster.add_node(num_cpus=1, **small)
print(cluster.address, flush=True)
if sys.stdin.readline():
    cluster.remove_node(second, allow_graceful=False)
    sys.stdin.read()
cluster.shutdown()
