"""What makes a run safe on a cluster that it shares: claims, and proof of shared storage."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorAlreadyExistsError

from placement.cluster import own_node
from runtime.errors import SettingsError

_PROBE_SECONDS = 120
# A network file system may go on saying for a moment that a new file is absent.
_VISIBLE_SECONDS = 5


class Claim:
    """Holds a name. Ray ends it with the driver that made it, so a dead driver's claim expires."""


@contextmanager
def claim(name: str, seconds: float, refusal: str) -> Iterator[None]:
    """Waits up to `seconds` for the cluster-wide `name`."""
    deadline = time.monotonic() + seconds
    # On the driver's node, so that the loss of another cannot free it.
    here = {"ray.io/node-id": own_node()}
    named = ray.remote(Claim).options(
        name=name, namespace="antiphon", num_cpus=0, label_selector=here
    )
    holder: Any = None
    while holder is None:
        try:
            holder = named.remote()
        except ActorAlreadyExistsError:
            if time.monotonic() > deadline:
                raise SettingsError(refusal) from None
            time.sleep(0.5)
    try:
        yield
    finally:
        ray.kill(holder)


def refuse_disposable(output: Path) -> None:
    if "working_dir_files" in output.resolve().parts:
        raise SettingsError(
            f"output={output} is inside the job's working folder, which Ray deletes. Set `output` "
            "to an absolute path that every node shares."
        )


def prove_shared(output: Path, inputs: Sequence[Path]) -> None:
    """Has every node find a fresh file in `output`, and the `inputs` that its workers read."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if len(nodes) == 1 and nodes[0]["NodeID"] == own_node():
        return
    marker = output / f".probe-{uuid.uuid4().hex}"
    marker.touch()
    probe = ray.remote(_unseen)
    try:
        replies = [
            probe.options(num_cpus=0, label_selector={"ray.io/node-id": node["NodeID"]}).remote(
                [marker, *inputs]
            )
            for node in nodes
        ]
        answered, _ = ray.wait(replies, num_returns=len(replies), timeout=_PROBE_SECONDS)
        for node, reply in zip(nodes, replies, strict=True):
            where = f"the node {node['NodeManagerAddress']}"
            if reply not in answered:
                raise SettingsError(f"{where} did not answer in {_PROBE_SECONDS} s")
            for path in ray.get(reply):
                what = f"the same output={output}" if path == marker else path
                raise SettingsError(f"{where} does not see {what}. Put it on shared storage.")
    finally:
        marker.unlink()


def _unseen(paths: list[Path]) -> list[Path]:
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while (unseen := [path for path in paths if not path.exists()]) and time.monotonic() < deadline:
        time.sleep(0.5)
    return unseen
