# NOT RUN: only checked against Ray's schema. It rents two GPU machines.
# Set the values in capitals, then run `ray up docs/cluster/aws.yaml` from the repository's root.
cluster_name: antiphon
max_workers: 1

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu
auth_mode: token

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: g6e.4xlarge
      # Ubuntu 24.04 with an NVIDIA driver, make, python3-pip and nfs-common.
      ImageId: IMAGE_ID
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  worker:
    # A run is refused unless its GPUs are there, so it never makes the cluster grow.
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config: *machine

file_mounts:
  ~/antiphon/actors: actors
  ~/antiphon/antiphon: antiphon
  ~/antiphon/deployments: deployments
  ~/antiphon/placement: placement
  ~/antiphon/runtime: runtime
  ~/antiphon/.python-version: .python-version
  ~/antiphon/Makefile: Makefile
  ~/antiphon/README.md: README.md
  ~/antiphon/pyproject.toml: pyproject.toml
  ~/antiphon/requirements.lock: requirements.lock
rsync_exclude: [__pycache__]

setup_commands:
  # An EFS file system that the nodes may reach, and that `ubuntu` may write to.
  - mountpoint -q /shared || (sudo mkdir -p /shared && sudo mount -t nfs4 EFS_HOST:/ /shared)
  - make -C ~/antiphon install
  - grep -qs antiphon/.venv ~/.bashrc || echo 'PATH=~/antiphon/.venv/bin:$PATH' >> ~/.bashrc

head_setup_commands:
  # The head starts the workers through AWS's API.
  - python3 -m pip --python ~/antiphon/.venv/bin/python install boto3

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n hard; RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n hard; ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
