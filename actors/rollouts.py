"""The Rollouts actor: keeps groups in flight up to the staleness bound, and writes the logs.

    publish(v) -> a task for each prompt up to step v + max_staleness: generate, score, seal
               -> an evaluation of v, when one is due
    wave(k)    <- the trainer, which waits here until enough of step k's groups are sealed

Tasks wait only for replicas, and for a refit if one has restarted. `wave` returns early to ask for
that refit, so neither side can wait for the other. Step k's last wave also waits for version k's
evaluation, which therefore sees one version.
"""

import asyncio
import time
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, islice
from statistics import fmean
from typing import Any

from ray.serve.handle import DeploymentHandle

from actors.dashboard import Dashboard
from actors.evaluation import evaluate, mostly_failed, refuse_failures
from actors.sampler import Sampler
from deployments.bundles import Bundling
from deployments.client import Plain
from runtime.agents.attempt import Call
from runtime.agents.capture import Coords
from runtime.config.run import Settings
from runtime.data import order
from runtime.data.dataset import Dataset
from runtime.engines.base import Request
from runtime.heap import trim_heap
from runtime.storage.ledger import Entry
from runtime.storage.run_folder import RunFolder
from runtime.summary import sample_lines, summarise
from runtime.trajectory import Group, Trajectory, Version

_HEARTBEAT_SECONDS = 10
_MOST_FAILING_STEPS = 3
# A wave is copied several times on its way to each rank, and a step's latents can be gigabytes.
_WAVE_BYTES = 2**28


@dataclass(frozen=True)
class Wave:
    groups: list[Group]
    is_last: bool = False
    wants_refit: bool = False
    wants_checkpoint: bool = False
    """Of the version that the trainer holds: it is the best so far, or the run is to stop."""
    wants_stop: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"groups": Plain(self.groups)}


@dataclass
class _Step:
    size: int
    began: float = field(default_factory=time.monotonic)
    generated: float = 0.0
    sealed: float = 0.0
    groups: list[Group] = field(default_factory=list)
    ready: list[Group] = field(default_factory=list)
    """Those that are not handed out yet."""
    ready_tokens: int = 0
    replaced: list[Group] = field(default_factory=list)
    is_best: bool = False

    def mark_generated(self) -> None:
        self.generated = time.monotonic() - self.began

    def hand_out(self) -> list[Group]:
        """The first slots that are ready, as many as fit in a wave, and at least one."""
        self.ready.sort(key=lambda group: group.slot)
        sizes = accumulate(group.nbytes for group in self.ready)
        count = max(1, sum(size <= _WAVE_BYTES for size in sizes))
        groups, self.ready = self.ready[:count], self.ready[count:]
        self.ready_tokens = sum(group.tokens for group in self.ready)
        return groups


class Rollouts:
    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        prompts: Dataset,
        held_out: Dataset | None,
        first_step: int,
        run: str,
    ) -> None:
        self._settings, self._prompts, self._held_out = settings, prompts, held_out
        self._folder, self._dashboard = folder, Dashboard(run)
        self._steps: dict[int, _Step] = {settings.steps: _Step(size=0)}
        self._next_step = first_step
        self._evaluated = (self._folder.evaluations.last() or {}).get("step")
        self._evaluating = self._wants_refit = self._wants_stop = False
        self._failing_steps = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._changed, self._published = asyncio.Event(), asyncio.Event()

    async def connect(self, apps: Mapping[str, Any], own_handle: Any) -> None:
        apps = {role: _bundling(role, handle) for role, handle in apps.items()}
        self._sampler = Sampler(self._settings, apps, self._wait_for_refit, own_handle)

    async def complete(self, call: Call) -> tuple[Coords, Trajectory]:
        """The gateway's way to the replicas."""
        return await self._sampler.complete(call)

    async def stop(self) -> None:
        self._wants_stop = True
        self._changed.set()

    async def publish(self, version: Version) -> None:
        """WeightSync calls this once every replica provably holds `version`."""
        settings = self._settings
        self._sampler.version, self._wants_refit = version, False
        self._published.set()
        self._published = asyncio.Event()
        while self._next_step < min(
            version.step + settings.rollout.max_staleness + 1, settings.steps
        ):
            self._steps[self._next_step] = _Step(settings.rollout.prompts)
            for slot in range(settings.rollout.prompts):
                self._start(self._roll_out(self._next_step, slot))
            self._next_step += 1
        is_due = version.step % settings.eval.every == 0 or version.step == settings.steps
        if self._held_out and is_due and self._evaluated != version.step:
            self._evaluated, self._evaluating = version.step, True
            self._start(self._evaluate(version.step, self._held_out))

    async def wave(self, step: int) -> Wave:
        """Hands out sealed groups once. The step after the last has none, only its evaluation."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                while (wave := self._next_wave(self._steps[step])) is None:
                    self._changed.clear()
                    await self._changed.wait()
                return wave
        return Wave([])

    async def record(self, step: int, trained: Mapping[str, float]) -> dict[str, float]:
        """Logs a trained step durably, and returns its line of metrics."""
        state = self._steps.pop(step)
        groups = sorted(state.groups, key=lambda group: group.slot)
        oldest = min(group.weight_steps[0] for group in groups)
        line = {
            "step": step,
            **summarise(groups),
            "flat_groups": sum(group.is_flat for group in groups),
            **self._before_replacing(state),
            "weight_version": oldest,
            "staleness": step - oldest,
            **trained,
            "generate_seconds": state.generated,
            "score_seconds": max(state.sealed - state.generated, 0),
        }
        await asyncio.to_thread(self._folder.samples.append, sample_lines(groups))
        await asyncio.to_thread(self._folder.metrics.append, [line])
        if cap := self._settings.checkpoint.media_mb:
            await asyncio.to_thread(self._folder.ledger.trim_media, step, cap)
        self._dashboard.show("train", line)
        trim_heap(step)
        return line

    def _next_wave(self, state: _Step) -> Wave | None:
        if self._failure is not None:
            raise self._failure
        if self._wants_stop:
            return Wave([], wants_checkpoint=True, wants_stop=True)
        if self._wants_refit:
            return Wave([], wants_refit=True)
        is_complete = len(state.groups) == state.size
        is_over = is_complete and not self._evaluating
        is_due = (state.ready and is_complete) or self._is_worth_a_wave(state.ready_tokens)
        if not (is_over or (is_due and not self._settings.placement.take_turns)):
            return None
        groups = state.hand_out()
        is_last = is_over and not state.ready
        if is_last and state.size:
            is_patient = self._failing_steps + 1 < _MOST_FAILING_STEPS
            is_failing = refuse_failures(state.groups, tolerate_most=is_patient)
            self._failing_steps = self._failing_steps + 1 if is_failing else 0
        return Wave(groups, is_last, wants_checkpoint=is_last and state.is_best)

    def _is_worth_a_wave(self, tokens: int) -> bool:
        train = self._settings.train
        half_a_round = train.tokens_per_microbatch * train.parallel.shares / 2
        return tokens >= half_a_round and not self._settings.deterministic

    def _before_replacing(self, state: _Step) -> dict[str, float]:
        """Replacing drops prompts that are always or never solved, which skews `reward`."""
        if not self._settings.rollout.replace_flat:
            return {}
        first = {group.slot: group for group in (*state.groups, *reversed(state.replaced))}
        rewards = [s.reward for g in first.values() for s in g.scores if s.reward is not None]
        unskewed = {"first_draw_reward": fmean(rewards)} if rewards else {}
        return {"replaced_groups": len(state.replaced), **unskewed}

    async def _roll_out(self, step: int, slot: int) -> None:
        settings, rollout, state = self._settings, self._settings.rollout, self._steps[step]
        position = step * rollout.prompts + slot
        draws = order.draws(settings.seed, len(self._prompts), position, settings.data.skip)
        tried: list[Group] = []
        for epoch, row, again in islice(draws, rollout.replace_flat + 1):
            seeds = order.sample_seeds(settings.seed, epoch, row, rollout.group, again)
            request = Request(
                self._prompts[row],
                seeds,
                rollout.max_length,
                rollout.temperature,
                rollout.ignore_stop,
            )
            parts = self._sampler.apart(request)
            sealed = (self._sealed(Entry(step, slot, again, i), part) for i, part in parts)
            tried.append(Group.joining(step, slot, request.prompt, await asyncio.gather(*sealed)))
            if not tried[-1].is_flat:
                break
        state.ready.append(group := tried.pop())
        state.ready_tokens += group.tokens
        state.groups.append(group.without_latents())
        state.replaced += map(Group.without_latents, tried)

    async def _sealed(self, entry: Entry, request: Request) -> Group:
        """Returns what the ledger holds, from an earlier start or else once it has been played."""
        state, ledger = self._steps[entry.step], self._folder.ledger
        if found := ledger.find(entry, request.prompt):
            return found
        staging = ledger.staging(entry.step)
        played = await self._sampler.play(request, staging, state.mark_generated)
        group = Group.joining(entry.step, entry.slot, request.prompt, [played])
        # Or a resume would meet the same failures, however well the reward had been mended.
        if not mostly_failed(group.scores):
            group = await asyncio.to_thread(ledger.seal, entry, group, played.manifest)
        else:
            group = await asyncio.to_thread(ledger.store_media, f"media/{entry.stem}", group)
        staging.discard(call["staging_key"] for call in played.manifest)
        state.sealed = time.monotonic() - state.began
        return group

    async def _evaluate(self, step: int, held_out: Dataset) -> None:
        earlier = self._folder.held_out_rewards.values()
        summary = await evaluate(self._sampler, self._settings, held_out, self._folder, step)
        self._dashboard.show("eval", summary)
        self._steps[step].is_best = all(summary["reward"] > reward for reward in earlier)
        self._evaluating = False

    async def _wait_for_refit(self) -> None:
        self._wants_refit = True
        self._changed.set()
        await self._published.wait()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                self._failure = self._failure or task.exception()
            self._changed.set()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)


def _bundling(role: str, handle: Any) -> Any:
    method = {"policy": "generate", "reward": "score"}.get(role.partition("-")[0])
    return Bundling(handle, method) if method and isinstance(handle, DeploymentHandle) else handle
