"""Text and speech models, which megatron-core trains."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from runtime.agents.chat import Chat
from runtime.backends.base import Compared
from runtime.config.run import Settings
from runtime.data.dataset import Dataset, load_demonstrations, load_prompts
from runtime.data.rows import Rows
from runtime.data.voices import ClonesVoices
from runtime.devices import compute_dtype
from runtime.engines import build_engine
from runtime.engines.base import Engine, EngineSpec
from runtime.engines.megatron.needs import check_needs
from runtime.errors import SettingsError
from runtime.families import checkpoint
from runtime.families.base import Family
from runtime.families.text import Text
from runtime.paths import exists
from runtime.storage.checksums import fingerprint
from runtime.storage.run_folder import RunFolder
from runtime.training.layout import check_layout
from runtime.trajectory import Ids, Trajectory

if TYPE_CHECKING:
    from runtime.export import Export
    from runtime.training.trainer import Trainer, TrainerSpec


class TokenBackend:
    """megatron-core takes seconds to import, so only a trainer worker does."""

    def __init__(self, family: Family) -> None:
        self.family, self.makes = family, (family.makes,)

    def files(self, *, weights: bool) -> list[Path]:
        return checkpoint.model_files(self.family, weights=weights)

    def identity(self, settings: Settings) -> str:
        description, model = fingerprint(*self.files(weights=False)), settings.model
        if self.family.makes != "audio":
            return description
        # The codec is among the weights, and no refit replaces it. A hub's may not be here yet.
        is_local = Path(model.path).is_dir() and not model.random_weights
        codec = fingerprint(*self.files(weights=True)) if is_local else model.model_dump_json()
        return description + codec

    def check(self, settings: Settings, *, stored: bool) -> None:
        if settings.flow:
            raise SettingsError(f"flow: {settings.model.path} is no flow model; remove the section")
        if settings.engine.kind == "sglang-diffusion":
            raise SettingsError("engine.kind=sglang-diffusion runs only flow models")
        is_composite = isinstance(self.family, Text) and self.family.prefix
        if settings.engine.kind == "sglang" and is_composite:
            raise SettingsError(
                f"engine.kind=sglang names the tensors of {settings.model.path} otherwise, and "
                "cannot be refitted; use sglang-omni"
            )
        if settings.engine.kind == "megatron-inference":
            check_needs(self.family, settings.model, settings.device)
        check_layout(self.family.backbone, settings.train.parallel)
        if stored:
            checkpoint.stored_weights(self.family, self.family.folder)

    def describe(self, settings: Settings, longest_prompt: int, device: str) -> dict[str, Any]:
        from runtime.memory import estimate_memory

        report: dict[str, Any] = {"parameters": checkpoint.parameter_count(self.family)}
        if device == "cuda":
            gib = settings.placement.gpu_gib
            memory = estimate_memory(settings, self.family, longest_prompt, gib)
            report["memory"] = {"gpu_gib": gib, **memory.describe()}
        return report

    def prompts(self, rows: Rows, used: Collection[int], max_length: int) -> Dataset:
        return load_prompts(rows, used, self.family, max_length)

    def demonstrations(self, rows: Rows) -> tuple[Dataset, list[Ids]]:
        return load_demonstrations(rows, self.family)

    def chat(self) -> Chat:
        if not isinstance(self.family, Text):
            raise SettingsError(f"agent: {self.family.folder} is no text model")
        return Chat(self.family)

    def complete(self, datasets: list[Dataset], settings: Settings) -> None:
        voiced = [data for data in datasets if data.voices]
        if voiced and isinstance(self.family, ClonesVoices):
            encode = self.family.voice_encoder(random_weights=settings.model.random_weights)
            for data in voiced:
                data.encode_voices(encode)

    def engine(self, spec: EngineSpec) -> Engine:
        return build_engine(self.family, spec)

    def check_sample(self, sample: Trajectory) -> None:
        sample.check_actions(self.family.cells, self.family.choices)

    def join(self, settings: Settings, device: torch.device, timeout: float) -> None:
        from runtime.training.trainer import start_megatron

        start_megatron(device, settings.train.parallel, timeout)

    def supervised_trainer(self, settings: Settings, device: torch.device) -> "Trainer":
        from runtime.training.trainer import Trainer

        assert settings.sft
        start = self._base(settings, device)
        return Trainer(self._spec(settings, device), start, settings.sft, settings.sft.steps)

    def trainer(self, settings: Settings, device: torch.device) -> "Trainer":
        from runtime.training.trainer import Trainer

        return Trainer(
            self._spec(settings, device),
            self._start(settings, device),
            settings.train,
            settings.steps,
            keep_reference=settings.objective.kl > 0,
            lora=settings.train.lora,
        )

    def export(self, export: "Export", folder: Path) -> None:
        from runtime.backends.token_export import write_export

        write_export(self.family, export, folder)

    def compared(
        self, settings: Settings, device: torch.device, trained: "Export | Path"
    ) -> Compared:
        from runtime.backends.token_export import Trained

        weights, dtype = self.family.weights, compute_dtype(settings.model, device.type)

        def each(source: checkpoint.WeightSource) -> Iterator[tuple[str, torch.Tensor]]:
            return ((weight.name, source(weight).to(dtype)) for weight in weights)

        new: Iterator[tuple[str, torch.Tensor]]
        if not isinstance(trained, Path):
            new = ((name, t.to(dtype)) for name, t in Trained(self.family, trained).weights())
        elif exists(trained / "adapter_config.json"):
            raise SettingsError(f"{trained} is only an adapter; evaluate its run instead")
        else:
            new = each(checkpoint.stored_weights(self.family, trained))
        largest = max(math.prod(weight.shape) for weight in weights) * dtype.itemsize
        return Compared(each(self._start(settings, device)), new, largest)

    def _start(self, settings: Settings, device: torch.device) -> checkpoint.WeightSource:
        """Version 0."""
        if settings.sft:
            return checkpoint.stored_weights(self.family, RunFolder(settings.output).warm_start)
        return self._base(settings, device)

    def _base(self, settings: Settings, device: torch.device) -> checkpoint.WeightSource:
        if settings.model.random_weights:
            # A resume draws a frozen base again, maybe on another device, whose generator differs.
            is_frozen = settings.train.lora or settings.objective.kl
            place = torch.device("cpu") if is_frozen else device
            return checkpoint.random_weights(settings.seed, place)
        return checkpoint.stored_weights(self.family, self.family.folder)

    def _spec(self, settings: Settings, device: torch.device) -> "TrainerSpec":
        from runtime.training.trainer import TrainerSpec

        train, dtype = settings.train, compute_dtype(settings.model, device.type)
        return TrainerSpec(self.family, device, dtype, train.tokens_per_microbatch, train.recompute)
