import csv
import json
from itertools import islice

import numpy as np
import pyarrow
import pytest
from huggingface_hub import constants
from pyarrow import parquet

from antiphon import prepare
from antiphon.recipes import find_recipe
from runtime.data import order
from runtime.data.dataset import load_prompts
from runtime.data.rows import read_rows
from runtime.errors import DataError, SettingsError, TrajectoryError
from runtime.families import load_family
from runtime.recipe import load_recipe
from runtime.trajectory import Stop, Trajectory, Version, versions_of
from tests.support.agents import write_chat_model
from tests.support.models import write_text
from tests.support.parts import prompts_in
from tests.support.runs import write_recipe

ROWS = [
    {"text": 'grüße, "zwei"; drei\nvier', "answer": "007"},
    {"text": "😀\u2028NA", "answer": "NA"},
]


def write_table(file, delimiter):
    """As a spreadsheet on Windows saves it: a BOM, CRLF, and a spare column and row."""
    with file.open("w", encoding="utf-8-sig", newline="") as text:
        rows = [
            ["Text", "Answer ", ""],
            *([f" {r['text']}", r["answer"], ""] for r in ROWS),
            [""] * 3,
        ]
        csv.writer(text, delimiter=delimiter).writerows(rows)


def write_lines(file, rows=ROWS):
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    file.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))


def write_folder(folder):
    folder.mkdir()
    write_lines(folder / "b.jsonl", ROWS[1:])
    (folder / "a.json").write_text(json.dumps(ROWS[:1]))
    (folder / "._a.json").write_bytes(b"\0\5")
    (folder / "README.md").write_text("Not data.")


FORMATS = {
    "rows.jsonl": write_lines,
    "rows.json": lambda file: file.write_text(json.dumps(ROWS, indent=2)),
    "commas.CSV": lambda file: write_table(file, ","),
    "semicolons.csv": lambda file: write_table(file, ";"),
    "rows.tsv": lambda file: write_table(file, "\t"),
    "rows.parquet": lambda file: parquet.write_table(pyarrow.Table.from_pylist(ROWS), file),
    "folder": write_folder,
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_rows(tmp_path, name):
    FORMATS[name](tmp_path / name)
    rows = read_rows(tmp_path / name, "text").values()
    assert list(rows) == [row | {"prompt": row["text"]} for row in ROWS]


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("rows.jsonl", "rows.jsonl, line 3"),
        ("commas.CSV", "commas.CSV, line 4"),
        ("rows.parquet", "rows.parquet, row 2"),
        ("folder", "b.jsonl, line 1"),
    ],
)
def test_every_format_gives_the_same_prompts_and_numbers_a_row_that_is_too_long(
    tmp_path, name, place, monkeypatch
):
    family = load_family(str(write_chat_model(tmp_path / "model")))
    FORMATS[name](tmp_path / name)
    prompts = load_prompts(read_rows(tmp_path / name, "text"), range(2), family, 8)
    for index, row in enumerate(ROWS):
        assert f"user\n{row['text']}<|im_end|>" in family.tokenizer.decode(prompts[index].tokens)
    monkeypatch.setitem(ROWS[1], "text", "x" * 600)
    FORMATS[name](longer := tmp_path / "model" / name)
    with pytest.raises(DataError, match=f"{place}: the prompt's 6.. tokens"):
        load_prompts(read_rows(longer, "text"), range(1), family, 8)


def test_of_a_large_file_only_what_the_run_can_draw_is_tokenised(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_FIRST_ROWS", 2)
    model = write_text(tmp_path / "model", max_position_embeddings=4096)
    recipe = write_recipe(tmp_path, model, 300, rollout={"replace_flat": 1}, data={"skip": [7]})
    prompts = prepare.check_inputs(load_recipe(recipe)).prompts
    drawn = {d.row for at in range(6) for d in islice(order.draws(0, 300, at, [7]), 2)}
    assert len(prompts) == 300 and prompts.tokens.keys() == drawn | {0, 1}
    assert all(prompts[row].row["index"] == row for row in drawn)


def test_a_pattern_a_nested_column_and_media_beside_the_file(tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    for name in ("train-1", "train-0", "test-0"):
        write_lines(tmp_path / f"{name}.jsonl", [{"ask": {"input": chat}, "map": f"maps/{name}"}])
    rows = read_rows(tmp_path / "train-*", "ask.input", ["map"]).values()
    expected = [(chat, f"{tmp_path}/maps/train-{i}") for i in range(2)]
    assert [(row["prompt"], row["map"]) for row in rows] == expected


def test_a_hub_dataset_is_read_through_the_hubs_own_client_and_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "datasets--some--sums", "0" * 40
    (files := repository / "snapshots" / commit / "main").mkdir(parents=True)
    (repository / "refs").mkdir()
    for branch in ("main", "v1"):
        (repository / "refs" / branch).write_text(commit)
    for split in ("train", "test"):
        parquet.write_table(pyarrow.table({"prompt": [split]}), files / f"{split}-0.parquet")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def read(source):
        settings = load_recipe(find_recipe("text"), [f"data.train=hf://datasets/{source}"])
        return [row["prompt"] for row in read_rows(settings.data.train).values()]

    assert read("some/sums/main/train-*") == read("some/sums@v1/*/train-*") == ["train"]
    for source, message in [
        ("some/sums", "its split's files"),
        ("some/sums/dev-*", "no data file that matches"),
        ("some/other/train-*", "does not give you the dataset some/other"),
    ]:
        with pytest.raises(DataError, match=message):
            read(source)


def test_a_text_file_has_a_prompt_a_line(tmp_path):
    (tmp_path / "rows.txt").write_bytes(b"one, two\r\n\r\n three \r\n")
    rows = {place.number: row for place, row in read_rows(tmp_path / "rows.txt").items()}
    assert rows == {1: {"prompt": "one, two"}, 3: {"prompt": "three"}}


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
        prompts_in(tmp_path / "rows.jsonl", load_family(str(models["qwen3"])))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "no rows"),
        ("a.jsonl", '{"prompt": "é"}'.encode("utf-16"), "UTF-8"),
        ("a.csv", "prompt\né".encode("cp1252"), "UTF-8"),
        ("a.csv", b"My prompts\nprompt\nhello", "line 1: no column is named `prompt`"),
        ("a.csv", b'prompt\n"two\nlines"\nhello, world', "line 4: 2 cells under 1 columns"),
        ("a.csv", b'prompt\n"never closed\nnext', "line 2: unexpected end"),
        ("a.tsv", b'prompt\tx\n"So.\t1\nThen."\t2', "line 2: an opening quotation mark"),
        ("a.csv", b"prompt,prompt\na,b", "the same name"),
        ("a.json", b'{"prompt": "a"}\n{"prompt": "b"}', r"needs a \.jsonl file"),
        ("a.json", b'["a", 5]', "row 2: a row must be"),
        ("a.parquet", b"prompt", "not a readable Parquet file"),
        ("a.xlsx", b"PK", r"ending in \.jsonl"),
    ],
)
def test_an_unusable_file_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_rows(tmp_path / name)


def tool(name):
    return {
        "type": "function",
        "function": {"name": name, "parameters": {name: {"type": "string"}}},
    }


def test_tools_reach_the_prompt_alike_from_json_parquet_and_a_table(tmp_path):
    template = "{{ tools | tojson if tools }} {{ messages[0].content }}"
    family = load_family(write_chat_model(tmp_path / "model", template))
    rows = [{"prompt": "go", "tools": [tool("thing")]}, {"prompt": "go", "tools": [tool("room")]}]
    write_lines(tmp_path / "rows.jsonl", rows)
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w") as table:
        cells = ([row["prompt"], json.dumps(row["tools"])] for row in rows)
        csv.writer(table).writerows([["prompt", "tools"], *cells])
    for file in tmp_path.glob("rows.*"):
        texts = list(map(family.prompt_text, read_rows(file).values()))
        assert texts == [f"{json.dumps(row['tools'])} go" for row in rows]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "go", "tools": [tool("room")]}, "does not show them"),
        ({"prompt": "go", "tools": "room, thing"}, "must be a list"),
        ({"prompt": [{"role": r, "content": "4"} for r in ("user", "assistant")]}, "ends with the"),
        ({"prompt": str([{"role": "user", "content": "2+2?"}])}, "chat that was saved as text"),
    ],
)
def test_a_row_that_the_model_would_not_see_as_meant_is_refused(tmp_path, row, message):
    family = load_family(write_chat_model(tmp_path / "model", "{{ messages[0].content }}"))
    write_lines(tmp_path / "rows.jsonl", [row])
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        load_prompts(read_rows(tmp_path / "rows.jsonl"), [0], family, 1)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("README.txt", "README.txt lies among data files"),
        ("more.jsonl.gz", "more.jsonl.gz is neither"),
        ("held-out.jsonl", "both take in .*held-out.jsonl"),
    ],
)
def test_a_folder_neither_gains_nor_loses_rows_in_silence(tmp_path, models, other, message):
    (folder := tmp_path / "data").mkdir()
    for name in ("a.jsonl", other):
        write_lines(folder / name, [{"prompt": "go"}])
    overrides = [f"data.train={folder}", f"data.eval={folder / 'held-out.jsonl'}"]
    with pytest.raises((DataError, SettingsError), match=message):
        prepare.check_inputs(load_recipe(write_recipe(tmp_path, models["qwen3"]), overrides))


def test_a_warm_start_cannot_take_in_the_held_out_file(tmp_path, models):
    (folder := tmp_path / "data").mkdir()
    write_lines(folder / "held-out.jsonl", [{"prompt": "w4", "completion": "w5"}])
    overrides = [f"sft.data={folder}", "sft.steps=1", f"data.eval={folder / 'held-out.jsonl'}"]
    with pytest.raises(SettingsError, match=r"sft\.data and data\.eval both take in"):
        prepare.check_inputs(load_recipe(write_recipe(tmp_path, models["qwen3"]), overrides))


def test_each_epoch_draws_every_row_once_in_its_own_order():
    epochs = [[order.draw(0, 20, 20 * epoch + i) for i in range(20)] for epoch in range(2)]
    for epoch, draws in enumerate(epochs):
        assert sorted(draws) == [(epoch, row, 0) for row in range(20)]
    assert [draw.row for draw in epochs[0]] != [draw.row for draw in epochs[1]]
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
