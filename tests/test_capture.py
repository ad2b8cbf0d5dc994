"""Hashes against NeMo Gym's own results, and a receipt against what was staged."""

import dataclasses
import json

import numpy as np
import pytest

from runtime.agents.capture import Admission, Record, Served, capture
from runtime.agents.manifest import join, verify
from runtime.errors import RunFolderError, TrajectoryError
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Output, Stop, Trajectory, Version

EXTRAS = {"z": [1, True, None], "a": 0.5, "s": "é"}
# What nemo-gym 0.7.0 computes for each: its chain hash, cumulative hash and digest.
VECTORS = [
    (
        Record("key", "r0", "c1", None, [10, 11], [12], [-0.25], 7, None),
        "14c5e45c969e9b8b821f302201ad9d9b6b4f7427ac18dab2cb150af8e3acdd65",
        "21c8e66807865ae05ca6f5bca40bd4a1399a66c23fb9848216a23c2ab9d9858f",
        "0a41b4a2561f36643eaa79829aea163ffbbb2b0a9e11c69e1b4b211d72340740",
    ),
    (
        Record("key", "r0", "c2", "c1", [13], [14], [-0.5], 8, None),
        "d75be6e50f7d5b8645bf98e2dae39b515c4b4050b7180dbbcd7814fc2e07b896",
        "1cc32913c877dd4fad893a40a94e818b03b6d54a97f2d6851d851651bfd62a4b",
        "2f8dac6c5e9243e3c0e42d9630e30424fe43b7961cd40bde4c752e3118a7bae7",
    ),
    (
        Record("key", "r0", "c3", "c1", [13], [15, 2], [-0.1, -1.5], 8, EXTRAS),
        "2d55560cea587e4905fa72114122903ed0b314b4bf0da5cd7d683fecbd46f678",
        "89cd206b225737df29dfdc2d04e9043791c47a0abfa144e3299225846d1188ac",
        "d99b06bfdfc608db42c3da506048178fb9dab5ff4d7827653dfc4a7f3471b230",
    ),
]


@pytest.mark.parametrize(("record", "chain", "cumulative", "digest"), VECTORS)
def test_the_hashes_are_gyms(record, chain, cumulative, digest):
    coords = VECTORS[0][0].coords(np.int32([]), None)
    if record.parent_call_id:
        coords = record.coords(np.int32([10, 11, 12]), coords)
    assert (coords.chain_hash, coords.cumulative_hash, coords.digest) == (chain, cumulative, digest)


@pytest.fixture
def staging(tmp_path):
    return RunFolder(tmp_path).ledger.staging(0)


def serve(staging, name, prompt, sampled, versions, parent=None):
    actions = np.int32(sampled)[:, None]
    logprobs, versions = -np.float32(sampled) / 7, np.int32([(0, step) for step in versions])
    sample = Trajectory(actions, actions >= 0, logprobs, versions, Stop.FINISHED)
    admission = Admission("attempt", name, parent and parent.coords)
    record, coords = capture(admission, np.int32(prompt), sample)
    staging.stage(record)
    return Served(coords, admission.response_id)


@pytest.fixture
def receipt(staging):
    first = serve(staging, "first", [1, 2], [3, 4], [7, 8])
    return [first, serve(staging, "second", [1, 2, 3, 4, 5], [6], [8], first)]


def test_calls_join_into_one_tree_with_a_version_for_each_token(staging, receipt):
    retry = serve(staging, "retry", [1, 2, 3, 4, 5], [6], [9], receipt[0])
    rewritten = serve(staging, "rewritten", [1, 2, 3, 8], [9], [9])
    records, manifest = verify([rewritten, retry, *receipt], staging)
    tree = join(records, Stop.FINISHED, Output(), Version(0, 9))

    def history(row):
        return [] if row < 0 else [*history(tree.parents[row]), int(tree.actions[row, 0])]

    sampled = sorted((history(row), tree.versions[row, 1]) for row in np.flatnonzero(tree.mask))
    assert sampled == [
        ([1, 2, 3], 7),
        ([1, 2, 3, 4], 8),
        ([1, 2, 3, 4, 5, 6], 8),
        ([1, 2, 3, 4, 5, 6], 9),
        ([1, 2, 3, 8, 9], 9),
    ]
    assert len(tree) <= 10
    np.testing.assert_allclose(tree.logprobs, -(tree.actions * tree.mask)[:, 0] / 7, rtol=1e-6)
    assert {row["response_id"] for row in manifest} >= {served.response_id for served in receipt}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"sampled": [7]}, "chain_hash, cumulative_hash"),
        ({"logprobs": [-0.5]}, "digest"),
        ({"weight_version": 9}, "weight_version"),
        ({"extras": {"response_id": "other", "versions": [[0, 8]]}}, ".*response_id"),
    ],
)
def test_a_staged_call_that_differs_from_the_receipt_is_named(staging, receipt, change, named):
    file = staging.folder / receipt[1].coords.staging_key
    key, fields = file.read_text().split(" ", 1)
    file.write_text(f"{key} {json.dumps(json.loads(fields) | change)}")
    with pytest.raises(TrajectoryError, match=f"{file} is not the call that was served: {named}"):
        verify(receipt, staging)


def test_a_child_whose_prompt_does_not_begin_with_its_parents_tokens_is_refused(staging, receipt):
    stray = serve(staging, "stray", [1, 2, 3, 9, 5], [6], [8], receipt[0])
    with pytest.raises(TrajectoryError, match="cumulative_hash"):
        verify([*receipt, stray], staging)
    with pytest.raises(TrajectoryError, match="not in the receipt"):
        verify(receipt[1:], staging)


def test_staging_is_idempotent_and_a_lost_call_is_named(staging, receipt):
    record = staging.read(receipt[0].coords.staging_key)
    staging.stage(record)
    with pytest.raises(RunFolderError, match="another call is staged"):
        staging.stage(dataclasses.replace(record, sampled=[4, 3]))
    assert verify(receipt, staging)[0][0] == record
    staging.discard([record.key])
    with pytest.raises(RunFolderError, match=f"{record.key} is missing"):
        verify(receipt, staging)


def test_calls_that_are_staged_together_are_read_and_discarded_apart(staging, receipt):
    staged = staging.read(receipt[0].coords.staging_key)
    first, second = (dataclasses.replace(staged, key=key, rollout_id=f"{key}\n ") for key in "ab")
    staging.stage(first, staged, second)
    assert (staging.read("a"), staging.read(staged.key)) == (first, staged)
    staging.discard("a")
    assert staging.read("b") == second and not (staging.folder / "a").exists()
