"""A loopback cluster of two nodes with a dashboard, and a user's ways of reaching it.

It runs in a process of its own, because the tests' process may be connected to another cluster.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import requests

from tests.support.runs import command, wait_until

GPUS = 2, 1
"""Of the head and the second node. They are only numbers: no test computes on them."""
_RAY = Path(sys.executable).with_name("ray")


class TwoNodes:
    def __init__(self, dashboard, metrics_ports, environment):
        self.dashboard, self._metrics, self.environment = dashboard, metrics_ports, environment

    def get(self, path):
        return self._fetch(f"{self.dashboard}/{path}").json()

    def gauge(self, name, run):
        """Returns what Prometheus would scrape for the runs whose names start with `run`."""
        pages = (self._fetch(f"http://127.0.0.1:{port}/metrics").text for port in self._metrics)
        found = re.findall(rf'^{name}{{.*run="{run}.*}} (\S+)$', "".join(pages), re.MULTILINE)
        return list(map(float, found))

    def apps(self):
        return self.get("api/serve/applications/")["applications"]

    def actors(self):
        listed = self.get("api/v0/actors?limit=1000")["data"]["result"]["result"]
        return [actor for actor in listed if actor["state"] != "DEAD"]

    def job(self, *arguments):
        """Runs `ray job`."""
        environment = self.environment | {"RAY_ADDRESS": self.dashboard}
        return _finish([_RAY, "job", *arguments], environment)

    def antiphon(self, *arguments):
        return self.python("-m", "antiphon", *arguments)

    def python(self, *arguments):
        return _finish([sys.executable, *arguments], self.environment)

    def driver(self, *arguments):
        return command(*arguments, env=self.environment)

    def _fetch(self, url):
        token = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        reply = requests.get(url, headers=token, timeout=60)
        reply.raise_for_status()
        return reply


def _finish(line, environment):
    return subprocess.run(
        list(map(str, line)), env=environment, text=True, capture_output=True, timeout=300
    )


@contextmanager
def two_nodes():
    environment = os.environ | {"PATH": f"{_RAY.parent}{os.pathsep}{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", __name__], env=environment, **pipes) as head:
        dashboard, ports, variables = json.loads(head.stdout.readline())
        yield TwoNodes(dashboard, ports, environment | variables)


def _serve():
    """Lasts until its input is closed, which the death of the tests' process does too."""
    from placement.cluster import private_cluster  # isort: skip

    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.utils import write_ray_address

    # Jobs go through a node's agent, whose usual port another cluster on this machine may hold.
    any_port = partial(RayParams, dashboard_agent_listen_port=0)
    with (
        patch("ray._private.parameter.RayParams", any_port),
        tempfile.TemporaryDirectory(prefix="ray-") as logs,
        private_cluster(
            include_dashboard=True, dashboard_port=0, num_gpus=GPUS[0], _temp_dir=logs
        ) as head,
    ):
        address = head.address_info["gcs_address"]
        # Jobs find their cluster by this file when the machine runs several.
        write_ray_address(address, logs)
        # As in `ray.cluster_utils`. `ray start` adds no node to a cluster that is kept on loopback.
        second = any_port(
            gcs_address=address,
            num_cpus=8,
            num_gpus=GPUS[1],
            # In one folder, each node would replace the other's copy of a job's files.
            temp_dir=f"{logs}/2",
            object_store_memory=2**28,
            include_log_monitor=False,
            node_manager_port=0,
        )
        Node(second, head=False, shutdown_at_exit=False)
        wait_until(lambda: len(ray.nodes()) == 2, 30)
        variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        variables["RAY_ADDRESS"] = address
        ports = [node["MetricsExportPort"] for node in ray.nodes()]
        print(json.dumps([f"http://{head.dashboard_url}", ports, variables]), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve()
