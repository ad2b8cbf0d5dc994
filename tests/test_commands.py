import json
import subprocess
import sys

import pytest

from tests.support.runs import write_recipe

pytestmark = pytest.mark.slow


def run(*arguments):
    command = [sys.executable, "-m", "antiphon", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def write_rows(file, *rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def test_check_prints_json(tmp_path, models):
    report = json.loads(run("check", write_recipe(tmp_path, models["llama"]), "device=cpu").stdout)
    assert (report["prompts"], report["first_prompt"]) == (8, "w4 w4")
    assert report["placement"]["trainer_ranks"] == 1 and not (tmp_path / "run").exists()


def test_an_error_is_one_line_and_a_non_zero_exit():
    result = run("train", "text", "rollout.top_k=5")
    assert result.returncode == 1 and result.stderr.startswith("error: rollout: top_k=5")
    assert result.stderr.count("\n") == 1


def test_score_prints_a_line_a_row_and_never_turns_a_failure_into_zero(tmp_path, models):
    rows = [{"prompt": "w4", "completion": text, "index": 1} for text in ("w4 w10", "w5", "w11")]
    file = write_rows(
        tmp_path / "rows.jsonl", *rows, {"prompt": "w4", "completion": "", "index": 0}
    )
    result = run("score", write_recipe(tmp_path, models["llama"], reward="fails_on_row_0"), file)
    scores = list(map(json.loads, result.stdout.splitlines()))
    assert [score["reward"] for score in scores] == [0.5, 1, 0, None]
    assert "the judge is away" in scores[3]["failure"] and result.returncode == 1


def test_score_finds_audio_beside_the_file(tmp_path):
    (tmp_path / "broken.wav").write_bytes(b"RIFF")
    row = {"prompt": "window table", "audio": "broken.wav"}
    result = run("score", "speech", write_rows(tmp_path / "rows.jsonl", row))
    assert json.loads(result.stdout)["reward"] == 0
    result = run("score", "speech", write_rows(tmp_path / "rows.jsonl", row | {"audio": "no.wav"}))
    assert "line 1: there is no file" in result.stderr


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("diffusers", ["image"], "flow"),
        ("openai", ["agent"], "agent"),
        ("math_verify", ["text", "rewards=[{kind: math}]"], "math"),
        ("wandb", ["text", "log.wandb=mine"], "wandb"),
    ],
)
def test_a_missing_extra_says_what_to_install(module, arguments, extra):
    code = f"import sys, antiphon.cli; sys.modules['{module}'] = None; antiphon.cli.main()"
    command = [sys.executable, "-c", code, "check", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert f"pip install '.[{extra}]'" in result.stderr
