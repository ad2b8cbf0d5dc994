"""Higgs Audio v3: a Qwen3 backbone whose step is one delayed row of codebook cells."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from runtime.audio import Audio
from runtime.errors import DataError, ModelError
from runtime.families.backbone import Backbone, Weight
from runtime.families.base import Move, Renderer
from runtime.families.delay import delay, undelay
from runtime.families.files import StoredTensors
from runtime.trajectory import Ids, Output, Row

_AUDIO = "tied.embedding.modality_embeddings.0."
_CODEC = _AUDIO + "model."
_MARKERS = ("<|tts|>", "<|text|>", "<|audio|>")


class Higgs:
    makes: Literal["text", "audio"] = "audio"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder = folder
        try:
            audio = config["audio_encoder_config"]
            self.backbone = Backbone.from_config({"model_type": "qwen3", **config["text_config"]})
            self.cells: int = audio["num_codebooks"]
            self.choices: int = audio["vocab_size"]
        except KeyError as error:
            raise ModelError(f"{folder / 'config.json'} lacks {error}") from None
        if audio.get("encoder_type", "discrete") != "discrete" or self.cells < 2:
            raise ModelError("Higgs needs a discrete audio encoder of at least two codebooks")
        if not audio.get("use_delay_pattern", True):
            raise ModelError("Higgs without the delay pattern is not supported")
        self.begin, self.end = self.choices - 2, self.choices - 1
        self._mimi: str | None = audio.get("codec")
        text = (self.backbone.vocabulary, self.backbone.hidden)
        codes = (self.cells * self.choices, self.backbone.hidden)
        head = Weight("tied.head.modality_heads.0.weight", codes, "head")
        self.weights: Sequence[Weight] = [
            Weight("tied.embedding.text_embedding.weight", text, "prompt_embedding"),
            Weight(_AUDIO + "embedding.weight", codes, "action_embedding"),
            *self.backbone.weights("body."),
            *([] if audio.get("tie_word_embeddings", True) else [head]),
        ]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        file = self.folder / "tokenizer.json"
        if not file.is_file():
            raise ModelError(f"{self.folder} has no tokenizer.json")
        tokenizer: Tokenizer = Tokenizer.from_file(str(file))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _markers(self) -> dict[str, int]:
        ids = {name: self._tokenizer.token_to_id(name) for name in _MARKERS}
        if missing := [name for name, found in ids.items() if found is None]:
            raise ModelError(f"{self.folder / 'tokenizer.json'} lacks {', '.join(missing)}")
        return {name: found for name, found in ids.items() if found is not None}

    def is_unused(self, name: str) -> bool:
        return name.startswith((_CODEC, "tied.head."))

    def is_frozen(self, name: str) -> bool:
        return name.startswith(_CODEC)

    def prompt_text(self, row: Row) -> str:
        if not isinstance(prompt := row["prompt"], str):
            raise DataError("a speech prompt is a text, not a chat")
        return prompt

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        task, text, audio = map(self._markers.__getitem__, _MARKERS)
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [[task, text, *encoding.ids, audio] for encoding in encodings]

    def demonstration(self, row: Row) -> Ids:
        try:
            frames = np.array(row.get("codes"))
        except ValueError:
            frames = np.empty(0)
        if frames.dtype.kind != "i" or frames.shape[1:] != (self.cells,):
            raise DataError(f"a supervised row needs `codes`: frames of {self.cells} integers")
        if frames.min() < 0 or frames.max() >= self.begin:
            raise DataError(f"`codes` must lie in 0 to {self.begin - 1}")
        if len(frames) < self.cells:
            raise DataError(f"the model cannot stop in under {self.cells} frames of `codes`")
        return delay(frames.astype(np.int32), self.begin, self.end)

    def move(self, step: Tensor, drawn: Tensor, memory: Tensor) -> Move:
        """`memory` is the row of the first end code that counts: in codebook 0, past the ramp.

        The rows after it only complete the other codebooks. Their cells are free samples that feed
        back as inputs, so they are trained like any other.
        """
        sampled = torch.arange(self.cells, device=drawn.device) <= step[:, None]
        ends = (memory == 0) & (step >= self.cells) & (drawn[:, 0] == self.end)
        memory = torch.where(ends, step, memory)
        finished = (memory > 0) & (step == memory + self.cells - 2)
        return Move(torch.where(sampled, drawn, self.begin), sampled, memory, finished)

    def renderer(self, device: torch.device, *, random_weights: bool) -> Renderer:
        from runtime.families.codec import load_higgs, load_mimi

        if self._mimi:
            codec = load_mimi(self._mimi, str(device))
        elif random_weights:
            codec = load_higgs(None, str(device))
        else:
            stored = StoredTensors(self.folder)
            names = filter(self.is_frozen, stored.shapes)
            codec = load_higgs({n.removeprefix(_CODEC): stored.read(n) for n in names}, str(device))
        if codec.codebook_size != self.begin:
            raise ModelError(
                f"the codec has {codec.codebook_size} codes a codebook, but config.json's "
                f"audio vocab_size of {self.choices} implies {self.begin}"
            )

        def render(samples: list[Ids]) -> list[Output]:
            # A begin or end code inside a frame means nothing to the codec; the server plays 0.
            clips = [np.where(frames < self.begin, frames, 0) for frames in map(undelay, samples)]
            return [Output(audio=Audio.from_waveform(w, codec.rate)) for w in codec.decode(clips)]

        return render
