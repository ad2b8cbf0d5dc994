"""The Reward deployment: one reward, behind a bounded queue."""

import asyncio
from collections.abc import Mapping, Sequence

from deployments.bundles import TakesBundles
from deployments.ports import listen_on_node_address
from runtime.bounds import Bound
from runtime.imports import without_collections
from runtime.rewards.base import Reward, Sample
from runtime.rewards.settings import RewardSettings
from runtime.threads import in_thread
from runtime.trajectory import Score
from runtime.user_code import require_unedited


class Scorer(TakesBundles):
    def __init__(
        self, settings: RewardSettings, device: str, deterministic: bool, code: Mapping[str, str]
    ) -> None:
        listen_on_node_address()
        self._bound = Bound(settings.concurrency, settings.queue)
        self._reward = asyncio.ensure_future(
            in_thread(_build, settings, device, deterministic, code)
        )

    async def ready(self) -> None:
        await asyncio.shield(self._reward)

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        async with self._bound.turn():
            return await (await asyncio.shield(self._reward)).score(samples)


def _build(
    settings: RewardSettings, device: str, deterministic: bool, code: Mapping[str, str]
) -> Reward:
    require_unedited(code)
    with without_collections():
        if settings.uses_model:
            from runtime.devices import claim_device

            claim_device(device, deterministic=deterministic)
        return settings.build(device, deterministic)
