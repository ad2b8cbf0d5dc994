"""A data file, checked and tokenised once, before any model loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from runtime.data.rows import at_line, read_rows
from runtime.errors import DataError
from runtime.rewards.settings import RewardSettings
from runtime.trajectory import Ids, Prompt, Row

if TYPE_CHECKING:
    from runtime.families.base import Family

# No tokenizer comes near this, so a longer prompt is refused without tokenising it.
_MOST_CHARACTERS_PER_TOKEN = 100


@dataclass(frozen=True)
class Dataset:
    rows: Sequence[Row]
    tokens: Ids
    offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        start, end = self.offsets[index : index + 2]
        return Prompt(index, self.rows[index], self.tokens[start:end])

    @property
    def longest(self) -> int:
        return int(np.diff(self.offsets).max())


def load_prompts(
    file: Path, family: "Family", rewards: Sequence[RewardSettings], max_length: int
) -> Dataset:
    rows = read_rows(file)
    for line, row in rows.items():
        with at_line(file, line):
            for reward in rewards:
                reward.check_row(row["prompt"], row)
    return _tokenize(file, rows, family, dict.fromkeys(rows, max_length), "rollout.max_length")


def load_demonstrations(file: Path, family: "Family") -> tuple[Dataset, list[Ids]]:
    """Returns supervised rows' prompts, and the actions to learn for each."""
    rows, actions = read_rows(file), {}
    for line, row in rows.items():
        with at_line(file, line):
            actions[line] = family.demonstration(row)
    lengths = {line: len(steps) for line, steps in actions.items()}
    return _tokenize(file, rows, family, lengths, "its answer"), list(actions.values())


def _tokenize(
    file: Path, rows: dict[int, Row], family: "Family", room: dict[int, int], room_for: str
) -> Dataset:
    context, vocabulary = family.backbone.context, family.backbone.vocabulary
    prompts = []
    for lines in batched(rows, 4096):
        texts = []
        for line in lines:
            with at_line(file, line):
                texts.append(family.prompt_text(rows[line]))
                if len(texts[-1]) > context * _MOST_CHARACTERS_PER_TOKEN:
                    raise DataError(f"the prompt is far past the model's {context} positions")
        for line, ids in zip(lines, family.tokenize(texts), strict=True):
            with at_line(file, line):
                if not ids or max(ids) >= vocabulary:
                    raise DataError("the prompt has no tokens, or one that the model lacks")
                if len(ids) + room[line] > context:
                    raise DataError(
                        f"the prompt's {len(ids)} tokens and {room[line]} for {room_for} exceed "
                        f"the model's {context} positions"
                    )
            prompts.append(np.array(ids, np.int32))
    offsets = np.cumsum([0, *map(len, prompts)])
    return Dataset(list(rows.values()), np.concatenate(prompts), offsets)
