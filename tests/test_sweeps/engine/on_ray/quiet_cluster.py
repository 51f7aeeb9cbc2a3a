"""A Ray cluster on loopback. It prints its address and its dashboard's, and then obeys a command a line."""

import os
import subprocess
import sys
from pathlib import Path

assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
assert (Path.home() / "ray_bootstrap_config.yaml").exists(), "without it, Ray asks the clouds' metadata services"

# Only once the start is known to be quiet:
from ray.cluster_utils import Cluster  # noqa: E402

small = {"object_store_memory": 100 * 2**20, "dashboard_agent_listen_port": 0, "num_cpus": 1}
quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
head = {"include_dashboard": "dashboard" in sys.argv, "dashboard_host": "127.0.0.1", "dashboard_port": 0}
cluster = Cluster(initialize_head=True, head_node_args={"_system_config": quick, "no_monitor": True} | head | small)
print(cluster.address, cluster.webui_url, flush=True)
for line in sys.stdin:
    command, _, text = line.strip().partition(" ")
    if command == "add":
        node = cluster.add_node(num_gpus=int(text), **small)
    elif command == "kill":
        cluster.remove_node(node, allow_graceful=False)
    elif command == "refuse":
        script = Path(__file__).with_name("autoscaler_failures.py")
        subprocess.run([sys.executable, script, cluster.head_node.get_logs_dir_path(), "refuse"], check=True)
    print("done", flush=True)
cluster.shutdown()
