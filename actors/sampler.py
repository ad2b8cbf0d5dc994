"""Gets one prompt generated and scored, through full queues and replicas that restart."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from deployments.client import call
from runtime.agents import manifest
from runtime.agents.attempt import Call
from runtime.agents.capture import Coords
from runtime.bounds import Turns
from runtime.config.run import Settings
from runtime.engines.base import Request
from runtime.errors import BusyError, EngineError, NoWeightsError, ReplicaLostError
from runtime.rewards.base import Sample
from runtime.rewards.combine import Part, combine
from runtime.storage.durable import make_folder
from runtime.storage.staging import Staging
from runtime.trajectory import Score, Stop, Trajectory, Version

# A death fails every call in flight. Only a prompt that goes on killing when alone is to blame.
_DEATHS_IN_COMPANY, _DEATHS_ALONE = 2, 2
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Played:
    samples: Sequence[Trajectory]
    scores: Sequence[Score]
    manifest: Sequence[Mapping[str, Any]] = ()
    """Of an agent's attempt. Its calls stay staged until the caller discards them."""


class Sampler:
    """Takes the apps by role. `caller` is how the gateway reaches this object's `complete`."""

    def __init__(
        self,
        settings: Settings,
        apps: Mapping[str, Any],
        wait_for_refit: Callable[[], Awaitable[None]],
        caller: Any,
    ) -> None:
        self._settings, self._apps = settings, apps
        self._wait_for_refit, self._caller = wait_for_refit, caller
        self.version = Version(0, 0)
        self._load = Counter({role: 0 for role in apps if role.startswith("policy")})
        # Sending more than the queues hold would only bounce, and lose the order of steps.
        engine = settings.engine
        self._engine_turns = Turns(len(self._load) * (engine.concurrency + engine.queue))
        self._reward_turns = [Turns(reward.concurrency) for reward in settings.all_rewards]
        self._agent_turns = Turns(settings.agent.concurrency if settings.agent else 1)

    def apart(self, request: Request) -> list[tuple[int | None, Request]]:
        """Splits a group into what is played and sealed at once: all of it, or each attempt."""
        return list(enumerate(request.one_by_one())) if self._settings.agent else [(None, request)]

    async def play(
        self, request: Request, staging: Staging, generated: Callable[[], None] = lambda: None
    ) -> Played:
        if self._settings.agent:
            return await self._attempt(request, staging, generated)
        samples = await self._ask_policy("generate", request, request)
        generated()
        return Played(samples, combine(*await self._score(request, samples)))

    async def complete(self, asked: Call) -> tuple[Coords, Trajectory]:
        served: tuple[Coords, Trajectory] = await self._ask_policy("complete", asked, asked.request)
        return served

    async def _attempt(
        self, request: Request, staging: Staging, generated: Callable[[], None]
    ) -> Played:
        agent = self._settings.agent
        assert agent
        # The gateway keeps the attempt's own deadlines. This later one is for when it is frozen.
        deadline = 2 * agent.timeout + agent.max_turns * self._settings.rollout.timeout
        # Made here, since a network file system would remember that this node once missed it.
        make_folder(staging.folder)
        run = partial(call, self._apps["agent"], "run", request, staging, self._caller)
        try:
            outcome = await _persist(run, self._agent_turns, request, "the agent", deadline)
        except TimeoutError:
            raise EngineError(f"the agent's process did not answer in {deadline:g} s") from None
        generated()
        records, checked = await asyncio.to_thread(manifest.verify, outcome.receipt, staging)
        join = partial(manifest.join, records, outcome.stop, outcome.output, self.version)
        samples, own = [await asyncio.to_thread(join)], outcome.score
        if own and own.is_forfeit:
            return Played(samples, [own], checked)
        parts: Sequence[Part] = ()
        scores: list[Sequence[Score]] = []
        if own is None or own.reward is not None:
            parts, scores = await self._score(request, samples)
        if own or not parts:
            own = own or Score(None, "it returned no number, and the recipe has no `rewards`")
            parts, scores = (*parts, agent), [*scores, [own]]
        return Played(samples, combine(parts, scores), checked)

    async def _ask_policy(self, method: str, argument: object, request: Request) -> Any:
        async def on_idlest() -> Any:
            while True:
                role = min(self._load, key=self._load.__getitem__)
                self._load[role] += 1
                try:
                    return await call(self._apps[role], method, argument)
                except NoWeightsError:
                    await self._wait_for_refit()
                finally:
                    self._load[role] -= 1

        timeout = self._settings.rollout.timeout
        try:
            return await _persist(on_idlest, self._engine_turns, request, "the engine", timeout)
        except TimeoutError:
            raise EngineError(
                f"prompt {request.prompt.id} was not generated in rollout.timeout={timeout} s"
            ) from None

    async def _score(
        self, request: Request, samples: Sequence[Trajectory]
    ) -> tuple[Sequence[Part], list[Sequence[Score]]]:
        settings, row = self._settings, request.prompt.row
        shown = [Sample.of(row, s.output, s.stop == Stop.TRUNCATED) for s in samples]
        has_own = request.is_evaluation and settings.eval.rewards
        rewards = settings.eval.rewards if has_own else settings.rewards

        async def score(index: int) -> Sequence[Score]:
            reward, turns = settings.all_rewards[index], self._reward_turns[index]
            # A reward keeps its own deadline. This later one is for a replica that is frozen.
            deadline = 2 * reward.timeout * len(shown) + 60
            ask = partial(call, self._apps[f"reward-{index}"], "score", shown)
            try:
                return list(await _persist(ask, turns, request, f"reward {reward.name}", deadline))
            except TimeoutError:
                return [Score(None, f"its process did not answer in {deadline:g} s")] * len(shown)

        first = len(settings.rewards) if has_own else 0
        return rewards, await asyncio.gather(*map(score, range(first, first + len(rewards))))


async def _persist[T](
    ask: Callable[[], Awaitable[T]], turns: Turns, request: Request, who: str, seconds: float
) -> T:
    """Each try has `seconds` from its turn on, since going alone means a long wait for one."""
    for deaths in range(most := _DEATHS_IN_COMPANY + _DEATHS_ALONE):
        with suppress(ReplicaLostError):
            async with turns.take(alone=deaths >= _DEATHS_IN_COMPANY), asyncio.timeout(seconds):
                while True:
                    with suppress(BusyError):
                        return await ask()
                    await asyncio.sleep(_RETRY_SECONDS)
        await asyncio.sleep(_RETRY_SECONDS)
    row = request.prompt.id
    way_out = "It is held out" if request.is_evaluation else f"Add it to data.skip=[{row}] to go on"
    raise EngineError(
        f"{who} died {most} times on prompt {row}, the last {_DEATHS_ALONE} with nothing else to "
        f"do. It may be out of memory, or frozen. {way_out}."
    )
