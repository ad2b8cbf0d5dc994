"""Trains under many layouts in one set of processes, since starting them is what takes time."""

import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from runtime.config.train import ObjectiveSettings
from runtime.training import grpo
from runtime.trajectory import Group, Score, Stop, Trajectory, versions_of
from tests.support.parts import DEVICE, FIRST, copy_of, join_ranks, new_trainer, prompt_of

# With no momentum and no clipping, Adam's first moment in a checkpoint is the last gradient.
ADAM = {"lr": 3e-3, "betas": (0, 0.99), "max_grad_norm": 1e9}
OBJECTIVE = ObjectiveSettings(kl=0.5, max_gap=99, max_gap_p99=99)


def take_step(trainer, waves, checkpoint):
    step = grpo.GrpoStep(trainer, OBJECTIVE, 1.0, 1)
    for wave in waves:
        step.learn(wave)
    metrics = step.finish()
    save(trainer, checkpoint)
    return metrics


def save(trainer, folder):
    folder.mkdir(parents=True, exist_ok=True)
    trainer.save(folder)


def resume_and_step(out, model, groups, checkpoint, **options):
    trainer = new_trainer(model, 24, keep_reference=True, **ADAM, **options)
    result = {"loaded": copy_of(trainer.weights())}
    trainer.load(checkpoint, 1)
    save(trainer, out / "resumed")
    result["resumed"] = copy_of(trainer.weights())
    result["metrics"] = take_step(trainer, [groups[:1], groups[1:]], out / "stepped")
    return result | {"stepped": copy_of(trainer.weights())}


def uneven_losses(out, model):
    """2 steps of loss 1 and 8 of loss 0, split in three ways."""

    def group_of(steps, advantage):
        actions = np.arange(steps, dtype=np.int32)[:, None]
        mask, versions = np.ones_like(actions, bool), versions_of(FIRST, steps)
        # So low a sampler's log-probability always meets the cap on the importance weight.
        sample = Trajectory(actions, mask, np.full(steps, -20, "f4"), versions, Stop.FINISHED)
        return Group(0, 0, prompt_of(4, 5, 6), (sample,), (Score(advantage),))

    short, long = group_of(2, -1.0), group_of(8, 0.0)
    hidden = dataclasses.replace(long.samples[0], mask=np.zeros((8, 1), bool))
    masked = dataclasses.replace(long, samples=(hidden,))
    splits = [(99, [[short, long]]), (9, [[short, long]]), (99, [[short, masked], [long]])]
    # At ratio 1 a step's loss is minus its advantage, so the rewards stand in as advantages.
    objective = OBJECTIVE.model_copy(update={"kl": 0, "importance_cap": 1})
    with (
        mock.patch.object(grpo, "advantages", list),
        mock.patch.dict(globals(), OBJECTIVE=objective),
    ):
        return [
            take_step(new_trainer(model, tokens, **ADAM), waves, out / f"split{index}")["loss"]
            for index, (tokens, waves) in enumerate(splits)
        ]


def run_on_ranks(ranks, folder, jobs):
    """`jobs` maps a name to a layout, a function and its options. Rank R leaves `NAME/R`."""
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    command = [sys.executable, "-W", "ignore", "-m", __name__, folder, str(ranks)]
    # NCCL lets ranks share one GPU if each claims a host of its own.
    processes = [
        subprocess.Popen(
            [*command, str(rank)],
            env=os.environ | {"OMP_NUM_THREADS": "1", "NCCL_HOSTID": str(rank)},
        )
        for rank in range(ranks)
    ]
    try:
        return [process.wait(500) for process in processes]
    finally:
        for process in processes:
            process.kill()


def main(folder, ranks, rank):
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    torch.distributed.init_process_group(
        backend, f"file://{folder}/store", rank=rank, world_size=ranks
    )
    current = None
    for name, (layout, work, options) in pickle.loads((folder / "jobs").read_bytes()).items():
        if layout != current:
            join_ranks(**(current := layout))
        torch.save(work(folder / name, **options), folder / name / str(rank))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
