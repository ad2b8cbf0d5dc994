"""Decides where a recipe's parts run, and refuses a plan that cannot fit."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runtime.config.run import Settings
from runtime.errors import SettingsError

_SERVED_REWARD_GPUS = 0.25


@dataclass(frozen=True)
class Seat:
    """Where a trainer rank landed. Ray Train reserves the GPU; those who share it reserve none."""

    node: str
    gpu: str | None
    """A UUID, which names the same GPU in every process."""


@dataclass(frozen=True)
class Spot:
    """Where one Serve replica goes."""

    beside: int | None = None
    """The trainer rank whose node and device it shares."""
    gpus: float = 0
    avoids_trainer: bool = False
    with_driver: bool = False
    """A user's code runs where it was found, with all that it imports and reads."""

    def actor_options(self, seats: Sequence[Seat], driver: str = "") -> dict[str, Any]:
        options: dict[str, Any] = {"num_cpus": 0, "num_gpus": self.gpus}
        if self.with_driver:
            options["label_selector"] = {"ray.io/node-id": driver}
        if self.avoids_trainer:
            nodes = ",".join(sorted({seat.node for seat in seats}))
            options["label_selector"] = {"ray.io/node-id": f"!in({nodes})"}
        if self.beside is not None:
            variables = {
                "CUDA_VISIBLE_DEVICES": seats[self.beside].gpu or "",
                "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            }
            options["label_selector"] = {"ray.io/node-id": seats[self.beside].node}
            options["runtime_env"] = {"env_vars": variables}
        return options

    def __str__(self) -> str:
        if self.beside is not None:
            return f"beside trainer rank {self.beside}"
        if self.with_driver:
            return "the driver's node"
        node = "a node without the trainer" if self.avoids_trainer else "any node"
        return f"{node}, {self.gpus:g} GPUs"


@dataclass(frozen=True)
class Plan:
    device: str
    trainer_ranks: int
    spots: Mapping[str, Spot]
    """By role: `policy-0`, `reward-0` and so on."""

    @property
    def trainer_gpus(self) -> int:
        return self.trainer_ranks if self.device == "cuda" else 0

    @property
    def gpus(self) -> float:
        return self.trainer_gpus + sum(spot.gpus for spot in self.spots.values())

    def without(self, roles: Collection[str]) -> "Plan":
        spots = {role: spot for role, spot in self.spots.items() if role not in roles}
        return Plan(self.device, self.trainer_ranks, spots)

    def describe(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "gpus": self.gpus,
            "trainer_ranks": self.trainer_ranks,
            **{role: str(spot) for role, spot in self.spots.items()},
        }

    def check_fit(self, free: Mapping[str, float], seats: Sequence[Seat] | None = None) -> None:
        """`free` has each node's free GPUs. With `seats`, the trainer has already taken its own."""
        left = dict(free)
        fits = True
        trainer_nodes = {seat.node for seat in seats or ()}
        if seats is None and self.trainer_ranks:
            # Ray Train packs its workers onto as few nodes as it can.
            wanted = self.trainer_gpus
            for node in sorted(left, key=left.__getitem__, reverse=True):
                if wanted or not trainer_nodes:
                    taken = min(wanted, int(left[node]))
                    left[node], wanted = left[node] - taken, wanted - taken
                    trainer_nodes.add(node)
            fits = not wanted
        shares = {node: [1.0] * int(count) + [count % 1] for node, count in left.items()}
        for spot in sorted(self.spots.values(), key=lambda spot: -spot.gpus):
            allowed = left.keys() - (trainer_nodes if spot.avoids_trainer else set())
            if not allowed:
                raise SettingsError(
                    "placement.separate_nodes needs a node without the trainer, and the cluster "
                    f"has {len(left)} in all"
                )
            fits = _take(spot.gpus, [shares[node] for node in allowed]) and fits
        if not fits:
            needs = {"the trainer": 0 if seats else self.trainer_gpus}
            parts = [(role, spot.gpus) for role, spot in self.spots.items()]
            listed = ", ".join(f"{n:g} for {role}" for role, n in (*needs.items(), *parts) if n)
            raise SettingsError(
                f"this needs GPUs that are not free: {listed}. Free on each node: "
                f"{', '.join(f'{n:g}' for n in sorted(free.values(), reverse=True))}. Lower "
                "train.parallel, engine.replicas, engine.gpus or placement.reward_gpus, or set "
                "device=cpu."
            )


def _take(gpus: float, nodes: list[list[float]]) -> bool:
    """Each node lists what is free of each GPU. A share must fit on one, as Ray requires."""
    count, share = math.ceil(gpus), min(gpus, 1)
    for free in sorted(nodes, key=sum):
        roomy = sorted((left, gpu) for gpu, left in enumerate(free) if left >= share - 1e-6)
        if len(roomy) >= count:
            for _, gpu in roomy[:count]:
                free[gpu] -= share
            return True
    return False


def make_plan(settings: Settings, *, has_gpus: bool, serving: bool = False) -> Plan:
    """With `serving` there is no trainer: the apps outlive runs, and so own their GPUs."""
    device = settings.device if settings.device != "auto" else "cuda" if has_gpus else "cpu"
    ranks = 0 if serving else settings.train.parallel.ranks
    engine, placement = settings.engine, settings.placement

    def spot(gpus: float, when_served: float, turn: int, *, apart: bool = False) -> Spot:
        if serving:
            return Spot(gpus=(gpus or when_served) if device == "cuda" else 0)
        if device == "cuda" and (gpus or apart):
            return Spot(gpus=gpus or when_served, avoids_trainer=apart)
        return Spot(avoids_trainer=True) if apart else Spot(beside=turn % ranks)

    spots = {}
    for index in range(engine.replicas):
        own = spot(engine.gpus, 1, index, apart=placement.separate_nodes)
        spots[f"policy-{index}"] = Spot() if engine.is_attached else own
    for index, reward in enumerate(settings.all_rewards):
        if reward.uses_model:
            spots[f"reward-{index}"] = spot(placement.reward_gpus, _SERVED_REWARD_GPUS, -1 - index)
        elif not serving:
            # Served, a function would go on running after its file was edited.
            spots[f"reward-{index}"] = Spot(with_driver=reward.kind == "python")
    if settings.agent and not serving:
        spots["agent"] = Spot(with_driver=True)
    return Plan(device, ranks, spots)
