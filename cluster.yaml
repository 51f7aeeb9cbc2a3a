# A CPU head and autoscaling spot GPU workers on AWS. Edit the five lines marked EDIT, then, from this folder:
#   ray up cluster.yaml
# docs/recipes/cluster.md has the rest. Eight workers need a quota of 64 vCPUs for "All G and VT Spot Instance Requests".
cluster_name: cbmsweep
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1  # EDIT: where your security group, file system and image are.
  availability_zone: us-east-1a,us-east-1b  # EDIT: only zones where the file system has a mount target.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}
    node_config:
      <<: &machine
        # EDIT: a Deep Learning Base GPU AMI with Ubuntu 24.04. The torch in constraints.txt is built for CUDA 13,
        # which needs NVIDIA's driver 580 or later.
        ImageId: ami-00000000000000000
        # EDIT: a group that admits port 22 from your own address, and all traffic from the group itself.
        # Without one, Ray makes a group whose port 22 is open to the world.
        SecurityGroupIds: [sg-00000000000000000]
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
      InstanceType: m6i.xlarge
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}

# Not all of `.`: Ray hashes every file below a mount, also those that rsync leaves out. Add your own studies here.
file_mounts:
  ~/cbmsweep/analysis: analysis
  ~/cbmsweep/cbmcore: cbmcore
  ~/cbmsweep/examples: examples
  ~/cbmsweep/sweeps: sweeps
  ~/cbmsweep/constraints.txt: constraints.txt
  ~/cbmsweep/pyproject.toml: pyproject.toml
  ~/cbmsweep/LICENSE: LICENSE
  ~/cbmsweep/README.md: README.md
rsync_exclude: ["**/__pycache__"]
cluster_synced_files: []

setup_commands:
  # A new machine is still updating itself, and holds apt's locks. train.compile needs gcc and Python's headers.
  - >-
    sudo timeout 600 sh -c 'until apt-get update -q &&
    apt-get install -qy build-essential nfs-common python3-dev python3-venv tmux; do sleep 5; done'
  # EDIT: an EFS file system whose mount targets are in that security group. It holds the data and the results.
  - >-
    sudo mkdir -p /mnt/shared && (mountpoint -q /mnt/shared ||
    sudo mount -t nfs4 -o nfsvers=4.1,hard,lookupcache=positive fs-00000000000000000.efs.us-east-1.amazonaws.com:/ /mnt/shared)
  - sudo chown "$USER" /mnt/shared && mkdir -p /mnt/shared/results
  - ln -sfn /mnt/shared/results ~/cbmsweep/results && ln -sfn /mnt/shared/results ~/results
  # The head downloads each dataset and each encoder once, for all nodes.
  - grep -q CBMSWEEP_DOWNLOADS ~/.bashrc || echo 'export CBMSWEEP_DOWNLOADS=/mnt/shared/downloads HF_HUB_CACHE=/mnt/shared/hub' >> ~/.bashrc
  - test -d ~/venv || python3 -m venv ~/venv
  - cd ~/cbmsweep && ~/venv/bin/pip install -q -c constraints.txt -e '.[clip,hf,watch]' boto3
  - grep -q venv/bin/activate ~/.bashrc || echo 'source ~/venv/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address="$RAY_HEAD_IP:6379" --disable-usage-stats
