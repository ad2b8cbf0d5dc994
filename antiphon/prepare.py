"""Everything that can be checked before a cluster starts or a model loads."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from runtime.backends import load_backend
from runtime.backends.base import Backend
from runtime.config.run import Settings
from runtime.data import order
from runtime.data.dataset import Dataset
from runtime.data.rows import Rows, read_rows
from runtime.data.sources import data_files
from runtime.errors import SettingsError
from runtime.imports import require
from runtime.paths import exists
from runtime.rewards.settings import RewardSettings
from runtime.storage.checksums import fingerprint
from runtime.trajectory import Ids
from runtime.user_code import fingerprint_code, load_function

# A file of up to this many rows is checked whole, however few of them the run draws.
_FIRST_ROWS = 20_000


@dataclass(frozen=True)
class Inputs:
    backend: Backend
    prompts: Dataset
    held_out: Dataset | None
    demonstrations: tuple[Dataset, list[Ids]] | None
    code: dict[str, str]
    """The fingerprints, by reference, of the user's code that must stay as it is."""


def check_inputs(settings: Settings) -> Inputs:
    if settings.rollout.group < 2:
        raise SettingsError("rollout.group=1 gives no advantage to learn from; use at least 2")
    backend = check_parts(settings)
    _refuse_leak("data.train", settings.data.train, settings.data.eval)
    rows = _checked_rows(settings.data.train, settings, settings.rewards)
    used = _drawn(settings, len(rows))
    prompts = _prompts(rows, used, settings.rollout.max_length, settings, backend)
    held_out = check_held_out(settings, backend) if settings.data.eval else None
    fixed = () if settings.accept_edited_code else settings.code.values()
    code = {reference: fingerprint_code(reference) for reference in fixed}
    return Inputs(backend, prompts, held_out, check_demonstrations(settings, backend), code)


def check_parts(settings: Settings) -> Backend:
    """Checks the model, the rewards and the agent."""
    if not settings.rewards and not settings.agent:
        raise SettingsError("rewards: the recipe has none")
    for reward in settings.all_rewards:
        reward.check()
    if settings.agent and settings.agent.function:
        load_function(settings.agent.function, "agent", "task")
    if settings.log.wandb:
        require("wandb")
    backend = check_model(settings, download=False)
    for reward in settings.all_rewards:
        if reward.needs not in (None, *backend.makes):
            raise SettingsError(
                f"the reward {reward.name} scores {reward.needs}, and {settings.model.path} "
                f"makes {' and '.join(backend.makes)}"
            )
    return backend


def check_model(settings: Settings, *, download: bool) -> Backend:
    """Reads no tensor, only their names and shapes. A hub model's need `download`."""
    model = settings.model
    backend = load_backend(model, download=download)
    is_stored = not model.random_weights and (download or Path(model.path).is_dir())
    backend.check(settings, stored=is_stored)
    return backend


def check_held_out(settings: Settings, backend: Backend) -> Dataset:
    if not settings.data.eval:
        raise SettingsError("data.eval: there are no held-out rows; add data.eval=FILE")
    rows = _checked_rows(settings.data.eval, settings, settings.eval_rewards)
    return _prompts(rows, range(len(rows)), settings.eval_length, settings, backend)


def check_demonstrations(settings: Settings, backend: Backend) -> tuple[Dataset, list[Ids]] | None:
    if settings.sft is None:
        return None
    file = settings.sft.data or settings.data.train
    _refuse_leak("sft.data" if settings.sft.data else "data.train", file, settings.data.eval)
    return backend.demonstrations(read_rows(file, settings.data.column))


def longest_prompt(settings: Settings, backend: Backend, *datasets: Dataset | None) -> int:
    if settings.agent:
        return min(settings.agent.max_tokens, backend.chat().context)
    return max(data.longest for data in datasets if data)


def fingerprints(settings: Settings, backend: Backend, *datasets: Dataset | None) -> dict[str, str]:
    sources = {
        "data.train": settings.data.train,
        "data.eval": settings.data.eval,
        "sft.data": settings.sft and (settings.sft.data or settings.data.train),
    }
    files = {key: [f for f in data_files(at) if exists(f)] for key, at in sources.items() if at}
    voices = {f for data in datasets if data for i, f in data.voices.items() if i < _FIRST_ROWS}
    files["reference_audio"] = sorted(voices)
    files["model.path"] = backend.files(weights=not settings.model.random_weights)
    return {
        **{key: fingerprint_code(reference) for key, reference in settings.code.items()},
        **{key: _fingerprint_judge(model) for key, model in settings.named("model").items()},
        **{key: fingerprint(*found) for key, found in files.items() if found},
    }


def _refuse_leak(key: str, train: Path, held_out: Path | None) -> None:
    """Naming the same source twice is taken as meant."""
    if held_out and held_out != train:
        trained = {file.resolve() for file in data_files(train)}
        if shared := [file for file in data_files(held_out) if file.resolve() in trained]:
            raise SettingsError(
                f"{key} and data.eval both take in {shared[0]}, so it would not be held out. "
                "Move it, or name the files by a pattern such as train-*.jsonl."
            )


def _checked_rows(path: Path, settings: Settings, rewards: Sequence[RewardSettings]) -> Rows:
    rows = read_rows(path, settings.data.column, settings.data.media)
    for reward in rewards:
        for place, row in rows.items():
            with place:
                reward.check_row(row["prompt"], row)
    return rows


def _prompts(
    rows: Rows, used: Collection[int], max_length: int, settings: Settings, backend: Backend
) -> Dataset:
    if settings.agent:
        backend.chat()
        return Dataset.untokenised(rows, used)
    prompts = backend.prompts(rows, used, max_length)
    if settings.engine.kind != "embedded" and prompts.voices:
        raise SettingsError(
            f"the data has `reference_audio`, and {settings.engine.kind}'s /generate has no field "
            "for it. Use engine.kind=embedded to clone voices."
        )
    return prompts


def _drawn(settings: Settings, size: int) -> Collection[int]:
    """The rows that the run can draw. Tokenising all of a large file would take minutes."""
    rollout, skipped = settings.rollout, set(settings.data.skip)
    if max(skipped, default=0) >= size or len(skipped) == size:
        raise SettingsError(f"data.skip must leave some of data.train's rows, 0 to {size - 1}")
    if (positions := settings.steps * rollout.prompts) >= size or size <= _FIRST_ROWS:
        return range(size)
    drawn = order.possible_rows(
        settings.seed, size, range(positions), skipped, rollout.replace_flat
    )
    return {*range(_FIRST_ROWS), *drawn}


def _fingerprint_judge(model: str) -> str:
    """A reward model on the hub is known by its name."""
    files = sorted(file for file in Path(model).glob("*") if file.is_file())
    return fingerprint(*files) if files else model
