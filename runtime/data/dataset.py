"""A data file, checked and tokenised once, before any model loads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from runtime.audio import Audio
from runtime.data.rows import Rows
from runtime.data.voices import VoiceEncoder, add_voice
from runtime.errors import DataError
from runtime.trajectory import PLACEHOLDER, Ids, Prompt, Row

if TYPE_CHECKING:
    from runtime.families.base import Family

# No tokenizer comes near this, so a longer prompt is refused without tokenising it.
_MOST_CHARACTERS_PER_TOKEN = 100
# A text has no more tokens than bytes. This is for what a template or a voice adds to it.
_MOST_ADDED_TOKENS = 2048
_NO_TOKENS = np.zeros(0, np.int32)


@dataclass(frozen=True)
class Dataset:
    """Of `size` rows it holds those that the run uses, by their position from 0."""

    size: int
    rows: Mapping[int, Row]
    tokens: Mapping[int, Ids] = field(default_factory=dict)
    """Empty for a flow model, whose engine encodes prompts, and for an agent, which writes them."""
    voices: Mapping[int, Path] = field(default_factory=dict)
    """The reference audio of the rows that have one."""
    codes: dict[Path, Ids] = field(default_factory=dict)
    """Filled by `encode_voices`."""

    @classmethod
    def untokenised(cls, rows: Rows, used: Collection[int]) -> Self:
        return cls(len(rows), {i: row for i, row in enumerate(rows.values()) if i in used})

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Prompt:
        codes = self.codes[self.voices[index]] if index in self.voices else None
        return Prompt(index, self.rows[index], self.tokens.get(index, _NO_TOKENS), codes)

    def encode_voices(self, encode: VoiceEncoder) -> None:
        """Encodes each distinct file once, so that engine and trainer get the same codes."""
        for file in dict.fromkeys(self.voices.values()):
            self.codes[file] = encode(*Audio.read(file).waveform())
        for index, file in self.voices.items():
            if (self[index].tokens == PLACEHOLDER).sum() != len(self.codes[file]):
                raise DataError(f"{file} has changed since it was checked")

    @property
    def longest(self) -> int:
        return max(map(len, self.tokens.values()), default=0)


def load_prompts(rows: Rows, used: Collection[int], family: "Family", max_length: int) -> Dataset:
    """Tokenises the rows in use, and any other that may be too long, to be sure that it is not."""
    safe_bytes = family.backbone.context - max_length - _MOST_ADDED_TOKENS
    room = {
        index: max_length
        for index, row in enumerate(rows.values())
        if index in used or len(str(row["prompt"]).encode()) > safe_bytes
    }
    return _tokenize(rows, family, room, "rollout.max_length")


def load_demonstrations(rows: Rows, family: "Family") -> tuple[Dataset, list[Ids]]:
    """Returns supervised rows' prompts, and the actions to learn for each."""
    actions = []
    for place, row in rows.items():
        with place:
            actions.append(family.demonstration(row))
    return _tokenize(rows, family, dict(enumerate(map(len, actions))), "its answer"), actions


def refuse_hopeless(text: str, context: int) -> None:
    if len(text) > context * _MOST_CHARACTERS_PER_TOKEN:
        raise DataError(f"the prompt is far past the model's {context} positions")


def _tokenize(rows: Rows, family: "Family", room: Mapping[int, int], room_for: str) -> Dataset:
    context, vocabulary = family.backbone.context, family.backbone.vocabulary
    chosen = {index: item for index, item in enumerate(rows.items()) if index in room}
    tokens, voices = {}, {}
    for batch in batched(chosen.items(), 4096):
        texts = []
        for _, (place, row) in batch:
            with place:
                texts.append(family.prompt_text(row))
                refuse_hopeless(texts[-1], context)
        for (index, (place, row)), ids in zip(batch, family.tokenize(texts), strict=True):
            with place:
                ids, voice = add_voice(family, row, ids)
                if voice:
                    voices[index] = voice
                if not ids or max(ids) >= vocabulary:
                    raise DataError("the prompt has no tokens, or one that the model lacks")
                if len(ids) + room[index] > context:
                    raise DataError(
                        f"the prompt's {len(ids)} tokens and {room[index]} for {room_for} exceed "
                        f"the model's {context} positions"
                    )
            tokens[index] = np.array(ids, np.int32)
    return Dataset(len(rows), {index: row for index, (_, row) in chosen.items()}, tokens, voices)
