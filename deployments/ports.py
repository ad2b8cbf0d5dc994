"""Keeps a Serve replica off the interfaces that the cluster does not use."""

from typing import Any

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def listen_on_node_address() -> None:
    """Call from a deployment's constructor, which runs just before Serve opens the port.

    Serve gives each replica a gRPC port on every interface, and has no setting for it. On a
    private cluster the node's address is loopback.
    """

    def add_port(server: Any, _: str) -> Any:
        return add_port_to_grpc_server(server, build_address(ray.util.get_node_ip_address(), 0))

    vars(replica)["add_port_to_grpc_server"] = add_port
