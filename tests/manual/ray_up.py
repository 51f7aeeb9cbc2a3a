"""`make test-cluster`: a real `ray up` over SSH, with cluster.yaml's own start commands, then a sweep and `ray down`.

Two hosts and the launcher each get a network namespace, joined by a bridge that leads nowhere else. A host also has
its own processes, home and /tmp, so `ray stop` there can't touch this machine's.
"""

import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
import yaml

from support import ROOT, blobs, wait_for

HOSTS = {"head": "10.77.0.2", "worker": "10.77.0.3"}
BIN = Path(sys.executable).parent


def sh(command):
    subprocess.run(command, shell=True, check=True)


@pytest.fixture
def network():
    assert os.geteuid() == 0, "needs root"
    assert all(map(shutil.which, ("sshd", "ssh", "rsync", "ip"))), "needs sshd, rsync and iproute2"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        spaces = {name: f"cbm{os.getpid()}-{name}" for name in ("launcher", *HOSTS)}
        for space in spaces.values():
            sh(f"ip netns add {space} && ip -n {space} link set lo up")
            stack.callback(sh, f"ip netns pids {space} | xargs -r kill -9; ip netns delete {space}")
        hub = f"ip -n {spaces['launcher']}"
        sh(f"{hub} link add hub type bridge && {hub} addr add 10.77.0.1/24 dev hub && {hub} link set hub up")
        sh(f"ssh-keygen -q -t ed25519 -N '' -f {folder}/key")
        for name, address in HOSTS.items():
            own, home = f"ip -n {spaces[name]}", folder / name
            sh(
                f"{hub} link add {name} type veth peer name eth0 netns {spaces[name]} && {hub} link set {name} master "
                "hub up"
            )
            sh(
                f"{own} addr add {address}/24 dev eth0 && {own} link set eth0 up && {own} route add default via "
                "10.77.0.1"
            )
            home.mkdir()
            variables = f"PATH={BIN}:$PATH RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 GLOO_SOCKET_IFNAME=eth0"
            (home / ".bashrc").write_text(f"export {variables}\n")
            (home / "passwd").write_text(f"root:*:0:0::{home}:/bin/bash\nsshd:*:199:65534::/run/sshd:/bin/false\n")
            (home / "hosts").write_text(
                "127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in HOSTS.items())
            )
            (home / "resolv.conf").write_text("nameserver 127.0.0.1\n")
            options = (
                f"-f /dev/null -h {folder}/key -o AuthorizedKeysFile={folder}/key.pub -o StrictModes=no -o PidFile=none"
            )
            binds = "; ".join(f"mount --bind {home}/{file} /etc/{file}" for file in ("passwd", "hosts", "resolv.conf"))
            boot = (
                f"hostname {name}; {binds}; mount -t tmpfs t /tmp; mount -t tmpfs t /run; mkdir /run/sshd; "
                f"{shutil.which('sshd')} -D {options} & wait"
            )
            isolate = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
            subprocess.Popen(["ip", "netns", "exec", spaces[name], *isolate, "bash", "-ec", boot])
            wait_for(
                lambda name=name: (
                    b":22 " in subprocess.check_output(["ip", "netns", "exec", spaces[name], "ss", "-ltn"])
                ),
                20,
            )
        yield folder, spaces


def test_ray_up_a_sweep_and_ray_down(network):
    folder, spaces = network
    shipped = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    config = {key: shipped[key] for key in ("cluster_name", "head_start_ray_commands", "worker_start_ray_commands")} | {
        "provider": {"type": "local", "head_ip": HOSTS["head"], "worker_ips": [HOSTS["worker"]]},
        "auth": {"ssh_user": "root", "ssh_private_key": str(folder / "key")},
        "min_workers": 1,
        "max_workers": 1,
    }
    (folder / "ssh.yaml").write_text(yaml.safe_dump(config))
    environment = os.environ | {"HOME": str(folder), "RAY_TMPDIR": str(folder), "RAY_USAGE_STATS_ENABLED": "0"}
    environment["RAY_UP_enable_autoscaler_v2"] = "0"  # The newer autoscaler never starts the local provider's workers.

    def ray(verb, *arguments):
        command = ["ip", "netns", "exec", spaces["launcher"], BIN / "ray", verb, folder / "ssh.yaml", *arguments]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=400, stdin=subprocess.DEVNULL
        )
        print(done.stdout[-1500:], done.stderr[-500:])
        return done.returncode, done.stdout

    def raylets():
        pids = [
            pid
            for name in HOSTS
            for pid in subprocess.check_output(["ip", "netns", "pids", spaces[name]], text=True).split()
        ]
        return (
            subprocess.run(["ps", "-o", "comm=", *pids], capture_output=True, text=True).stdout.split().count("raylet")
        )

    assert ray("up", "-y", "--no-config-cache", "--disable-usage-stats")[0] == 0
    wait_for(lambda: raylets() == 2, 240)

    # The study file exists on the head alone, so it can reach the worker only through Ray.
    shutil.copy(ROOT / "examples/tanh_cbm.py", folder / "head")
    status, output = ray(
        "exec", f"python tanh_cbm.py --preset smoke --seeds 3 --set data.samples=480 --out {folder}/shared"
    )
    assert status == 0
    assert "on 2 node(s)" in output
    assert pd.read_parquet(folder / "shared/runs").status.tolist() == ["done"] * 12
    assert any((folder / "worker/.cache/cbmsweep/pixels").glob("*.npy"))

    # Each worker takes a whole host, so this DDP run crosses the network.
    cpus = len(os.sched_getaffinity(0))
    blobs().to_csv(folder / "table.csv", index=False)
    sweep = (
        "cbmsweep run custom --preset smoke --arm cbm --set model.dropout=0 --set train.lr=0.01 --set "
        "model.concept_weight=1"
    )
    assert ray("exec", f"{sweep} --data {folder}/table.csv --workers 2 --cpus {cpus} --out {folder}/ddp")[0] == 0
    assert pd.read_parquet(folder / "ddp/runs").workers.tolist() == [2]

    # A host's /tmp is its own, so neither data nor results may live there.
    node = rf"Node worker \({HOSTS['worker']}, [0-9a-f]{{6}}\)"
    _, output = ray("exec", f"cp {folder}/table.csv /tmp && {sweep} --data /tmp/table.csv --out {folder}/other")
    assert re.search(f"{node}: --data /tmp/table.csv does not exist", output)
    _, output = ray("exec", f"{sweep} --data {folder}/table.csv --out /tmp/out")
    assert re.search(f"{node}: what it writes to /tmp/out doesn't arrive here", output)

    assert ray("down", "-y")[0] == 0
    wait_for(lambda: raylets() == 0, 60)


def test_the_slurm_recipes_command_on_both_hosts(network):
    """`srun` starts one copy on each host. Here SSH does."""
    folder, spaces = network
    sweep = f"cbmsweep run minimal_spiral --preset smoke --out {folder}/shared"
    command = f"ray symmetric-run --address head:6379 --min-nodes 2 --disable-usage-stats --num-cpus 1 -- {sweep}"
    token = f"RAY_AUTH_MODE=token RAY_AUTH_TOKEN={secrets.token_hex(32)}"
    ssh = ["ip", "netns", "exec", spaces["launcher"], "ssh", "-i", folder / "key", "-F", "none"]
    ssh += ["-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null"]
    copies = [
        subprocess.Popen([*ssh, address, f"source ~/.bashrc; {token} {command}"], stdout=subprocess.PIPE, text=True)
        for address in HOSTS.values()
    ]
    assert "on 2 node(s)" in copies[0].communicate(timeout=240)[0]
    assert pd.read_parquet(folder / "shared/runs").status.tolist() == ["done"] * 2
