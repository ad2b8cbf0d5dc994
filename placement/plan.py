"""Decides where a recipe's parts run, and refuses a plan that cannot fit."""

from dataclasses import dataclass
from typing import Any

from runtime.config.run import Settings
from runtime.errors import SettingsError


@dataclass(frozen=True)
class Seat:
    """Where a trainer rank landed. Ray Train reserves the GPU; those who share it reserve none."""

    node: str
    gpu: str | None
    """A UUID, which names the same GPU in every process."""

    def actor_options(self) -> dict[str, Any]:
        variables = {
            "CUDA_VISIBLE_DEVICES": self.gpu or "",
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        }
        return {
            "label_selector": {"ray.io/node-id": self.node},
            "runtime_env": {"env_vars": variables},
        }


@dataclass(frozen=True)
class Plan:
    device: str
    trainer_ranks: int
    engine_ranks: tuple[int, ...]
    """For each replica, the trainer rank whose device it shares."""
    reward_ranks: tuple[int | None, ...]
    """The same for each reward; None for one that needs no device."""

    def describe(self) -> dict[str, Any]:
        def beside(rank: int | None) -> str:
            return "any node, no GPU" if rank is None else f"beside trainer rank {rank}"

        return {
            "device": self.device,
            "gpus": self.trainer_ranks if self.device == "cuda" else 0,
            "trainer_ranks": self.trainer_ranks,
            "engines": list(map(beside, self.engine_ranks)),
            "rewards": list(map(beside, self.reward_ranks)),
        }


def make_plan(settings: Settings, gpus: int) -> Plan:
    ranks, replicas = settings.train.parallel.ranks, settings.engine.replicas
    device = settings.device if settings.device != "auto" else "cuda" if gpus else "cpu"
    if device == "cuda" and ranks > gpus:
        raise SettingsError(
            f"the trainer needs a GPU for each of its {ranks} ranks, and there are {gpus}. "
            "Lower train.parallel, or set device=cpu."
        )
    return Plan(
        device,
        ranks,
        tuple(replica % ranks for replica in range(replicas)),
        tuple(
            -(index + 1) % ranks if reward.uses_model else None
            for index, reward in enumerate(settings.rewards)
        ),
    )
