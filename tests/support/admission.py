"""A driver that takes logical GPUs as `serve up` does, and prints what later runs are told."""

import json
import os
import sys

from placement.cluster import cluster, free_gpus  # isort: skip

import antiphon
from deployments import apps
from deployments.ports import listen_on_node_address
from placement.plan import Spot
from tests.support.runs import wait_until


class Tenant:
    def __init__(self):
        listen_on_node_address()


def refusal(start, *overrides):
    try:
        start(sys.argv[1], *overrides)
    except antiphon.AntiphonError as error:
        return str(error)


def free():
    return sorted(free_gpus().values())


with cluster():
    # Like a local disk, this path leads somewhere else for the other processes.
    local = f"/proc/self/fd/{os.open(os.path.dirname(sys.argv[1]), os.O_RDONLY)}/local"
    seen = {"unseen output": refusal(antiphon.train, f"output={local}")}
    apps.start_serve()
    tenant = apps.App(Tenant, (), "Tenant")
    apps.deploy({"tenant": (tenant, Spot(gpus=2).actor_options(()))})
    apps.wait_until_placed(["tenant"], 120)
    wait_until(lambda: free() == [0, 1], 30)
    seen["train"] = refusal(antiphon.train, "device=cuda", "engine.gpus=1")
    seen["serve"] = refusal(antiphon.serve_up, "device=cuda", "engine.replicas=2", "serve.name=big")
    seen["free after"], seen["apps after"] = free(), list(apps.running(""))
    apps.remove(["tenant"])
    wait_until(lambda: free() == [1, 2], 30)
print(json.dumps(seen))
