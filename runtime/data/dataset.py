"""A data file, checked and tokenised once, before any model loads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from runtime.audio import Audio, InvalidAudioError
from runtime.data.formats import Place
from runtime.data.rows import read_rows
from runtime.data.voices import VoiceEncoder, add_voice
from runtime.errors import DataError
from runtime.rewards.settings import RewardSettings
from runtime.trajectory import PLACEHOLDER, Ids, Prompt, Row

if TYPE_CHECKING:
    from runtime.families.base import Family

# No tokenizer comes near this, so a longer prompt is refused without tokenising it.
_MOST_CHARACTERS_PER_TOKEN = 100


@dataclass(frozen=True)
class Dataset:
    rows: Sequence[Row]
    tokens: Ids
    offsets: NDArray[np.int64]
    voices: Mapping[int, Path]
    """The reference audio of the rows that have one."""
    codes: dict[Path, Ids] = field(default_factory=dict)
    """Filled by `encode_voices`."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        start, end = self.offsets[index : index + 2]
        codes = self.codes[self.voices[index]] if index in self.voices else None
        return Prompt(index, self.rows[index], self.tokens[start:end], codes)

    def encode_voices(self, encode: VoiceEncoder) -> None:
        """Encodes each distinct file once, so that engine and trainer get the same codes."""
        for file in dict.fromkeys(self.voices.values()):
            try:
                self.codes[file] = encode(*Audio(file.read_bytes()).waveform())
            except InvalidAudioError as error:
                raise DataError(f"{file}: {error}") from None
        for index, file in self.voices.items():
            if (self[index].tokens == PLACEHOLDER).sum() != len(self.codes[file]):
                raise DataError(f"{file} is not as long as its header says; save it again")

    @property
    def longest(self) -> int:
        return int(np.diff(self.offsets).max())


def checked_rows(file: Path, rewards: Sequence[RewardSettings], column: str) -> dict[Place, Row]:
    rows = read_rows(file, column)
    for place, row in rows.items():
        with place:
            for reward in rewards:
                reward.check_row(row["prompt"], row)
    return rows


def load_prompts(
    file: Path,
    family: "Family",
    rewards: Sequence[RewardSettings],
    max_length: int,
    column: str = "prompt",
) -> Dataset:
    rows = checked_rows(file, rewards, column)
    return _tokenize(rows, family, dict.fromkeys(rows, max_length), "rollout.max_length")


def load_demonstrations(file: Path, family: "Family", column: str) -> tuple[Dataset, list[Ids]]:
    """Returns supervised rows' prompts, and the actions to learn for each."""
    rows, actions = read_rows(file, column), {}
    for place, row in rows.items():
        with place:
            actions[place] = family.demonstration(row)
    lengths = {place: len(steps) for place, steps in actions.items()}
    return _tokenize(rows, family, lengths, "its answer"), list(actions.values())


def _tokenize(
    rows: dict[Place, Row], family: "Family", room: dict[Place, int], room_for: str
) -> Dataset:
    context, vocabulary = family.backbone.context, family.backbone.vocabulary
    prompts: list[Ids] = []
    voices = {}
    for places in batched(rows, 4096):
        texts = []
        for place in places:
            with place:
                texts.append(family.prompt_text(rows[place]))
                if len(texts[-1]) > context * _MOST_CHARACTERS_PER_TOKEN:
                    raise DataError(f"the prompt is far past the model's {context} positions")
        for place, ids in zip(places, family.tokenize(texts), strict=True):
            with place:
                ids, voice = add_voice(family, rows[place], ids, place.file.parent)
                if voice:
                    voices[len(prompts)] = voice
                if not ids or max(ids) >= vocabulary:
                    raise DataError("the prompt has no tokens, or one that the model lacks")
                if len(ids) + room[place] > context:
                    raise DataError(
                        f"the prompt's {len(ids)} tokens and {room[place]} for {room_for} exceed "
                        f"the model's {context} positions"
                    )
            prompts.append(np.array(ids, np.int32))
    offsets = np.cumsum([0, *map(len, prompts)])
    return Dataset(list(rows.values()), np.concatenate(prompts), offsets, voices)
