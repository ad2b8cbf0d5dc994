"""A flow policy, as the embedded engine and the trainer both run it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from runtime.config.flow import FlowSettings
from runtime.config.run import ModelSettings
from runtime.config.train import LoraSettings
from runtime.devices import compute_dtype, prepare_compiler
from runtime.families.flow import loading
from runtime.families.flow.base import LATENTS, FlowFamily, Streams, Text
from runtime.families.flow.transition import Gaussian, transition
from runtime.trajectory import Floats

Sigmas = Mapping[str, tuple[float, float]]
"""Each stream's share of noise before and after a step."""


@dataclass(frozen=True)
class FlowSpec:
    family: FlowFamily
    model: ModelSettings
    flow: FlowSettings
    lora: LoraSettings
    seed: int
    device: torch.device
    takes_turns: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.model, self.device.type)

    @property
    def compiles(self) -> bool:
        is_wanted = self.flow.compile and not self.flow.shard
        return is_wanted and self.family.gains_from_compiling and self.device.type == "cuda"

    def load(self, part: str) -> Any:
        """The caller moves it to the device, whole or in shards."""
        if self.model.random_weights:
            place = torch.device("cpu") if self.takes_turns or self.flow.shard else self.device
            return loading.random_model(self.family.folder / part, self.dtype, self.seed, place)
        return loading.stored_model(self.family.folder / part, self.dtype)


class Denoiser:
    def __init__(self, spec: FlowSpec) -> None:
        self._family, self._flow = spec.family, spec.flow
        self.model = spec.load("transformer")
        loading.add_adapter(self.model, spec.family.adapted, spec.lora)
        self._device = spec.device
        adapter = set(loading.adapter_of(self.model).values())
        frozen = set(self.model.parameters()) - adapter if spec.takes_turns else ()
        self._parked = [(weight, weight.data) for weight in frozen]
        self.leave()
        if spec.compiles:
            prepare_compiler()
            # The first block and the last differ from the rest, and would each be compiled apart.
            for block in self.model.transformer_blocks[1:-1]:
                block.compile(dynamic=True)

    def leave(self) -> None:
        """The frozen model goes, and the adapter stays. The host always has a copy."""
        for weight, _ in self._parked:
            weight.data = weight.new_empty(0)
        if self._parked:
            torch.cuda.empty_cache()

    def arrive(self) -> None:
        for weight, parked in self._parked:
            if not weight.numel():
                weight.data = parked.to(self._device)

    def step(
        self, x: Streams, sigmas: Sigmas, texts: Mapping[str, Text], *, noisy: bool
    ) -> dict[str, Gaussian]:
        """Where each stream goes next. `texts` has the `prompt`, and for guidance a `negative`."""
        flow, now = self._flow, {name: pair[0] for name, pair in sigmas.items()}
        if flow.guidance == 1:
            flows = self._family.predict(self.model, flow, x, now, texts["prompt"])
        else:
            sides = texts["prompt"], texts["negative"]
            towards, away = self._family.predict_each(self.model, flow, x, now, sides)
            flows = {n: self._family.guide(towards[n], away[n], flow.guidance) for n in x}
        return {
            name: transition(
                flow.transition if noisy and name == LATENTS else "ode",
                *(x[name], flows[name], *sigmas[name], flow.noise),
            )
            for name in x
        }


def section(context: Mapping[str, Floats], title: str) -> dict[str, Floats]:
    """A flow trajectory's context has the keys `title/name`.

    `prompt` and `negative` hold the encoded texts. `sigmas` has each stream's [L + 1] shares of
    noise. `before` has each stream ahead of every step, [L, ...]; but of `LATENTS` only ahead of
    the first, since the actions are the rest.
    """
    start = f"{title}/"
    return {k.removeprefix(start): array for k, array in context.items() if k.startswith(start)}


def texts_of(context: Mapping[str, Floats], device: torch.device) -> dict[str, Text]:
    return {
        title: {name: torch.tensor(a, device=device) for name, a in section(context, title).items()}
        for title in ("prompt", "negative")
    }
