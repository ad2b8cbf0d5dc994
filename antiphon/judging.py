"""Wires `antiphon eval`: the run's own apps, in this process, with weights from a file."""

import asyncio
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import placement.cluster  # noqa: F401  # isort: skip (configures Ray first)

import torch
from torch import Tensor

from actors.evaluation import evaluate
from actors.sampler import Sampler
from antiphon import prepare
from antiphon.failures import explained
from deployments.catalogue import apps_of
from deployments.client import Local
from placement.plan import make_plan
from runtime.audio import InvalidAudioError
from runtime.backends.base import Compared
from runtime.config.run import Settings
from runtime.data.dataset import Dataset
from runtime.errors import EngineError, SettingsError
from runtime.export import Choice, Export, Origin, new_folder, open_checkpoint, refuse_existing
from runtime.refit.sender import Sender
from runtime.report import write_report
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Version


def judge(settings: Settings, model: Choice | Origin, output: Path | None) -> dict[str, Any]:
    """`model` is a checkpoint of the run in `settings.output`, or an export."""
    if output:
        refuse_existing(output)
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise SettingsError("device=cuda, and this machine has no GPU; add device=cpu")
    settings = _for_this_process(settings)
    prepare.check_parts(settings)
    backend = prepare.check_model(settings, download=True)
    held_out = prepare.check_held_out(settings, backend)
    source: Export | Path
    if isinstance(model, Origin):
        model.check_base(settings, backend)
        source, step = model.folder, model.step
    else:
        source = open_checkpoint(settings, backend, model)
        step = source.step
    plan = make_plan(settings, has_gpus=torch.cuda.is_available())
    compared = backend.compared(settings, torch.device(plan.device), source)
    backend.complete([held_out], settings)
    for reward in settings.rewards:
        reward.download()
    apps = apps_of(settings, plan, prepare.longest_prompt(settings, backend, held_out), "", {})
    with new_folder(output) if output else tempfile.TemporaryDirectory() as place:
        folder = RunFolder(Path(place))
        with explained(folder.path):
            result = asyncio.run(_compare(settings, apps, held_out, folder, compared, step))
        write_report(folder, (output or settings.output).name)
    return result


def _for_this_process(settings: Settings) -> Settings:
    """One embedded engine with a full batch, and only the rewards that judge."""
    sizes = settings.engine.model_dump(include={"concurrency", "max_batch", "cache_tokens"})
    engine = type(settings.engine)(**sizes)
    rollout = {"prompts": engine.max_batch, "group": settings.eval.samples, "max_staleness": 0}
    return settings.model_copy(
        update={
            "engine": engine,
            "rewards": settings.eval_rewards,
            "eval": settings.eval.model_copy(update={"rewards": ()}),
            "rollout": settings.rollout.model_copy(update=rollout),
            "placement": type(settings.placement)(),
        }
    )


async def _compare(
    settings: Settings,
    apps: Mapping[str, Any],
    held_out: Dataset,
    folder: RunFolder,
    compared: Compared,
    step: int,
) -> dict[str, Any]:
    parts = {role: app.kind(*app.arguments) for role, app in apps.items()}
    policy = parts["policy-0"]
    await asyncio.gather(*(part.ready() for part in parts.values() if part is not policy))
    handles, caller = {role: Local(part) for role, part in parts.items()}, Local(None)
    scorers = [_Timed(handle) for role, handle in handles.items() if role.startswith("reward")]
    caller.target = sampler = Sampler(settings, handles, _no_refit, caller)
    sender = Sender([compared.largest], 0, torch.device("cpu"))
    result = {}
    try:
        for name, tensors, at in (("base", compared.base, 0), ("trained", compared.trained, step)):
            await _load(policy, sender, tensors, Version(0, at))
            result[name] = await evaluate(sampler, settings, held_out, folder, at)
    finally:
        if settings.agent:
            await parts["agent"].close()
    speeds = zip(settings.rewards, scorers, strict=True)
    return result | {"scoring": {reward.name: scorer.speed() for reward, scorer in speeds}}


async def _no_refit() -> None:
    raise EngineError("the engine lost its weights")


async def _load(
    policy: Any, sender: Sender, tensors: Iterable[tuple[str, Tensor]], version: Version
) -> None:
    """An ordinary refit, so that every tensor is proved to have arrived."""
    await policy.describe()
    await policy.pause("eval", sender.link)
    for bucket in sender.buckets(tensors):
        await policy.load("eval", bucket)
    await policy.resume("eval", version)


class _Timed:
    """Stands between a handle and its scorer, and counts the time in which that has work."""

    def __init__(self, handle: Local) -> None:
        self._scorer, handle.target = handle.target, self
        self._busy = self._samples = 0
        self._seconds = self._heard = 0.0

    async def score(self, samples: Sequence[Any]) -> Any:
        self._samples += len(samples)
        for sample in samples:
            with suppress(InvalidAudioError):
                self._heard += sample.audio.seconds if sample.audio else 0
        self._seconds -= 0 if self._busy else time.monotonic()
        self._busy += 1
        try:
            return await self._scorer.score(samples)
        finally:
            self._busy -= 1
            self._seconds += 0 if self._busy else time.monotonic()

    def speed(self) -> dict[str, float]:
        done = {"samples": self._samples, "audio_seconds": self._heard}
        rates = {f"{key}_per_second": count / self._seconds for key, count in done.items() if count}
        return {"seconds": self._seconds, **rates}
