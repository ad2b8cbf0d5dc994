"""The supervised warm start, on the same trainer. It leaves a model in the format it came in."""

from actors.trainer.world import World
from runtime.config.train import SftSettings
from runtime.data import order
from runtime.data.dataset import Dataset
from runtime.families.base import sampled_cells
from runtime.families.checkpoint import save_model
from runtime.storage.run_folder import RunFolder
from runtime.training.packing import Branch, Tree
from runtime.training.sft import supervised_step
from runtime.training.trainer import Trainer
from runtime.trajectory import Ids


def warm_start(
    world: World,
    trainer: Trainer,
    settings: SftSettings,
    demonstrations: tuple[Dataset, list[Ids]],
    seed: int,
    folder: RunFolder,
) -> None:
    (prompts, actions), family = demonstrations, trainer.spec.family

    def example(position: int) -> Tree[Branch]:
        row = order.draw(seed, len(prompts), position).row
        branch = Branch(actions[row], sampled_cells(family, actions[row]))
        return Tree(prompts[row].tokens, [branch], prompts[row].codes)

    for step in range(settings.steps):
        batch = range(step * settings.batch, (step + 1) * settings.batch)
        metrics = supervised_step(trainer, list(map(example, batch)))
        if world.rank == 0:
            folder.sft.append([{"step": step, **metrics}])
    partial = world.lead(folder.desk.begin_folder)
    if world.rank == 0:
        save_model(family, trainer.weights(), partial)
    else:
        for _ in trainer.weights():  # Gathering each tensor takes every rank.
            pass
    world.lead(lambda: folder.commit_warm_start(partial))
