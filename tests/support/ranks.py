"""One rank of a trainer that is given 2 steps of loss 1 and 8 of loss 0, split in three ways."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import torch

from runtime.config.train import ObjectiveSettings
from runtime.training import grpo
from runtime.trajectory import Group, Score, Stop, Trajectory, versions_of
from tests.support.models import Reference
from tests.support.parts import FIRST, copy_of, new_trainer, prompt_of

model, folder, ranks, rank = Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:])
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
reference = Reference(model)


def group_of(steps, advantage):
    prompt, actions = prompt_of(4, 5, 6), np.arange(steps, dtype=np.int32)[:, None]
    mask = np.ones_like(actions, bool)
    logprobs = reference.logprobs(prompt.tokens, actions, mask).detach().numpy()
    sample = Trajectory(actions, mask, logprobs, versions_of(FIRST, steps), Stop.FINISHED)
    return Group(0, 0, prompt, (sample,), (Score(advantage),))


# At ratio 1 a step's loss is minus its advantage, so the rewards stand in as advantages.
grpo.advantages = list
short, long = group_of(2, -1.0), group_of(8, 0.0)
hidden = dataclasses.replace(long.samples[0], mask=np.zeros((8, 1), bool))
masked = dataclasses.replace(long, samples=(hidden,))
losses, gradients = [], []
for tokens, waves in [(99, [[short, long]]), (9, [[short, long]]), (99, [[short, masked], [long]])]:
    trainer = new_trainer(model, tokens)

    def record(count, trainer=trainer):
        gradients.append({n: g / count for n, g in copy_of(trainer.weights(gradient=True)).items()})
        return 0.0

    trainer.update = record
    step = grpo.GrpoStep(trainer, ObjectiveSettings(), 1.0, 1)
    for wave in waves:
        step.learn(wave)
    losses.append(step.finish()["loss"])
if rank == 0:
    (folder / "losses.json").write_text(json.dumps(losses))
    torch.save(gradients, folder / "gradients")
