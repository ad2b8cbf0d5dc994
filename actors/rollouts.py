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
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from actors.dashboard import Dashboard
from actors.sampler import Sampler
from deployments.apps import Handle
from runtime.config.run import Settings
from runtime.data import order
from runtime.data.dataset import Dataset
from runtime.engines.base import Request
from runtime.errors import RewardError
from runtime.storage.durable import write_file
from runtime.storage.ledger import step_name, store_media
from runtime.storage.logs import encode_lines
from runtime.storage.run_folder import RunFolder
from runtime.summary import sample_lines, summarise
from runtime.trajectory import Group, Prompt, Version

_HEARTBEAT_SECONDS = 10
_MOST_FAILING_STEPS = 3


@dataclass(frozen=True)
class Wave:
    groups: list[Group]
    is_last: bool = False
    wants_refit: bool = False


@dataclass
class _Step:
    size: int
    began: float = field(default_factory=time.monotonic)
    generated: float = 0.0
    sealed: float = 0.0
    groups: list[Group] = field(default_factory=list)
    handed_out: int = 0


class Rollouts:
    def __init__(
        self,
        settings: Settings,
        prompts: Dataset,
        held_out: Dataset | None,
        first_step: int,
        run: str,
    ) -> None:
        self._settings, self._prompts, self._held_out = settings, prompts, held_out
        self._folder, self._dashboard = RunFolder(settings.output), Dashboard(run)
        self._steps: dict[int, _Step] = {settings.steps: _Step(size=0)}
        self._next_step = first_step
        self._evaluated = (self._folder.evaluations.last() or {}).get("step")
        self._evaluating = self._wants_refit = False
        self._failing_steps = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._changed, self._published = asyncio.Event(), asyncio.Event()

    async def connect(self, policies: Mapping[str, Handle], scorers: Sequence[Handle]) -> None:
        self._sampler = Sampler(self._settings, policies, scorers, self._wait_for_refit)

    async def publish(self, version: Version) -> None:
        """WeightSync calls this once every replica provably holds `version`."""
        settings = self._settings
        self._wants_refit = False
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
            "flat_groups": sum(len({s.reward for s in g.scores} - {None}) < 2 for g in groups),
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
        return line

    def _next_wave(self, state: _Step) -> Wave | None:
        if self._failure is not None:
            raise self._failure
        if self._wants_refit:
            return Wave([], wants_refit=True)
        ready = sorted(state.groups[state.handed_out :], key=lambda group: group.slot)
        is_complete = len(state.groups) == state.size
        is_last = is_complete and not self._evaluating
        if not (is_last or (ready and is_complete) or self._is_worth_a_wave(ready)):
            return None
        if is_last and state.size:
            is_patient = self._failing_steps + 1 < _MOST_FAILING_STEPS
            is_failing = _refuse_failures(state.groups, tolerate_most=is_patient)
            self._failing_steps = self._failing_steps + 1 if is_failing else 0
        state.handed_out = len(state.groups)
        return Wave(ready, is_last)

    def _is_worth_a_wave(self, groups: Sequence[Group]) -> bool:
        train = self._settings.train
        tokens = sum(len(g.prompt.tokens) + sum(map(len, g.samples)) for g in groups)
        half_a_round = train.tokens_per_microbatch * train.parallel.shares / 2
        return tokens >= half_a_round and not self._settings.deterministic

    async def _roll_out(self, step: int, slot: int) -> None:
        settings, state, ledger = self._settings, self._steps[step], self._folder.ledger
        group = ledger.find(step, slot, self._prompts.__getitem__)
        if group is None:
            position = step * settings.rollout.prompts + slot
            epoch, row = order.draw(settings.seed, len(self._prompts), position)
            prompt = self._prompts[row]
            samples = await self._sampler.generate(self._request(prompt, epoch))
            state.generated = time.monotonic() - state.began
            scores = await self._sampler.score(prompt, samples)
            group = Group(step, slot, prompt, tuple(samples), tuple(scores))
            # A group with nothing to learn from is not worth keeping if its reward gets mended.
            if any(score.reward is not None for score in scores):
                group = await asyncio.to_thread(ledger.seal, group)
            else:
                group = await self._store(group, f"media/{step_name(step)}/{slot}")
            state.sealed = time.monotonic() - state.began
        state.groups.append(group)

    async def _evaluate(self, step: int, held_out: Dataset) -> None:
        folder = f"eval/{step_name(step)}"
        # Each group's deadline starts with its turn, however large the held-out set is.
        turns = asyncio.Semaphore(self._settings.engine.concurrency)

        async def evaluate(row: int) -> Group:
            async with turns:
                prompt = held_out[row]
                samples = await self._sampler.generate(self._request(prompt, None))
                scores = await self._sampler.score(prompt, samples)
                group = Group(step, row, prompt, tuple(samples), tuple(scores))
                return await self._store(group, f"{folder}/{row}")

        groups = await asyncio.gather(*map(evaluate, range(len(held_out))))
        _refuse_failures(groups, tolerate_most=False)
        lines = [
            {**line, "prompt": held_out.rows[line["prompt_id"]]["prompt"]}
            for line in sample_lines(groups)
        ]
        write_file(self._folder.path / folder / "samples.jsonl", encode_lines(lines))
        summary = {"step": step, **summarise(groups)}
        self._folder.evaluations.append([summary])
        self._dashboard.show("eval", summary)
        self._evaluating = False

    def _request(self, prompt: Prompt, epoch: int | None) -> Request:
        rollout, evaluation = self._settings.rollout, self._settings.eval
        count, temperature = rollout.group, rollout.temperature
        if epoch is None:
            count = evaluation.samples
            temperature = temperature if evaluation.temperature is None else evaluation.temperature
        seeds = order.sample_seeds(self._settings.seed, epoch, prompt.id, count)
        return Request(
            prompt, seeds, rollout.max_length, temperature, rollout.ignore_stop, epoch is None
        )

    async def _store(self, group: Group, stem: str) -> Group:
        samples = await asyncio.to_thread(store_media, self._folder.path, stem, group.samples)
        return Group(group.step, group.slot, group.prompt, samples, group.scores)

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


def _refuse_failures(groups: Sequence[Group], *, tolerate_most: bool) -> bool:
    """Returns whether most scores failed. That all of them did is never tolerated."""
    scores = [score for group in groups for score in group.scores]
    failures = [score.failure for score in scores if score.reward is None]
    most_failed = 2 * len(failures) > len(scores)
    if len(failures) == len(scores) or (most_failed and not tolerate_most):
        raise RewardError(
            f"the reward keeps failing, on {len(failures)} of the last {len(scores)} samples: "
            f"{failures[-1]}"
        )
    return most_failed
