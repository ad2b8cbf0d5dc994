"""Whole runs on a real local Ray cluster."""

import ipaddress
import json
import os
import re
import signal
from collections import Counter
from statistics import fmean

import pytest

import antiphon
from antiphon.start import Start
from benchmarks.chaos import chaos
from runtime.data import order
from runtime.errors import ProcessLostError, RewardError
from tests.support.models import Reference
from tests.support.runs import alive, command, lines, wait_until, write_recipe

pytestmark = pytest.mark.usefixtures("cluster")


def sealed(run, step):
    return list(run.glob(f"ledger/step-{step:06d}/*.group"))


def hold(folder, prompts, position):
    file = folder / f"hold-{order.draw(0, prompts, position)[1]}"
    file.touch()
    return file


def test_an_async_run_on_two_ranks_learns_and_masks_a_failing_scorer(tmp_path, models):
    recipe = write_recipe(
        tmp_path,
        models["qwen3"],
        reward="fails_on_row_0",
        steps=24,
        data={"eval": "train.jsonl"},
        rollout={"prompts": 4, "group": 8, "max_staleness": 2},
        train={"lr": 0.004, "parallel": {"data": 2}, "tokens_per_microbatch": 40},
        objective={"kl": 0.001},
        engine={"concurrency": 2, "queue": 1},
        eval={"every": 10, "samples": 8},
    )
    run = antiphon.train(recipe)
    evaluations, metrics = lines(run, "eval"), lines(run, "metrics")
    assert [line["step"] for line in evaluations] == [0, 10, 20, 24]
    assert evaluations[-1]["reward"] > evaluations[0]["reward"] + 0.3
    for line in evaluations:
        judged = lines(run / f"eval/step-{line['step']:06d}", "samples")
        assert {sample["weight_version"] for sample in judged} == {line["step"]}
    assert [line["step"] for line in metrics] == list(range(24))
    assert max(line["staleness"] for line in metrics) == 2 and metrics[-1]["kl"] > 0
    failed = [sample for sample in lines(run, "samples") if sample["reward"] is None]
    assert {sample["prompt_id"] for sample in failed} == {0}
    assert sum(line["reward_failures"] for line in metrics) == len(failed) == 12 * 8


def test_a_reward_that_keeps_failing_stops_the_run(tmp_path, models):
    with pytest.raises(RewardError, match=r"keeps failing.*the judge is away"):
        antiphon.train(write_recipe(tmp_path, models["qwen3"], reward="always_fails"))
    assert not lines(tmp_path / "run", "metrics") and not sealed(tmp_path / "run", 0)


def test_ctrl_c_leaves_nothing_and_the_resumed_run_equals_an_undisturbed_one(tmp_path, models):
    recipe = write_recipe(
        tmp_path,
        models["llama"],
        prompts=20,
        reward="waits_while_held",
        steps=5,
        deterministic=True,
        rollout={"prompts": 4, "group": 4, "max_length": 12, "temperature": 0.8},
        train={"updates": 2},
        engine={"replicas": 2},
        checkpoint={"every": 3},
    )
    run, held = tmp_path / "run", hold(tmp_path, 20, position=16)
    with command("train", recipe) as driver:
        wait_until(lambda: len(sealed(run, 4)) == 3 and len(lines(run, "metrics")) == 4)
        processes = [driver, *driver.children(recursive=True)]
        sockets = [socket for process in alive(processes) for socket in process.net_connections()]
        assert not [p for p in alive(processes) if "resource_tracker" in str(p.cmdline())]
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(60) == 130
    assert not alive(processes)
    addresses = {ipaddress.ip_address(s.laddr.ip) for s in sockets}
    assert addresses and all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses)

    held.unlink()
    antiphon.train(recipe)
    # Taking turns must change nothing either.
    elsewhere = f"output={tmp_path / 'undisturbed'}"
    undisturbed = antiphon.train(recipe, elsewhere, "placement.take_turns=true")
    assert all("turn_seconds" in line for line in lines(undisturbed, "metrics"))
    assert len(list(run.glob("ledger/step-000004/*.superseded-1"))) == 3
    ours, theirs = lines(run, "samples"), lines(undisturbed, "samples")
    # Step 3 was sampled from the weights in the checkpoint, so it is kept; step 4 was not.
    assert [sample.pop("incarnation") for sample in ours] == [0] * 64 + [1] * 16
    assert [sample.pop("incarnation") for sample in theirs] == [0] * 80 and ours == theirs
    for key in ("grad_norm", "loss", "logprob_gap"):
        assert [m[key] for m in lines(run, "metrics")] == [
            m[key] for m in lines(undisturbed, "metrics")
        ]
    assert max(line["logprob_gap_max"] for line in lines(run, "metrics")) < 1e-4
    assert len({sample["text"] for sample in ours[:16]}) == 16


def test_after_a_kill_each_prompt_is_trained_exactly_once(tmp_path, models):
    recipe = write_recipe(
        tmp_path,
        models["qwen3"],
        reward="waits_while_held",
        steps=4,
        rollout={"max_staleness": 1},
        checkpoint={"every": 1},
    )
    run, slow, last = tmp_path / "run", hold(tmp_path, 8, position=1), hold(tmp_path, 8, position=4)
    with command("train", recipe) as driver:
        # Later prompts overtake the slow one, which is neither dropped nor trained late.
        wait_until(lambda: len(sealed(run, 1)) == 2)
        assert not lines(run, "metrics")
        slow.unlink()
        wait_until(lambda: (run / "checkpoints/step-000002").exists() and len(sealed(run, 3)) == 2)
        processes = driver.children(recursive=True)
        workers = [
            process
            for process in processes
            if re.match("ray::(Rollouts|RayTrain|Serve)", process.name())
        ]
        driver.kill()
        assert wait_until(lambda: workers and not alive(workers), 60)
    last.unlink()
    samples = lines(antiphon.train(recipe), "samples")
    drawn = [(position // 2, order.draw(0, 8, position)[1]) for position in range(8)]
    assert Counter((s["step"], s["prompt_id"]) for s in samples) == dict.fromkeys(drawn, 4)
    assert sorted(prompt for _, prompt in drawn) == list(range(8))
    assert sum(sample["incarnation"] for sample in samples) == 4

    before = (run / "metrics.jsonl").read_bytes()
    assert (antiphon.train(recipe) / "metrics.jsonl").read_bytes() == before
    wait_until(lambda: not alive(processes))  # Ray's agents allow their node a minute of grace.


def test_a_run_outlasts_kills_and_sigterm_and_ends_with_an_undisturbed_ones_weights(tmp_path):
    victims = ["policy", "trainer", "gateway", "rollouts"]
    result = chaos(tmp_path, "agent", len(victims), 3, victims, "data.eval=null")
    assert result["same_weights"] and result["steps_with_a_gradient"]
    assert not result["samples_skipped_or_repeated"]
    assert result["sealed_rollouts"]["trained"] and not result["sealed_rollouts"]["lost"]
    assert len(list(tmp_path.glob("run/ledger/start-*"))) == 3


def test_each_restart_passes_over_a_damaged_checkpoint_and_the_last_names_the_prompts(
    tmp_path, models, monkeypatch
):
    restored = []

    def dies(start, is_private):
        restored.append((folder := start._folder).last_checkpoint)
        for step in range(folder.last_checkpoint + 1, 3):
            ((draft := folder.desk.begin_folder()) / "state").write_text("sound")
            folder.commit_checkpoint(draft, step, keep=2)
        (folder.checkpoint(2) / "state").write_text("wrong")
        raise ProcessLostError("the trainer died")

    monkeypatch.setattr(Start, "train", dies)
    recipe = write_recipe(tmp_path, models["qwen3"], steps=3, restarts=2)
    aside, *first = (order.draw(0, 8, position).row for position in (7, 0, 1))
    with pytest.raises(ProcessLostError, match=re.escape(f"skip={sorted([aside, *first])}")):
        antiphon.train(recipe, f"data.skip=[{aside}]")
    assert restored == [0, 1, 1]


def test_sft_writes_a_model_that_transformers_loads(tmp_path, models):
    recipe = write_recipe(tmp_path, models["llama"], sft={"steps": 40, "batch": 2, "lr": 0.01})
    (tmp_path / "train.jsonl").write_text(json.dumps({"prompt": "w4", "completion": "w9 w8"}))
    answer = [2, 4, 23], [[9], [8], [1]], [[True]] * 3
    assert Reference(antiphon.sft(recipe)).logprobs(*answer).sum() > -0.3
    assert Reference(models["llama"]).logprobs(*answer).sum() < -5


def test_the_speech_recipe_leaves_audio_scored_by_real_whisper(tmp_path):
    short = ["steps=1", "sft.steps=120", "eval.samples=1", "rollout.prompts=3"]
    run = antiphon.train("speech", f"output={tmp_path}", *short)
    (metrics,), samples = lines(run, "metrics"), lines(run, "samples")
    assert metrics["logprob_gap"] < 1e-4 and metrics["grad_norm"] > 0
    assert metrics["reward"] == pytest.approx(fmean(sample["reward"] for sample in samples))
    assert all(0 < line["error_rate"] < 2 for line in lines(run, "eval"))
    for sample in samples + lines(run / "eval/step-000001", "samples"):
        waveform, rate = antiphon.Audio((run / sample["media"]).read_bytes()).waveform()
        assert (len(waveform), rate) == (1920 * (sample["length"] - 7), 24000)
