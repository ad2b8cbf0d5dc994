"""One supervised step on a trainer."""

from collections.abc import Sequence

from torch import Tensor

from runtime.training.packing import Branch, Tree
from runtime.training.trainer import Trainer


def supervised_step(trainer: Trainer, examples: Sequence[Tree[Branch]]) -> dict[str, float]:
    """Minimises the mean negative log-probability of a step."""
    losses: list[Tensor] = []

    def loss(_: int, logprobs: Tensor) -> Tensor:
        losses.append(-logprobs.detach().sum())
        return -logprobs.sum()

    count = sum(len(branch.actions) for tree in examples for branch in tree.branches)
    trainer.accumulate(trainer.pack(examples), 1.0, loss)
    trainer.reduce()
    lr, norm = trainer.lr, trainer.update(count)
    trainer.end_step()
    return {"loss": sum(trainer.gather(float(sum(losses)))) / count, "grad_norm": norm, "lr": lr}
