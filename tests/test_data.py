import json

import numpy as np
import pytest

from runtime.data import order
from runtime.data.dataset import load_prompts
from runtime.data.rows import read_rows
from runtime.errors import DataError, TrajectoryError
from runtime.families import load_family
from runtime.trajectory import Stop, Trajectory, Version, versions_of


def test_a_windows_file_reads_like_a_clean_one(tmp_path):
    rows = [{"prompt": "grüße\u2028zwei", "answer": 1}, {"prompt": "😀"}]
    lines = [json.dumps(rows[0], ensure_ascii=False), "", json.dumps(rows[1]), " "]
    (tmp_path / "rows").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_rows(tmp_path / "rows") == {1: rows[0], 3: rows[1]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "w4",}', "not JSON"),
        ('["w4"]', "one object"),
        ('{"text": "w4"}', "no `prompt`, only 'text'"),
        ('{"prompt": " "}', "must be a text"),
        ('{"prompt": [{"role": "user"}]}', "`role` and `content`"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        (json.dumps({"prompt": "w4 " * 119}), "121 tokens and 8 for rollout.max_length .* 128"),
        (json.dumps({"prompt": "w" * 20_000}), "far past"),
    ],
)
def test_a_bad_row_is_reported_by_file_and_line(tmp_path, models, line, message):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "w4"}\n\n' + line)
    with pytest.raises(DataError, match=rf"rows\.jsonl, line 3: .*{message}"):
        load_prompts(tmp_path / "rows.jsonl", load_family(str(models["qwen3"])), [], 8)


@pytest.mark.parametrize(
    ("content", "message"), [(b"\n", "no rows"), ('{"prompt": "é"}'.encode("utf-16"), "UTF-8")]
)
def test_an_unusable_file_says_why(tmp_path, content, message):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_rows(tmp_path / "rows")


def test_each_epoch_draws_every_row_once_in_its_own_order():
    epochs = [[order.draw(0, 20, 20 * epoch + i) for i in range(20)] for epoch in range(2)]
    for epoch, draws in enumerate(epochs):
        assert sorted(draws) == [(epoch, row) for row in range(20)]
    assert [row for _, row in epochs[0]] != [row for _, row in epochs[1]]
    assert epochs[0] != [order.draw(1, 20, i) for i in range(20)]


def test_every_sample_has_a_stream_of_its_own():
    keys = [(seed, epoch, prompt) for seed in (0, 1) for epoch in (None, 0, 1) for prompt in (0, 1)]
    assert len({seed for key in keys for seed in order.sample_seeds(*key, 4)}) == 4 * len(keys)
    assert order.sample_seeds(0, 0, 0, 8)[:4] == order.sample_seeds(0, 0, 0, 4)


def trajectory(**changes):
    fields = {
        "actions": np.zeros((3, 8), np.int32),
        "mask": np.ones((3, 8), bool),
        "logprobs": np.full(3, -1, np.float32),
        "versions": versions_of(Version(0, 0), 3),
    }
    return Trajectory(**fields | changes, stop=Stop.FINISHED)


@pytest.mark.parametrize(
    "changes",
    [
        {"actions": np.zeros((3, 8))},
        {"actions": np.zeros(3, np.int32)},
        {"mask": np.ones((3, 8), np.int32)},
        {"logprobs": np.zeros(2, np.float32)},
        {"logprobs": np.float32([0, np.nan, 0])},
        {"logprobs": np.float32([0, 0.5, 0])},
        {"versions": np.zeros(3, np.int32)},
    ],
)
def test_a_malformed_trajectory_cannot_be_made(changes):
    with pytest.raises(TrajectoryError):
        trajectory(**changes)


def test_actions_outside_the_models_space_are_refused():
    trajectory().check_actions(8, 1)
    with pytest.raises(TrajectoryError, match="8 cells, not 1"):
        trajectory().check_actions(1, 10)
    with pytest.raises(TrajectoryError, match="outside 0 to 9"):
        trajectory(actions=np.full((3, 8), 10, np.int32)).check_actions(8, 10)
