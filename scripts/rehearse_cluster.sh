#!/usr/bin/env bash
# Rehearses cluster.yaml on one machine: `ray up` over ssh to two hosts, a job that trains on one
# and generates on the other, then `ray down`. Everything runs in new network, mount and process
# namespaces, so no packet can leave and `ray stop` sees no other process.
#
#   sudo -E scripts/rehearse_cluster.sh FOLDER [COMMAND ...]
#
# FOLDER must be new, and keeps the logs and the run. COMMAND runs once the first step is trained,
# with the dashboard at http://127.0.0.1:8265 and the token in ~/.ray/auth_token.
# Needs root, sshd, rsync, ip, curl, `make install`, and the `text` recipe's model in the cache.
set -euo pipefail

SELF=$(realpath "$0")
HEAD=192.0.2.10 WORKER=192.0.2.11
RUN=/mnt/shared/text

step() { echo "== $SECONDS s: $*"; }

wait_for() {
    local deadline=$((SECONDS + $1))
    until "${@:2}"; do
        ((SECONDS < deadline)) || { echo "gave up after $1 s on: ${*:2}" >&2; exit 1; }
        sleep 1
    done
}

on() { ssh -q -i ~/.ssh/antiphon -o StrictHostKeyChecking=no -o BatchMode=yes "$@"; }

enter() {
    mkdir "${1:?usage: $0 FOLDER [COMMAND ...]}"
    export HF_HUB_CACHE=${HF_HUB_CACHE:-${HF_HOME:-$HOME/.cache/huggingface}/hub}
    exec unshare --net --mount --pid --fork --mount-proc --kill-child \
        "$SELF" --inside "$(realpath "$1")" "${@:2}"
}

isolate() {
    mount --bind "$1" /mnt
    mkdir -p /mnt/{home/.ssh,shared,tmp}
    mount --bind /mnt/tmp /tmp
    mount -t tmpfs tmpfs /run
    mkdir /run/sshd
    { echo 'root:*:0:0::/mnt/home:/bin/bash'; grep -v ^root: /etc/passwd; } > /mnt/passwd
    printf '%s\n' '127.0.0.1 localhost' "$HEAD head" "$WORKER worker" > /mnt/hosts
    touch /mnt/resolv.conf
    for file in passwd hosts resolv.conf; do mount --bind /mnt/$file /etc/$file; done
    export HOME=/mnt/home TMPDIR=/tmp PATH=$VENV/bin:$PATH
    unset "${!RAY_@}"
    ip link set lo up
    ip link add lan up type bridge
    ip address add 192.0.2.1/24 dev lan
    ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/antiphon
    cp ~/.ssh/antiphon.pub /mnt/authorized_keys
}

add_host() {
    ip netns add "$1"
    ip link add "$1" up master lan type veth peer name eth0 netns "$1"
    ip -n "$1" address add "$2/24" dev eth0
    ip -n "$1" link set eth0 up
    ip -n "$1" link set lo up
    mkdir -p "/mnt/$1"/{home,tmp}
    ssh-keygen -q -t ed25519 -N '' -f "/mnt/$1/host_key"
    nsenter --net="/run/netns/$1" unshare --mount --pid --uts --fork --mount-proc \
        "$SELF" --host "$1" &> "/mnt/$1/sshd.log" &
    wait_for 20 on "$2" true
}

# The first process of a host. It stays, to reap the others.
host() {
    hostname "$1"
    mount --bind "/mnt/$1/home" /mnt/home
    mount --bind "/mnt/$1/tmp" /tmp
    mount -t tmpfs tmpfs /dev/shm
    "$(command -v sshd)" -De -f /dev/null -h "/mnt/$1/host_key" -o StrictModes=no -o PidFile=none \
        -o AuthorizedKeysFile=/mnt/authorized_keys \
        -o "SetEnv=HF_HUB_OFFLINE=1 HF_HUB_CACHE=$HF_HUB_CACHE PYTHONPATH=/mnt/home/antiphon" &
    wait
}

has_two_nodes() { [[ $(api api/v0/nodes | grep -o '"ALIVE"' | wc -l) == 2 ]]; }
has_trained() { [[ -s $RUN/metrics.jsonl || ! -e /proc/$1 ]]; }
has_metrics() { get {$HEAD,$WORKER}:8080/metrics | grep ^ray_antiphon_train_ > /mnt/metrics.txt; }
has_no_ray() { on "$1" "! grep -qsE 'raylet|gcs_server|ray::' /proc/[0-9]*/comm"; }
get() { curl -sf -H @<(echo "Authorization: Bearer $(< ~/.ray/auth_token)") "$@"; }
api() { get "127.0.0.1:8265/$1"; }

check_placement() {
    api 'api/v0/actors?limit=1000' | python -c '
import json, sys
actors = json.load(sys.stdin)["data"]["result"]["result"]
nodes = [[a["node_id"] for a in actors if kind in a["class_name"]] for kind in sys.argv[1:]]
assert all(nodes) and set(nodes[0]).isdisjoint(nodes[1]), nodes' RayTrainWorker :Policy-
}

rehearse() {
    cd "$(dirname "$SELF")/.."
    VENV=$(realpath .venv)
    isolate "$1"
    add_host head $HEAD
    add_host worker $WORKER
    # No registry can be reached from here, so the hosts borrow this checkout's environment.
    sed -e 's/ssh_user: .*/ssh_user: root/' \
        -e "s|make -C ~/antiphon install|ln -sfn $VENV ~/antiphon/.venv|" \
        cluster.yaml > /mnt/cluster.yaml

    step ray up
    ray get-auth-token --generate &> /dev/null
    ray up --yes --disable-usage-stats /mnt/cluster.yaml &> /mnt/up.log
    ray dashboard /mnt/cluster.yaml &> /mnt/dashboard.log &
    wait_for 180 has_two_nodes
    [[ $(curl -s -o /dev/null -w '%{http_code}' 127.0.0.1:8265/api/jobs/) == 401 ]]
    if curl -s "$HEAD:8265"; then echo "the dashboard is not on loopback" >&2; exit 1; fi

    step ray job submit
    ray job submit --address http://127.0.0.1:8265 --submission-id text -- \
        antiphon train text output=$RUN steps=3 placement.separate_nodes=true &> /mnt/job.log &
    local job=$!
    wait_for 600 has_trained $job
    [[ -s $RUN/metrics.jsonl ]] || { cat /mnt/job.log; exit 1; }
    step the first step is trained
    check_placement
    wait_for 40 has_metrics
    "${@:2}"
    wait $job || { cat /mnt/job.log; exit 1; }
    cat $RUN/metrics.jsonl

    step ray up, on the running cluster
    ray up --yes /mnt/cluster.yaml &> /mnt/up-again.log
    wait_for 180 has_two_nodes

    step ray down
    ray down --yes /mnt/cluster.yaml &> /mnt/down.log
    wait_for 30 has_no_ray $HEAD
    wait_for 180 has_no_ray $WORKER
    step passed
}

case ${1:-} in
    --inside) rehearse "${@:2}" ;;
    --host) host "$2" ;;
    *) enter "$@" ;;
esac
