"""The embedded engine of flow models."""

from runtime.engines.base import EngineSpec
from runtime.engines.flow.queue import GroupQueue
from runtime.engines.flow.sampling import GroupSampler
from runtime.engines.threaded import ThreadedEngine
from runtime.families.flow.denoiser import FlowSpec
from runtime.families.flow.loading import adapter_of


class FlowEngine(ThreadedEngine):
    """It loads the frozen model itself. A refit brings only the adapter."""

    def __init__(self, flow: FlowSpec, spec: EngineSpec) -> None:
        sampler = GroupSampler(flow)
        adapter = adapter_of(sampler.denoiser.model)
        queue = GroupQueue(sampler.sample)
        super().__init__(queue, adapter, flow.device, flow.dtype, spec, sampler.denoiser)
