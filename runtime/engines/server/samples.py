"""Turns a server's reply into a trajectory, trusting nothing that can be checked."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from runtime.audio import Audio
from runtime.errors import TrajectoryError
from runtime.families.base import Family
from runtime.trajectory import Ids, Mask, Output, Stop, Trajectory, Version, versions_of


def read_tokens(reply: Any, stop_ids: Sequence[int], limit: int, version: Version) -> Trajectory:
    entries = reply["meta_info"]["output_token_logprobs"]
    actions = _ids([entry[1:2] for entry in entries])
    logprobs = np.array([entry[0] for entry in entries], np.float32)
    stops = np.isin(actions[:, 0], stop_ids)
    if stops[:-1].any() or not (stops[-1] or len(actions) == limit):
        raise TrajectoryError(
            f"the sample ends after {len(actions)} of {limit} tokens, which is not at its first "
            f"stop id {list(stop_ids)}. Does the server have the same model and enough context?"
        )
    stop = Stop.FINISHED if stops[-1] else Stop.TRUNCATED
    mask = np.ones_like(actions, np.bool_)
    return Trajectory(actions, mask, logprobs, versions_of(version, len(actions)), stop)


def read_trace(reply: Any, family: Family, version: Version) -> Trajectory:
    """Reads an `omni_rollout` of codebook rows, and the audio that came with it."""
    trace = reply["meta_info"]["omni_rollout"]
    if trace["version"] not in (1, 2):
        raise TrajectoryError(f"the trace has version {trace['version']}; known are 1 and 2")
    (stream,) = trace["action_streams"]
    actions = _ids(stream["actions"])
    if (actions.shape[1], stream["vocab_size"]) != (family.cells, family.choices):
        raise TrajectoryError(
            f"the server samples {actions.shape[1]} codebooks of {stream['vocab_size']} codes, and "
            f"the model has {family.cells} of {family.choices}"
        )
    if trace["version"] == 1:
        # Its own mask marks audio, not sampling: it leaves out the decision to stop.
        mask, is_finished = _follow_rules(family, actions)
        cells = np.array(stream["logprobs"], np.float32)
    else:
        # This sampler also forces end codes, so only its own mask is right.
        mask = np.array(stream["action_mask"], np.bool_)
        cells = np.array(stream["policy_logprobs"], np.float32)
        is_finished = reply["meta_info"]["finish_reason"]["type"] == "stop"
    if not actions.shape == mask.shape == cells.shape == tuple(stream["shape"]):
        raise TrajectoryError("the trace's actions, mask and log-probabilities differ in shape")
    return Trajectory(
        actions,
        mask,
        np.where(mask, cells, 0).sum(axis=1, dtype=np.float32),
        versions_of(version, len(actions)),
        Stop.FINISHED if is_finished else Stop.TRUNCATED,
        Output(audio=Audio(base64.b64decode(reply["audio"]["data"], validate=True))),
    )


def _ids(rows: Any) -> Ids:
    ids = np.array(rows)
    if ids.ndim != 2 or not ids.size or ids.dtype.kind != "i" or np.abs(ids).max() >= 2**31:
        raise TrajectoryError("the sample is not rows of integer ids")
    return ids.astype(np.int32)


def _follow_rules(family: Family, actions: Ids) -> tuple[Mask, bool]:
    """`replay` for all rows at once, which works because the rules' memory is set only once."""
    steps, rows = torch.arange(len(actions)), torch.tensor(actions, dtype=torch.long)
    sets = family.move(steps, rows, torch.zeros_like(steps)).memory
    first = (sets != 0).int().argmax()
    move = family.move(steps, rows, torch.where(steps > first, sets[first], 0))
    if not torch.equal(move.actions, rows):
        raise TrajectoryError("the sample lacks its forced cells")
    if move.finished[:-1].any():
        raise TrajectoryError("the sample goes on after its stop")
    return move.sampled.numpy(), bool(move.finished[-1])
