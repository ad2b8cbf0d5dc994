"""Everything that can be checked before a cluster starts or a model loads."""

import inspect
from dataclasses import dataclass
from pathlib import Path

from runtime.config.run import Settings
from runtime.data.dataset import Dataset, load_demonstrations, load_prompts
from runtime.data.voices import ClonesVoices
from runtime.errors import SettingsError
from runtime.families import load_family
from runtime.families.base import Family
from runtime.families.checkpoint import model_files, stored_weights
from runtime.rewards.function import load_function
from runtime.storage.run_folder import fingerprint
from runtime.training.layout import check_layout
from runtime.trajectory import Ids


@dataclass(frozen=True)
class Inputs:
    family: Family
    prompts: Dataset
    held_out: Dataset | None
    demonstrations: tuple[Dataset, list[Ids]] | None

    @property
    def longest_prompt(self) -> int:
        return max(data.longest for data in (self.prompts, self.held_out) if data)


def check_model(settings: Settings, *, download: bool) -> Family:
    """Reads no tensor, only their names and shapes. A hub model's need `download`."""
    model = settings.model
    family = load_family(model.path, weights=download and not model.random_weights)
    check_layout(family.backbone, settings.train.parallel)
    if not model.random_weights and (download or Path(model.path).is_dir()):
        stored_weights(family, family.folder)
    return family


def check_demonstrations(settings: Settings, family: Family) -> tuple[Dataset, list[Ids]] | None:
    if settings.sft is None:
        return None
    return load_demonstrations(settings.sft.data or settings.data.train, family)


def check_rewards(settings: Settings) -> None:
    if not settings.rewards:
        raise SettingsError("rewards: the recipe has none")
    for reward in settings.rewards:
        reward.check()


def check_inputs(settings: Settings) -> Inputs:
    check_rewards(settings)
    if settings.rollout.group < 2:
        raise SettingsError("rollout.group=1 gives no advantage to learn from; use at least 2")
    family = check_model(settings, download=False)
    for reward in settings.rewards:
        if reward.needs not in (None, family.makes):
            raise SettingsError(
                f"the reward {reward.name} scores {reward.needs}, and {settings.model.path} "
                f"makes {family.makes}"
            )

    def load(file: Path) -> Dataset:
        return load_prompts(file, family, settings.rewards, settings.rollout.max_length)

    prompts = load(settings.data.train)
    held_out = load(settings.data.eval) if settings.data.eval else None
    if settings.engine.kind != "embedded" and any(d.voices for d in (prompts, held_out) if d):
        raise SettingsError(
            f"the data has `reference_audio`, and {settings.engine.kind}'s /generate has no field "
            "for it. Use engine.kind=embedded to clone voices."
        )
    return Inputs(family, prompts, held_out, check_demonstrations(settings, family))


def encode_voices(settings: Settings, family: Family, *datasets: Dataset | None) -> None:
    if (voiced := [data for data in datasets if data and data.voices]) and isinstance(
        family, ClonesVoices
    ):
        encode = family.voice_encoder(random_weights=settings.model.random_weights)
        for data in voiced:
            data.encode_voices(encode)


def fingerprints(settings: Settings, family: Family, *datasets: Dataset | None) -> dict[str, str]:
    files = {
        "data.train": settings.data.train,
        "data.eval": settings.data.eval,
        "sft.data": settings.sft and (settings.sft.data or settings.data.train),
    }
    voices = dict.fromkeys(file for data in datasets if data for file in data.voices.values())
    functions = {
        f"rewards.{index}.function": load_function(reward.function)
        for index, reward in enumerate(settings.rewards)
        if reward.kind == "python"
    }
    return {
        **{key: _fingerprint_function(function) for key, function in functions.items()},
        **({"reference_audio": fingerprint(*voices)} if voices else {}),
        "model.path": fingerprint_model(family, weights=not settings.model.random_weights),
        **{key: fingerprint(file) for key, file in files.items() if file and file.is_file()},
    }


def fingerprint_model(family: Family, *, weights: bool) -> str:
    return fingerprint(*model_files(family, weights=weights))


def _fingerprint_function(function: object) -> str:
    """Covers the file that defines it, and not what that file imports."""
    file = getattr(inspect.getmodule(function), "__file__", None)
    return f"{getattr(function, '__name__', '')} {fingerprint(Path(file)) if file else ''}"
