"""Reward functions for whole runs."""

import asyncio
from pathlib import Path


def low_words(sample):
    """The share of words below w10. A random model gets about 0.3."""
    words = sample.completion.split()
    return sum(len(word) == 2 for word in words) / max(len(words), 1)


def fails_on_row_0(sample):
    if sample.row["index"] == 0:
        raise ConnectionError("the judge is away")
    return low_words(sample)


def always_fails(sample):
    raise ConnectionError("the judge is away")


async def waits_while_held(sample):
    """A test holds a row back by making a file named after it."""
    while Path(sample.row["folder"], f"hold-{sample.row['index']}").exists():
        await asyncio.sleep(0.05)
    return low_words(sample)


def flat_on_even_rows(sample):
    return low_words(sample) if sample.row["index"] % 2 else 1
