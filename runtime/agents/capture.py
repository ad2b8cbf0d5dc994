"""The exact tokens of an agent's call, and their hashes, which are NeMo Gym's byte for byte."""

import hashlib
import struct
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from runtime.trajectory import Ids, Trajectory

# Of Gym's schema, digest and extras digest.
_VERSIONS = b"\2\2\1"


@dataclass(frozen=True)
class Coords:
    """Says which tokens a call added, without holding them. The names are Gym's."""

    rollout_id: str
    model_call_id: str
    parent_call_id: str | None
    prev_len: int
    delta_len: int
    cum_len: int
    weight_version: int
    staging_key: str
    chain_hash: str
    cumulative_hash: str
    extras_digest: str
    digest: str


class Served(NamedTuple):
    """One row of a receipt: what the gateway was told, and what it told the agent."""

    coords: Coords
    response_id: str


@dataclass(frozen=True)
class Admission:
    """Whose call it is, and which call it continues."""

    rollout_id: str
    model_call_id: str
    parent: Coords | None

    @property
    def response_id(self) -> str:
        return f"chatcmpl-{self.model_call_id}"


@dataclass(frozen=True)
class Record:
    """What one call added to its parent's tokens: those that it was shown, and then sampled."""

    key: str
    rollout_id: str
    model_call_id: str
    parent_call_id: str | None
    shown: list[int]
    sampled: list[int]
    logprobs: list[float]
    weight_version: int
    extras: dict[str, Any] | None
    """Ours are the response's id, and the `Version` of each sampled token."""

    def coords(self, before: Ids, parent: Coords | None) -> Coords:
        """`before` is all of the parent's tokens."""
        added, unsampled = _ids(self.shown + self.sampled), [0.0] * len(self.shown)
        link = b"\1" + bytes.fromhex(parent.chain_hash) if parent else b"\0"
        chain = _hash("chain-v1", link, added)
        cumulative = _hash("prefix-v2", _ids([*before.tolist(), *self.shown, *self.sampled]))
        extras = _hash("extras-v1", b"\1", _value(self.extras))
        delta = len(self.shown) + len(self.sampled)
        numbers = len(before), delta, len(before) + delta, self.weight_version
        digest = _hash(
            "call-v2",
            _VERSIONS + _text(self.rollout_id) + _text(self.model_call_id),
            b"\1" + _text(self.parent_call_id) if self.parent_call_id else b"\0",
            _text("token_in" if self.parent_call_id else "text"),
            *map(_number, numbers),
            _sized(added),
            _sized(_floats(unsampled + [1.0] * len(self.sampled))),
            _sized(_floats(unsampled + self.logprobs)),
            extras + b"\1" + chain + b"\1" + cumulative,
        )
        names = self.rollout_id, self.model_call_id, self.parent_call_id
        hashes = chain.hex(), cumulative.hex(), extras.hex(), digest.hex()
        return Coords(*names, *numbers, self.key, *hashes)


def capture(admission: Admission, prompt: Ids, sample: Trajectory) -> tuple[Record, Coords]:
    """Each record has a key of its own, so a call that is sent again never meets its first."""
    parent = admission.parent
    known = parent.cum_len if parent else 0
    record = Record(
        uuid.uuid4().hex,
        admission.rollout_id,
        admission.model_call_id,
        parent.model_call_id if parent else None,
        shown=prompt[known:].tolist(),
        sampled=sample.actions[:, 0].tolist(),
        logprobs=sample.logprobs.tolist(),
        weight_version=int(sample.versions[0, 1]),
        extras={"response_id": admission.response_id, "versions": sample.versions.tolist()},
    )
    return record, record.coords(prompt[:known], parent)


def _hash(domain: str, *parts: bytes) -> bytes:
    return hashlib.sha256(b"".join([f"nemo-gym-staging-{domain}".encode(), *parts])).digest()


def _number(number: int) -> bytes:
    return number.to_bytes(8)


def _sized(content: bytes) -> bytes:
    return _number(len(content)) + content


def _text(text: str) -> bytes:
    return _sized(text.encode())


def _array(values: ArrayLike, dtype: str) -> bytes:
    array = np.asarray(values, dtype)
    return _number(len(array)) + array.tobytes()


def _ids(ids: list[int]) -> bytes:
    return _array(ids, ">u8")


def _floats(values: list[float]) -> bytes:
    return _array(values, ">f4")


def _value(value: Any) -> bytes:
    match value:
        case None:
            return b"N"
        case bool():
            return b"B" + bytes([value])
        case int():
            return b"I" + struct.pack(">q", value)
        case float():
            return b"F" + struct.pack(">d", value)
        case str():
            return b"S" + _text(value)
        case list():
            return b"".join([b"L", _number(len(value)), *map(_value, value)])
    items = (_text(key) + _value(value[key]) for key in sorted(value, key=str.encode))
    return b"".join([b"D", _number(len(value)), *items])
