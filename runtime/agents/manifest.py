"""Checks an attempt's receipt against its staged calls, and joins them into one prefix tree."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runtime.agents.capture import Coords, Record, Served
from runtime.errors import TrajectoryError
from runtime.storage.staging import Staging
from runtime.trajectory import Ids, Output, Stop, Trajectory, Version

Manifest = list[dict[str, Any]]


def verify(receipt: Sequence[Served], staging: Staging) -> tuple[list[Record], Manifest]:
    """Returns the calls, parents first, in an order that timing has no part in."""
    verified: dict[str | None, tuple[Ids, Coords | None]] = {None: (np.zeros(0, np.int32), None)}
    records, manifest = [], []
    for served in sorted(receipt, key=lambda row: (row.coords.prev_len, row.coords.chain_hash)):
        record = staging.read(served.coords.staging_key)
        where = staging.folder / record.key
        if record.parent_call_id not in verified:
            raise TrajectoryError(f"{where} continues a call that is not in the receipt")
        before, parent = verified[record.parent_call_id]
        coords = record.coords(before, parent)
        staged = vars(coords) | {"response_id": (record.extras or {}).get("response_id")}
        claimed = vars(served.coords) | {"response_id": served.response_id}
        if wrong := [key for key in staged if staged[key] != claimed[key]]:
            raise TrajectoryError(f"{where} is not the call that was served: {', '.join(wrong)}")
        verified[record.model_call_id] = np.append(before, record.shown + record.sampled), coords
        records.append(record)
        manifest.append(staged)
    return records, manifest


@dataclass(slots=True)
class _Node:
    token: int
    version: Sequence[int]
    logprob: float | None = None
    """None for a token that was only shown."""
    children: list["_Node"] = field(default_factory=list)

    def add(self, child: "_Node") -> "_Node":
        self.children.append(child)
        return child


def join(records: Sequence[Record], stop: Stop, output: Output, latest: Version) -> Trajectory:
    """Every sampled token gets a row of its own, after exactly the tokens that it was sampled on.

    A shown token reuses a row that has the same history. So a retry, a rewritten history and a
    sub-agent are all just forks. An attempt that made no call is one row that trains nothing.
    """
    root = _Node(0, latest)
    last: dict[str | None, _Node] = {None: root}
    for record in records:
        assert record.extras
        node, versions = last[record.parent_call_id], record.extras["versions"]
        for token in record.shown:
            known = next((child for child in node.children if child.token == token), None)
            node = known or node.add(_Node(token, versions[0]))
        for token, version, logprob in zip(record.sampled, versions, record.logprobs, strict=True):
            node = node.add(_Node(token, version, logprob))
        last[record.model_call_id] = node
    rows: list[tuple[_Node, int]] = []
    pending = [(node, -1) for node in root.children or [dataclasses.replace(root)]]
    while pending:
        rows.append(pending.pop())
        pending += [(child, len(rows) - 1) for child in rows[-1][0].children]
    return Trajectory(
        actions=np.array([[node.token] for node, _ in rows], np.int32),
        mask=np.array([[node.logprob is not None] for node, _ in rows]),
        logprobs=np.array([node.logprob or 0 for node, _ in rows], np.float32),
        versions=np.array([node.version for node, _ in rows], np.int32),
        stop=stop,
        output=output,
        parents=np.array([parent for _, parent in rows], np.int32),
    )
