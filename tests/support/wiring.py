"""A trainer's `Refit`, WeightSync and Policy replicas, joined in this process instead of by Ray."""

import asyncio
from types import SimpleNamespace

from actors.trainer.refit import Refit
from actors.weight_sync import WeightSync
from deployments.client import Local
from deployments.policy import Policy
from runtime.config.engine import EngineSettings, RefitSettings
from runtime.config.run import ModelSettings
from runtime.engines.base import EngineSpec
from runtime.families import load_family
from tests.support.parts import DEVICE, tensors_of


def spec_of(folder, refit=None, **engine):
    model, refit = ModelSettings(path=str(folder), dtype="float32"), RefitSettings(**refit or {})
    return EngineSpec(model, EngineSettings(**engine), DEVICE.type, False, 16, 2000, refit=refit)


def new_policy(folder, refit=None, **engine):
    return Policy(spec_of(folder, refit, **engine), {})


class Driver:
    """One trainer rank that holds `tensors`. It runs on a thread, as it blocks."""

    rank = 0

    def __init__(self, model, *policies, **settings):
        self.tensors, self.published = tensors_of(model), []
        self.handles = {f"policy-{i}": Local(policy) for i, policy in enumerate(policies)}
        self.before_tensor = lambda name: None
        self._loop = asyncio.get_running_loop()
        settings = RefitSettings(**{"bucket_mb": 0.03, **settings})
        self.sync = WeightSync(settings, Local(SimpleNamespace(publish=self._record)))
        dtype = next(iter(self.tensors.values())).dtype
        self.spec = SimpleNamespace(family=load_family(str(model)), device=DEVICE, dtype=dtype)
        self.refit = Refit(self, self, self.sync, settings)

    async def publish(self, version):
        await self.sync.connect(self.handles)
        await asyncio.to_thread(self.refit.publish, version)

    def abandon(self):
        """All that happens when a driver is killed: its relays die, and nobody is told."""
        self.refit._outlets.close()

    async def close(self):
        self.abandon()
        await self.sync.release()

    def weights(self):
        for name, tensor in self.tensors.items():
            self.before_tensor(name)
            yield name, tensor

    def gather(self, value):
        return [value]

    def lead(self, work):
        return work()

    def ask(self, method, *arguments):
        return asyncio.run_coroutine_threadsafe(method(*arguments), self._loop).result()

    async def _record(self, version):
        self.published.append(version)
