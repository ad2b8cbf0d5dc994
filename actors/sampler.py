"""Gets one prompt generated and scored, through full queues and replicas that restart."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence

from deployments.apps import Handle
from deployments.client import call
from runtime.config.run import Settings
from runtime.engines.base import Request
from runtime.errors import BusyError, EngineError, NoWeightsError, ReplicaLostError
from runtime.rewards.base import Sample
from runtime.rewards.combine import combine
from runtime.rewards.settings import RewardSettings
from runtime.trajectory import Prompt, Score, Stop, Trajectory

_MOST_DEATHS = 3
_RETRY_SECONDS = 0.2


class Sampler:
    def __init__(
        self,
        settings: Settings,
        policies: Mapping[str, Handle],
        scorers: Sequence[Handle],
        wait_for_refit: Callable[[], Awaitable[None]],
    ) -> None:
        self._timeout, self._rewards = settings.rollout.timeout, settings.rewards
        self._policies, self._scorers = policies, scorers
        self._wait_for_refit = wait_for_refit
        self._load = Counter(dict.fromkeys(policies, 0))
        # Sending more than the queues hold would only bounce, and lose the order of steps.
        engine = settings.engine
        self._engine_room = asyncio.Semaphore(len(policies) * (engine.concurrency + engine.queue))
        self._reward_room = [asyncio.Semaphore(r.concurrency) for r in self._rewards]

    async def generate(self, request: Request) -> list[Trajectory]:
        deaths = 0
        try:
            async with asyncio.timeout(self._timeout), self._engine_room:
                while True:
                    name = min(self._load, key=self._load.__getitem__)
                    try:
                        return await self._generate_on(name, request)
                    except NoWeightsError:
                        await self._wait_for_refit()
                    except BusyError:
                        await asyncio.sleep(_RETRY_SECONDS)
                    except ReplicaLostError:
                        if (deaths := deaths + 1) == _MOST_DEATHS:
                            raise EngineError(
                                f"a replica died {deaths} times while it generated prompt "
                                f"{request.prompt.id}; it may be out of memory"
                            ) from None
                        await asyncio.sleep(_RETRY_SECONDS)
        except TimeoutError:
            raise EngineError(
                f"prompt {request.prompt.id} was not generated in rollout.timeout={self._timeout} s"
            ) from None

    async def score(self, prompt: Prompt, samples: Sequence[Trajectory]) -> list[Score]:
        shown = [Sample.of(prompt.row, s.output, s.stop == Stop.TRUNCATED) for s in samples]
        parts = zip(self._rewards, self._scorers, self._reward_room, strict=True)
        return combine(self._rewards, await asyncio.gather(*(_score(*p, shown) for p in parts)))

    async def _generate_on(self, name: str, request: Request) -> list[Trajectory]:
        self._load[name] += 1
        try:
            samples: list[Trajectory] = await call(self._policies[name], "generate", request)
            return samples
        finally:
            self._load[name] -= 1


async def _score(
    reward: RewardSettings, scorer: Handle, room: asyncio.Semaphore, samples: list[Sample]
) -> list[Score]:
    """A reward keeps its own deadline. This later one is for a replica that is frozen or gone."""
    deadline, deaths = 2 * reward.timeout * len(samples) + 60, 0
    try:
        async with room, asyncio.timeout(deadline):
            while deaths < _MOST_DEATHS:
                try:
                    scores: list[Score] = await call(scorer, "score", samples)
                    return scores
                except (BusyError, ReplicaLostError) as error:
                    deaths += isinstance(error, ReplicaLostError)
                    await asyncio.sleep(_RETRY_SECONDS)
        failure = f"its process died {deaths} times"
    except TimeoutError:
        failure = f"its process did not answer in {deadline:g} s"
    return [Score(None, failure)] * len(samples)
