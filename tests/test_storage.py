import dataclasses
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.exceptions import ActorDiedError, RayTaskError
from ray.train import WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerHealthCheckTimeoutError

from actors.trainer.world import World
from antiphon.failures import explained
from antiphon.prepare import fingerprints
from antiphon.recipes import find_recipe
from runtime.audio import Audio
from runtime.backends import load_backend
from runtime.errors import ProcessLostError, RunFolderError, SettingsError
from runtime.recipe import load_recipe
from runtime.storage import checksums, lease
from runtime.storage.ledger import Entry
from runtime.storage.logs import Log
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Group, Output, Prompt, Score, Stop, Trajectory
from runtime.user_code import load_function
from tests.support.runs import write_recipe

PROMPT = Prompt(0, {"prompt": "hello"}, np.int32([4, 5]))
AUDIO = Audio.from_waveform(np.float32([0, 0.5]), 24000)


def group_of(step, *weight_steps, slot=0):
    def sample(output):
        actions = np.arange(8 * len(weight_steps), dtype=np.int32).reshape(-1, 8)
        versions = np.int32([(0, at) for at in weight_steps])
        logprobs = -np.float32(weight_steps) - 0.1
        return Trajectory(actions, actions > 2, logprobs, versions, Stop.TRUNCATED, output)

    samples = sample(Output(audio=AUDIO)), sample(Output(text="<b>é\n"))
    return Group(step, slot, PROMPT, samples, (Score(0.1, None, {"a": "b"}), Score(None, "why")))


def seal(output, group):
    return RunFolder(output).ledger.seal(Entry(group.step, group.slot), group)


def find(output, step, slot=0):
    return RunFolder(output).ledger.find(Entry(step, slot), PROMPT)


def test_a_sealed_group_reads_back_whole_with_its_media_released(tmp_path):
    group = group_of(3, 2, 3)
    sealed, found = seal(tmp_path, group), find(tmp_path, 3)
    assert (found.scores, found.prompt, found.weight_steps) == (group.scores, PROMPT, (2, 3))
    for ours, theirs in zip(found.samples, sealed.samples, strict=True):
        np.testing.assert_equal(dataclasses.asdict(ours), dataclasses.asdict(theirs))
    assert sealed.samples[0].output.audio is None
    assert (tmp_path / sealed.samples[0].output.media).read_bytes() == AUDIO.data
    assert find(tmp_path, 3, 1) is None


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-60] + b"?" + b[-59:]])
def test_the_first_seal_wins_and_a_damaged_one_is_named(tmp_path, damage):
    seal(tmp_path, group_of(0, 0))
    assert len(seal(tmp_path, group_of(0, 0, 0)).samples[0]) == 1
    (file,) = tmp_path.glob("ledger/*/*")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(RunFolderError, match=f"{file} is damaged"):
        find(tmp_path, 0)


def test_a_resume_keeps_only_what_surviving_weights_sampled(tmp_path):
    ledger = RunFolder(tmp_path).ledger
    assert ledger.begin_incarnation(0) == 0
    groups = [group_of(3, 3), group_of(4, 3), group_of(4, 3, 4, slot=1), group_of(5, 4)]
    for group in groups:
        seal(tmp_path, group)
    assert ledger.begin_incarnation(3) == 1
    kept = [find(tmp_path, group.step, group.slot) is not None for group in groups]
    assert kept == [True, True, False, False]
    assert len(list(tmp_path.glob("ledger/*/*.superseded-1"))) == 2


def test_a_log_is_cut_back_past_an_unfinished_line(tmp_path):
    log = Log(tmp_path / "log")
    log.append({"step": step, "text": "a\n\u2028b"} for step in (0, 1, 1, 2))
    with log.file.open("a") as file:
        file.write('{"step": 3, "te')
    assert log.last()["step"] == 2
    log.cut_from(2)
    assert len(log.file.read_text().splitlines()) == 3
    assert log.last() == {"step": 1, "text": "a\n\u2028b"}
    log.cut_from(0)
    assert log.last() is None


def claim(output, *overrides, data="same"):
    settings = load_recipe(find_recipe("text"), [f"output={output}", *overrides])
    return RunFolder(output).claim(settings, {"data.train": data})


def test_a_resume_refuses_changes_that_would_make_it_another_run(tmp_path):
    with claim(tmp_path, "train.lr=1"):
        pass
    with claim(tmp_path):  # Nothing has been sampled, so the correction is free.
        seal(tmp_path, group_of(0, 0))
    saved = (tmp_path / "config.yaml").read_bytes()
    with pytest.raises(RunFolderError, match="seed was 0, and is now 1"), claim(tmp_path, "seed=1"):
        pass
    with pytest.raises(RunFolderError, match=r"data\.train has changed"), claim(tmp_path, data="x"):
        pass
    assert (tmp_path / "config.yaml").read_bytes() == saved
    with claim(tmp_path, "steps=99", "engine.replicas=2", "rewards.0.timeout=1"):
        assert load_recipe(tmp_path / "config.yaml").steps == 99


def test_an_edited_reward_resumes_only_when_accepted_and_a_moved_one_freely(tmp_path, models):
    def claim_with(name, source, *overrides):
        (tmp_path / name).write_text(source)
        recipe = write_recipe(tmp_path, models["llama"])
        settings = load_recipe(recipe, [f"rewards.0.function={tmp_path / name}:f", *overrides])
        inputs = fingerprints(settings, load_backend(settings.model))
        with RunFolder(settings.output).claim(settings, inputs):
            seal(settings.output, group_of(0, 0))

    claim_with("first.py", "def f(sample): return 1")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/first.py").write_text("def f(sample): return 3")
    load_function(f"{tmp_path}/other/first.py:f", "reward", "sample")  # A namesake is not an edit.
    claim_with("first.py", "def f(sample): return 1")
    claim_with("moved.py", "def f(sample): return 1", "rewards.0.calls=1")
    with pytest.raises(RunFolderError, match=r"rewards\.0\.function was edited"):
        claim_with("moved.py", "def f(sample): return 2")
    claim_with("moved.py", "def f(sample): return 2", "accept_edited_code=true")


def test_a_run_goes_on_from_its_warm_start_even_unmentioned_and_only_while_that_is_whole(tmp_path):
    with claim(tmp_path, "sft.steps=7") as folder:
        ((draft := folder.desk.begin_folder()) / "model.safetensors").write_text("weights")
        folder.commit_warm_start(draft)
        seal(tmp_path, group_of(0, 0))
    assert folder.adopt_warm_start(load_recipe(find_recipe("text"))).sft.steps == 7
    with claim(tmp_path, "sft.steps=7"):
        (folder.warm_start / "model.safetensors").write_text("weighty")
    with pytest.raises(RunFolderError, match="safetensors is tr"), claim(tmp_path, "sft.steps=7"):
        pass
    shutil.rmtree(folder.warm_start)
    with pytest.raises(RunFolderError, match="is gone"), claim(tmp_path, "sft.steps=7"):
        pass


def test_any_one_changed_byte_of_large_weights_changes_their_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_PIECE_BYTES", 2**22)
    size, seen = 2**25 + 5, set()
    for place in (0, 2**16 + 9, 2**22, size - 1, size // 3):
        with (file := tmp_path / f"{place}.safetensors").open("wb") as content:
            content.truncate(size)
            content.seek(place)
            content.write(b"x")
        seen.add(checksums.fingerprint(file))
    assert len(seen) == 5


def test_a_folder_in_use_or_of_another_kind_is_left_alone(tmp_path):
    run = tmp_path / "run"
    with claim(run), pytest.raises(RunFolderError, match="another run"), claim(run):
        pass
    with pytest.raises(RunFolderError, match="not a run folder"), claim(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == [run]


def test_a_stalled_driver_is_replaced_and_can_write_nothing_when_it_wakes(tmp_path):
    with claim(tmp_path) as stalled:
        workers = stalled.hand_over()
        draft = workers.desk.begin_folder()
        long_ago = (tmp_path / ".lock").stat().st_mtime - lease.STALLED_SECONDS - 1
        os.utime(tmp_path / ".lock", (long_ago, long_ago))
        with claim(tmp_path) as successor:
            successor.metrics.append([{"step": 0}])
            draft.mkdir(parents=True)  # As torch's checkpoint writer does.
            for write in (
                lambda: workers.commit_checkpoint(draft, 1, keep=1),
                lambda: workers.commit_warm_start(draft),
                lambda: workers.ledger.seal(Entry(0, 0), group_of(0, 0)),
                lambda: workers.metrics.append([{"step": 7}]),
                lambda: stalled.rewind(0),
                stalled.hand_over,
            ):
                with pytest.raises(RunFolderError, match="another run has taken over"):
                    write()
            assert successor.metrics.lines() == [{"step": 0}] and successor.ledger.is_empty
            assert not successor.last_checkpoint and not successor.warm_start.exists()
            committed(successor, 1)
    assert sorted(path.name for path in tmp_path.glob(".*")) == [".lock"]


def test_only_committed_checkpoints_count_and_old_ones_go_with_their_rollouts(tmp_path):
    folder = RunFolder(tmp_path)
    for step in (1, 2, 3):
        seal(tmp_path, group_of(step, step))
        folder.commit_checkpoint(folder.desk.begin_folder(), step, keep=2)
    folder.desk.begin_folder()
    assert folder.last_checkpoint == 3
    assert [folder.checkpoint(step).exists() for step in (1, 2, 3)] == [False, True, True]
    assert [bool(find(tmp_path, step)) for step in (1, 2, 3)] == [False, True, True]


def committed(folder, step):
    partial = folder.desk.begin_folder()
    (partial / "state").write_bytes(b"weights")
    folder.commit_checkpoint(partial, step, keep=2)
    return folder.checkpoint(step) / "state"


def test_the_best_checkpoint_is_never_pruned(tmp_path):
    folder = RunFolder(tmp_path)
    for step, reward in enumerate([0.1, 0.9, 0.5, 0.4, 0.3], 1):
        committed(folder, step)
        folder.evaluations.append([{"step": step, "reward": reward}])
    assert folder.checkpoints.steps == [2, 4, 5]


@pytest.mark.parametrize("content", [b"weight", b"weighTs", None])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, content):
    folder = RunFolder(tmp_path)
    older, newer = committed(folder, 1), committed(folder, 2)
    assert not list(folder.checkpoints.set_aside_damaged())
    newer.write_bytes(content) if content else newer.unlink()
    (remark,) = folder.checkpoints.set_aside_damaged()
    assert remark.startswith(str(newer)) and folder.last_checkpoint == 1
    older.unlink()
    with pytest.raises(RunFolderError, match="No sound checkpoint is left"):
        list(folder.checkpoints.set_aside_damaged())
    assert folder.last_checkpoint == 1


def test_a_replica_out_of_gpu_memory_is_one_clear_error(tmp_path):
    wrapped = RayTaskError("generate", "traceback", torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(SettingsError, match=r"engine\.cache_tokens"), explained(tmp_path):
        raise wrapped


def test_a_rank_that_is_frozen_or_that_the_others_have_lost_counts_as_dead(tmp_path):
    def failed(*errors):
        return WorkerGroupError("failed", dict(enumerate(errors)))

    def group_of(rank):
        store = torch.distributed.FileStore(str(tmp_path / "store"), 2)
        return torch.distributed.ProcessGroupGloo(store, rank, 2)

    with ThreadPoolExecutor() as threads:
        groups = list(threads.map(group_of, range(2)))
    del groups[1]
    with pytest.raises(RuntimeError) as lost:
        groups[0].allreduce(torch.ones(1)).wait()
    for error in (lost.value, WorkerHealthCheckTimeoutError("silent")):
        with pytest.raises(ProcessLostError), explained(tmp_path):
            raise failed(error)
    with pytest.raises(WorkerGroupError), explained(tmp_path):
        raise failed(lost.value, KeyError("a fault of its own"))


def test_a_death_behind_an_actor_is_not_sent_to_the_other_ranks(tmp_path, monkeypatch):
    def ask():
        raise RayTaskError("commit", "traceback", ActorDiedError()).as_instanceof_cause()

    world = World.__new__(World)
    vars(world).update(rank=0, size=2, gather=lambda _: None, _verdicts=None)
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", lambda x, *_: pickle.dumps(x))
    with pytest.raises(ProcessLostError), explained(tmp_path):
        world.lead(ask)


def test_a_full_disk_is_one_clear_error():
    with pytest.raises(RunFolderError, match=r"No space left.*resumes"), explained(Path("run")):
        Log(Path("/dev/full")).append([{"step": 0}])
