"""Evaluates the weights that the replicas hold, on the held-out rows."""

import asyncio
from collections.abc import Sequence

from actors.sampler import Sampler
from runtime.config.run import Settings
from runtime.data import order
from runtime.data.dataset import Dataset
from runtime.engines.base import Request
from runtime.errors import RewardError
from runtime.evaluation import changes
from runtime.storage.ledger import step_name
from runtime.storage.logs import encode_lines
from runtime.storage.run_folder import RunFolder
from runtime.summary import sample_lines, summarise
from runtime.trajectory import Group, Score


async def evaluate(
    sampler: Sampler, settings: Settings, held_out: Dataset, folder: RunFolder, step: int
) -> dict[str, float]:
    """Stores the samples, and then logs and returns their summary."""
    # Each group's deadline starts with its turn, however large the held-out set is.
    turns, staging = asyncio.Semaphore(settings.engine.concurrency), folder.ledger.staging(step)

    async def judge(row: int) -> Group:
        async with turns:
            parts = sampler.apart(_request(settings, held_out, row))
            played = await asyncio.gather(*(sampler.play(part, staging) for _, part in parts))
            staging.discard(call["staging_key"] for one in played for call in one.manifest)
            group = Group.joining(step, row, held_out[row], played)
            stem = f"eval/{step_name(step)}/{row}"
            return await asyncio.to_thread(folder.ledger.store_media, stem, group)

    groups = await asyncio.gather(*map(judge, range(len(held_out))))
    refuse_failures(groups, tolerate_most=False)
    lines = [
        line | {"prompt": held_out.rows[line["prompt_id"]]["prompt"]}
        for line in sample_lines(groups)
    ]
    folder.desk.write_file(folder.judged(step).file, encode_lines(lines))
    summary = {"step": step, **summarise(groups)}
    if step:
        summary |= await asyncio.to_thread(changes, folder.judged(0).lines(), lines)
    folder.evaluations.append([summary])
    return summary


def _request(settings: Settings, held_out: Dataset, row: int) -> Request:
    rollout, own = settings.rollout, settings.eval
    temperature = rollout.temperature if own.temperature is None else own.temperature
    seeds = order.sample_seeds(settings.seed, None, row, own.samples)
    return Request(
        held_out[row], seeds, settings.eval_length, temperature, rollout.ignore_stop, True
    )


def mostly_failed(scores: Sequence[Score]) -> bool:
    return 2 * sum(score.reward is None for score in scores) > len(scores)


def refuse_failures(groups: Sequence[Group], *, tolerate_most: bool) -> bool:
    """Returns whether most scores failed. That all of them did is never tolerated."""
    scores = [score for group in groups for score in group.scores]
    failures = [score.failure for score in scores if score.reward is None]
    most_failed = mostly_failed(scores)
    if len(failures) == len(scores) or (most_failed and not tolerate_most):
        raise RewardError(
            f"the reward keeps failing, on {len(failures)} of the last {len(scores)} samples: "
            f"{failures[-1]}"
        )
    return most_failed
