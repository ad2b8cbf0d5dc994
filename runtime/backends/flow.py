"""Image and video models, which diffusers and peft train through a LoRA adapter."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch

from runtime.backends.base import Compared
from runtime.config.flow import SIZES, FlowSettings
from runtime.config.run import Settings
from runtime.data.dataset import Dataset
from runtime.data.rows import Rows
from runtime.devices import claim_device
from runtime.engines.base import Engine, EngineSpec
from runtime.errors import DataError, ModelError, SettingsError, TrajectoryError
from runtime.families.files import save_tensors
from runtime.families.flow import loading
from runtime.families.flow.base import LATENTS, FlowFamily
from runtime.families.flow.denoiser import FlowSpec
from runtime.imports import require
from runtime.models import file_patterns
from runtime.storage.checksums import fingerprint
from runtime.training.flow.adapter import WEIGHTS_FILE, read_tensors
from runtime.training.flow.trainer import FlowTrainer
from runtime.trajectory import Trajectory

if TYPE_CHECKING:
    from runtime.export import Export

_EXPORTED = "pytorch_lora_weights.safetensors"
_NO_WARM_START = "sft: a flow model has no supervised warm start"


class FlowBackend:
    def __init__(self, family: FlowFamily) -> None:
        self.family, self.makes = family, family.makes

    def files(self, *, weights: bool) -> list[Path]:
        patterns = file_patterns(weights=weights)
        found = (
            file for part in self.family.parts for file in (self.family.folder / part).glob("*")
        )
        return sorted(file for file in found if any(map(file.match, patterns)))

    def identity(self, settings: Settings) -> str:
        is_random = settings.model.random_weights
        base = fingerprint(*self.files(weights=not is_random))
        return repr(
            (base, settings.seed if is_random else None, settings.flow, settings.train.lora)
        )

    def check(self, settings: Settings, *, stored: bool) -> None:
        flow, name = settings.flow, settings.model.path
        require("diffusers", "peft", "accelerate", "av")
        if flow is None:
            raise SettingsError(f"{name} is a flow model, so the recipe needs a `flow` section")
        if problem := next(_problems(settings, flow), None):
            raise SettingsError(problem)
        for key in sorted({*SIZES} - {*self.family.sized_by}):
            if getattr(flow, key) != FlowSettings.model_fields[key].default:
                own = ", ".join(f"flow.{own}" for own in self.family.sized_by)
                raise SettingsError(f"flow.{key} does not apply to {name}, which takes {own}")
        self.family.check(flow)
        if settings.engine.kind == "sglang-diffusion":
            self._check_served(settings)
        elif "text_encoder" not in self.family.parts and not (
            self.family.is_toy or settings.model.random_weights
        ):
            raise ModelError(f"{name} lists no text_encoder, so it cannot read a prompt")
        # A server may read the others from elsewhere.
        parts = self.family.parts if settings.engine.kind == "embedded" else ["transformer"]
        models = (p for p in parts if not (p.startswith("tokenizer") or p.endswith("scheduler")))
        for part in models if stored else ():
            if not any((self.family.folder / part).glob("*.safetensors")):
                raise ModelError(f"{name} has no {part}/*.safetensors")

    def describe(self, settings: Settings, longest_prompt: int, device: str) -> dict[str, Any]:
        assert settings.flow
        model = loading.empty_model(self.family.folder / "transformer")
        return {
            "parameters": model.num_parameters(),
            "latent_shape": self.family.shapes(settings.flow)[LATENTS],
            "latent_tokens": self.family.tokens(settings.flow),
        }

    def prompts(self, rows: Rows, used: Collection[int], max_length: int) -> Dataset:
        for place, row in rows.items():
            with place:
                if not isinstance(row["prompt"], str):
                    raise DataError("a flow model's prompt is a text, not a chat")
        return Dataset.untokenised(rows, used)

    def demonstrations(self, rows: Rows) -> NoReturn:
        raise SettingsError(_NO_WARM_START)

    def chat(self) -> NoReturn:
        raise SettingsError(f"agent: {self.family.folder} is no text model")

    def complete(self, datasets: list[Dataset], settings: Settings) -> None:
        pass

    def engine(self, spec: EngineSpec) -> Engine:
        from runtime.engines.flow.embedded import FlowEngine
        from runtime.engines.flow.server import DiffusionServerEngine

        assert spec.flow and spec.lora
        is_served = spec.settings.kind == "sglang-diffusion"
        device = torch.device(spec.device)
        if not spec.settings.is_attached:
            device = claim_device(
                spec.device, sharers=spec.sharers, deterministic=spec.deterministic
            )
        flow = FlowSpec(
            self.family, spec.model, spec.flow, spec.lora, spec.seed, device, spec.takes_turns
        )
        return DiffusionServerEngine(flow, spec) if is_served else FlowEngine(flow, spec)

    def check_sample(self, sample: Trajectory) -> None:
        if not np.isfinite(sample.actions).all():
            raise TrajectoryError("a latent is not finite. Lower train.lr or flow.noise.")

    def join(self, settings: Settings, device: torch.device, timeout: float) -> None:
        pass

    def supervised_trainer(self, settings: Settings, device: torch.device) -> NoReturn:
        raise SettingsError(_NO_WARM_START)

    def trainer(self, settings: Settings, device: torch.device) -> FlowTrainer:
        train = settings.train
        assert settings.flow and train.lora
        turns = settings.placement.take_turns
        spec = FlowSpec(
            self.family, settings.model, settings.flow, train.lora, settings.seed, device, turns
        )
        return FlowTrainer(spec, train, settings.steps, keep_reference=settings.objective.kl > 0)

    def export(self, export: "Export", folder: Path) -> None:
        """Always the adapter, in diffusers' format."""
        if export.standalone:
            raise SettingsError(f"standalone: {self.family.folder} has no text model")
        lora = export.settings.train.lora
        assert lora
        stored = read_tensors(export.run.checkpoint(export.step) / WEIGHTS_FILE)
        tensors = {f"transformer.{name}": f for name, f in loading.scaled(stored, lora).items()}
        save_tensors(tensors, folder / _EXPORTED)

    def compared(
        self, settings: Settings, device: torch.device, trained: "Export | Path"
    ) -> Compared:
        assert settings.train.lora
        if isinstance(trained, Path):
            stored = loading.scaled(read_tensors(trained / _EXPORTED), settings.train.lora, -1)
            adapter = {name.removeprefix("transformer."): f for name, f in stored.items()}
        else:
            adapter = dict(read_tensors(trained.run.checkpoint(trained.step) / WEIGHTS_FILE))
        nothing = {name: torch.zeros_like(factor) for name, factor in adapter.items()}
        return Compared(nothing.items(), adapter.items(), max(f.nbytes for f in adapter.values()))

    def _check_served(self, settings: Settings) -> None:
        assert settings.flow
        self.family.served_request(settings.flow)
        if settings.model.random_weights:
            raise SettingsError(
                "model.random_weights: a server keeps the base model that it loaded"
            )
        if any(reward.needs == "audio" for reward in settings.all_rewards):
            raise SettingsError(
                "sglang-diffusion returns no sound to reward; use the embedded engine"
            )
        if settings.rollout.max_staleness and self.family.unreturned_noise(settings.flow, 0):
            raise SettingsError(
                "sglang-diffusion does not return this model's audio, and only the weights that "
                "sampled can replay it. Set rollout.max_staleness=0."
            )


def _problems(settings: Settings, flow: FlowSettings) -> Iterator[str]:
    layout, engine, rollout = settings.train.parallel, settings.engine, settings.rollout
    if settings.sft:
        yield _NO_WARM_START
    if not settings.train.lora:
        yield "train.lora: a flow model is trained only through LoRA"
    if layout.ranks != layout.data:
        yield "train.parallel: a flow model takes only `data`; to split it, add flow.shard=true"
    if engine.kind not in ("embedded", "sglang-diffusion"):
        yield f"engine.kind={engine.kind} runs no flow model; use embedded or sglang-diffusion"
    if rollout.temperature != 1 or settings.eval.temperature is not None:
        yield "a temperature has no meaning for a flow model; set flow.noise instead"
    if flow.transition == "cps" and flow.window[1] == flow.steps:
        yield (
            "flow.window holds the last step, where cps adds no noise and is singular. End it at "
            f"{flow.steps - 1}."
        )
    if settings.placement.take_turns and flow.shard:
        yield "placement.take_turns needs flow.shard=false"
