"""Times the trainer on a group of agents' attempts: as one prefix tree, and as a row for each turn.

python benchmarks/agent_training.py text
python benchmarks/agent_training.py smol --opening 64 --turn 8
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from workloads import WORKLOADS

from runtime.backends import load_backend
from runtime.config.train import ObjectiveSettings
from runtime.devices import claim_device
from runtime.recipe import load_recipe
from runtime.training.grpo import GrpoStep
from runtime.trajectory import Group, Prompt, Score, Stop, Trajectory

TURNS, GROUP = 8, 8
# The samples are made up, so their log-probabilities are not the model's.
UNCHECKED = ObjectiveSettings(max_gap=1e9, max_gap_p99=1e9)


def sample_of(tokens: np.ndarray, mask: np.ndarray) -> Trajectory:
    steps = len(tokens)
    arrays = tokens[:, None], mask[:, None], np.zeros(steps, "f4"), np.zeros((steps, 2), "i4")
    return Trajectory(*arrays, Stop.FINISHED, parents=np.arange(-1, steps - 1, dtype="i4"))


def both_ways(opening: int, turn: int) -> dict[str, list[Group]]:
    """Each turn samples `turn` tokens, and is answered by as many."""
    random = np.random.default_rng(0)
    shared, turns = random.integers(6, 1000, opening, "i4"), np.arange(2 * TURNS - 1).repeat(turn)
    turns = np.append(np.full(opening, -1), turns)
    attempts = [
        np.append(shared, random.integers(6, 1000, len(turns) - opening, "i4"))
        for _ in range(GROUP)
    ]
    trees = [sample_of(tokens, turns % 2 == 0) for tokens in attempts]
    rows = [
        sample_of(tokens[turns <= at], (turns == at)[turns <= at])
        for tokens in attempts
        for at in range(0, 2 * TURNS, 2)
    ]
    nothing = Prompt(0, {}, np.zeros(0, "i4"))
    return {
        "tree": [Group(0, 0, nothing, tuple(trees), tuple(map(Score, range(GROUP))))],
        "rows": [Group(0, i, nothing, (row,), (Score(0),)) for i, row in enumerate(rows)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=("text", "smol"))
    parser.add_argument("--opening", type=int, default=512, help="tokens before the first turn")
    parser.add_argument("--turn", type=int, default=64, help="tokens of a reply, and of a result")
    parser.add_argument("--tokens", type=int, default=8192, help="in a micro-batch")
    arguments = parser.parse_args()
    device = claim_device("cuda" if torch.cuda.is_available() else "cpu")
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    with tempfile.TemporaryDirectory() as name:
        (file := Path(name, "recipe.yaml")).write_text(
            json.dumps(WORKLOADS[arguments.workload](file.parent, {}, None))
        )
        settings = load_recipe(file, [f"train.tokens_per_microbatch={arguments.tokens}"])
        (model := load_backend(settings.model)).join(settings, device, 600)
        trainer = model.trainer(settings, device)
    seconds, ways = {}, both_ways(arguments.opening, arguments.turn)
    # The first passes warm up, and on a GPU compile.
    for way in ("tree", "rows", "tree", "rows") if device.type == "cuda" else ("tree", *ways):
        began, step = time.monotonic(), GrpoStep(trainer, UNCHECKED, 1.0, 1)
        step.learn(ways[way])
        step.finish()
        seconds[f"{way}_seconds"] = round(time.monotonic() - began, 3)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
