"""Builds the runtime's real parts in this process, with no Ray."""

import contextlib
from unittest import mock

import numpy as np
import torch

from runtime.config.engine import EngineSettings
from runtime.config.run import ModelSettings
from runtime.config.train import LoraSettings, OptimizerSettings, ParallelSettings
from runtime.data.dataset import load_prompts
from runtime.data.rows import read_rows
from runtime.engines.base import EngineSpec, Request
from runtime.engines.embedded.engine import EmbeddedEngine
from runtime.errors import TrajectoryError
from runtime.families import load_family
from runtime.families.checkpoint import stored_weights
from runtime.refit import receiver
from runtime.refit.sender import Sender
from runtime.trajectory import (
    Group,
    Output,
    Prompt,
    Score,
    Stop,
    Trajectory,
    Version,
    versions_of,
)

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
FIRST = Version(0, 0)


def prompt_of(*tokens, id=0):
    return Prompt(id, {"prompt": "text"}, np.array(tokens, np.int32))


def request_of(*tokens, seeds=(0, 1, 2), max_length=20, temperature=1.0, **rest):
    return Request(prompt_of(*tokens), tuple(seeds), max_length, temperature, **rest)


def tensors_of(folder):
    family = load_family(str(folder))
    source = stored_weights(family, folder)
    return {weight.name: source(weight) for weight in family.weights}


def new_engine(
    folder, samples=16, tokens=4096, deterministic=False, dtype="float32", turns=False, **settings
):
    """The engine has no weights, and renders nothing: tiny checkpoints have no codec."""
    family = load_family(str(folder))
    if family.makes == "audio":
        family.renderer = lambda *_, **__: lambda clips: [Output()] * len(clips)
    model = ModelSettings(path=str(folder), dtype=dtype)
    engine = EngineSettings(**settings)
    spec = EngineSpec(model, engine, DEVICE.type, deterministic, samples, tokens, takes_turns=turns)
    return EmbeddedEngine(family, spec)


async def refit(engine, tensors, version=FIRST, bucket_bytes=20_000):
    sender = Sender([tensor.nbytes for tensor in tensors.values()], bucket_bytes, DEVICE)
    # CUDA cannot open a process's own IPC handle.
    same_process = mock.patch.object(receiver, "open_buffer", lambda *_: sender.buffer.bytes)
    with same_process if DEVICE.type == "cuda" else contextlib.nullcontext():
        await engine.pause(sender.link)
    for bucket in sender.buckets(tensors.items()):
        await engine.load(bucket)
    await engine.resume(version)


async def loaded_engine(folder, **options):
    engine = new_engine(folder, **options)
    dtype = getattr(torch, options.get("dtype", "float32"))
    await refit(engine, {name: tensor.to(dtype) for name, tensor in tensors_of(folder).items()})
    return engine


def join_ranks(**layout):
    from megatron.core import parallel_state

    from runtime.training.trainer import start_megatron

    if not torch.distributed.is_initialized():
        backend = "nccl" if DEVICE.type == "cuda" else "gloo"
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    if layout or not parallel_state.is_initialized():
        parallel_state.destroy_model_parallel()
        start_megatron(DEVICE, ParallelSettings(**layout), timeout=120)


def new_trainer(
    folder,
    tokens=4096,
    dtype=torch.float32,
    keep_reference=False,
    lora=None,
    recompute=False,
    **optimizer,
):
    from runtime.training.trainer import Trainer, TrainerSpec

    join_ranks()
    family = load_family(str(folder))
    return Trainer(
        TrainerSpec(family, DEVICE, dtype, tokens, recompute),
        stored_weights(family, folder),
        OptimizerSettings(**optimizer),
        steps=10,
        keep_reference=keep_reference,
        lora=lora and LoraSettings(rank=lora),
    )


def recorded_groups(folder, reference, rewards=((1, 0, 0.5), (0, 2), (3, 1, 1, 0)), seed=0):
    """Random actions of uneven lengths, with the reference's log-probabilities as the sampler's."""
    family, random = load_family(str(folder)), np.random.default_rng(seed)
    groups = []
    for slot, of_group in enumerate(rewards):
        prompt = prompt_of(*random.integers(0, 24, random.integers(1, 9)), id=slot)
        samples = []
        for index in range(len(of_group)):
            steps = 1 if (slot, index) == (0, 0) else random.integers(2, 14)
            actions = random.integers(0, family.choices, (steps, family.cells), np.int32)
            mask = np.arange(family.cells) <= np.arange(steps)[:, None]
            logprobs = reference.logprobs(prompt.tokens, actions, mask).detach().numpy()
            versions = versions_of(FIRST, steps)
            samples.append(Trajectory(actions, mask, logprobs, versions, Stop.TRUNCATED))
        groups.append(Group(0, slot, prompt, tuple(samples), tuple(map(Score, of_group))))
    return groups


def copy_of(named_tensors):
    return {name: tensor.cpu().clone() for name, tensor in named_tensors}


def assert_same_tensors(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor - theirs[name]).norm() <= tolerance * theirs[name].norm(), name


def prompts_in(file, family, max_length=8):
    rows = read_rows(file)
    return load_prompts(rows, range(len(rows)), family, max_length)


def replay(family, actions):
    """Finds the mask and stop reason of actions, one step at a time, by the family's rules."""
    memory = torch.zeros(1, dtype=torch.long)
    mask, finished = np.zeros(actions.shape, np.bool_), False
    for step, row in enumerate(torch.tensor(actions, dtype=torch.long)):
        if finished:
            raise TrajectoryError(f"the sample goes on after its stop at step {step - 1}")
        move = family.move(torch.tensor([step]), row[None], memory)
        if not torch.equal(move.actions[0], row):
            raise TrajectoryError(f"step {step} lacks its forced cells")
        mask[step], memory, finished = move.sampled[0].numpy(), move.memory, bool(move.finished)
    return mask, Stop.FINISHED if finished else Stop.TRUNCATED
