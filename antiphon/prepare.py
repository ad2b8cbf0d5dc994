"""Everything that can be checked before a cluster starts or a model loads."""

from dataclasses import dataclass
from pathlib import Path

from runtime.backends import load_backend
from runtime.backends.base import Backend
from runtime.config.run import Settings
from runtime.data.dataset import Dataset
from runtime.data.rows import data_files
from runtime.errors import SettingsError
from runtime.rewards.function import load_function, source_file
from runtime.rewards.offline import check_rewards
from runtime.storage.run_folder import fingerprint
from runtime.trajectory import Ids


@dataclass(frozen=True)
class Inputs:
    backend: Backend
    prompts: Dataset
    held_out: Dataset | None
    demonstrations: tuple[Dataset, list[Ids]] | None

    @property
    def longest_prompt(self) -> int:
        return max(data.longest for data in (self.prompts, self.held_out) if data)


def check_model(settings: Settings, *, download: bool) -> Backend:
    """Reads no tensor, only their names and shapes. A hub model's need `download`."""
    model = settings.model
    backend = load_backend(model.path, weights=download and not model.random_weights)
    is_stored = not model.random_weights and (download or Path(model.path).is_dir())
    backend.check(settings, stored=is_stored)
    return backend


def check_demonstrations(settings: Settings, backend: Backend) -> tuple[Dataset, list[Ids]] | None:
    if settings.sft is None:
        return None
    return backend.demonstrations(settings.sft.data or settings.data.train, settings.data.column)


def check_inputs(settings: Settings) -> Inputs:
    check_rewards(settings)
    if settings.rollout.group < 2:
        raise SettingsError("rollout.group=1 gives no advantage to learn from; use at least 2")
    backend = check_model(settings, download=False)
    for reward in settings.rewards:
        if reward.needs not in (None, *backend.makes):
            raise SettingsError(
                f"the reward {reward.name} scores {reward.needs}, and {settings.model.path} "
                f"makes {' and '.join(backend.makes)}"
            )
    prompts = backend.prompts(settings.data.train, settings)
    held_out = backend.prompts(settings.data.eval, settings) if settings.data.eval else None
    if settings.engine.kind != "embedded" and any(d.voices for d in (prompts, held_out) if d):
        raise SettingsError(
            f"the data has `reference_audio`, and {settings.engine.kind}'s /generate has no field "
            "for it. Use engine.kind=embedded to clone voices."
        )
    return Inputs(backend, prompts, held_out, check_demonstrations(settings, backend))


def fingerprints(settings: Settings, backend: Backend, *datasets: Dataset | None) -> dict[str, str]:
    files = {
        "data.train": settings.data.train,
        "data.eval": settings.data.eval,
        "sft.data": settings.sft and (settings.sft.data or settings.data.train),
    }
    voices = dict.fromkeys(file for data in datasets if data for file in data.voices.values())
    functions = {
        f"rewards.{index}.function": _fingerprint_function(reward.function)
        for index, reward in enumerate(settings.rewards)
        if reward.kind == "python"
    }
    return {
        **functions,
        **({"reference_audio": fingerprint(*voices)} if voices else {}),
        "model.path": fingerprint(*backend.files(weights=not settings.model.random_weights)),
        **{key: fingerprint(*data_files(at)) for key, at in files.items() if at and at.exists()},
    }


def _fingerprint_function(reference: str) -> str:
    """Covers its name and its file, and not what that file imports."""
    load_function(reference)
    file = source_file(reference)
    return f"{reference.rpartition(':')[2]} {fingerprint(file) if file else ''}"
