"""Makes Ray's own autoscaler classes fail, as its monitor process would run them, and log it in the folder given.

    python autoscaler_failures.py FOLDER refuse|launch|setup

No cloud is asked: the provider is a mock, and the setup commands run on this machine.
"""

import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import MagicMock

from ray._private.ray_constants import LOGGER_FORMAT
from ray._private.ray_logging import setup_component_logger
from ray.autoscaler._private.updater import NodeUpdater
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.v2.instance_manager.node_provider import NodeProviderAdapter

folder, event = Path(sys.argv[1]), sys.argv[2]
setup_component_logger(
    logging_level="INFO",
    logging_format=LOGGER_FORMAT,
    log_dir=str(folder),
    filename="monitor.log",
    max_bytes=0,
    backup_count=0,
)
provider = MagicMock()

if event == "setup":
    provider.is_terminated.return_value = False
    provider.node_tags.return_value = {}
    provider.get_command_runner().run = lambda command, **_: subprocess.check_output(command, shell=True)
    provider.get_command_runner().run_init.return_value = False
    commands = ["true", "test -d /no/such/share", "echo never"]
    with (
        (folder / "monitor.out").open("a") as out,
        (folder / "monitor.err").open("a") as err,
        redirect_stdout(out),
        redirect_stderr(err),
        suppress(subprocess.CalledProcessError),
    ):
        NodeUpdater("i-1", {"type": "mock"}, provider, {}, "c", {}, [], commands, [], "hash", "hash", False).run()
else:
    if event == "refuse":
        refusal = NodeLaunchException("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded", None)
        provider.create_node_with_resources_and_labels.side_effect = refusal
    reader = MagicMock()
    reader.get_cached_autoscaling_config().get_cloud_node_config.return_value = {}
    reader.get_cached_autoscaling_config().get_config = lambda key, default: default
    NodeProviderAdapter(provider, reader)._launch_nodes_by_type("gpu", 1, "request")
