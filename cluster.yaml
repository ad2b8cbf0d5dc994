# A Ray cluster on hosts that you own. Set the addresses and the ssh user, then run
# `ray up cluster.yaml` from this folder. docs/cluster.md says what the hosts need.
cluster_name: antiphon

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  ssh_user: ubuntu
  # It is copied to the head, which starts the workers with it. Make one for this cluster alone.
  ssh_private_key: ~/.ssh/antiphon

# `ray up` copies your ~/.ray/auth_token to every node.
auth_mode: token

# Named one by one: `ray up` reads all of a mounted folder, and `.` would include .venv and runs.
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
  - make -C ~/antiphon install
  # Ray reads ~/.bashrc before every command, so this puts `ray` and `antiphon` on the path of jobs.
  - grep -qs antiphon/.venv ~/.bashrc || echo 'PATH=~/antiphon/.venv/bin:$PATH' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # With this record of an earlier cluster, the head would take its workers for started.
  - rm -f /tmp/ray/cluster-antiphon.state
  # Even with statistics off, a head sends one report unless the URL is empty. It asks no cloud
  # metadata service, because `ray up` has written ~/ray_bootstrap_config.yaml.
  # Version 2 of the autoscaler never starts the workers of a `local` provider.
  - >-
    ulimit -n hard; RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL= RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --metrics-export-port=8080
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n hard; ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
