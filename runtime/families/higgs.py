"""Higgs Audio v3: a Qwen3 backbone whose step is one delayed row of codebook cells."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from runtime.audio import Audio, Waveform
from runtime.data.voices import VoiceEncoder
from runtime.errors import DataError, ModelError
from runtime.families.backbone import Backbone, Weight
from runtime.families.base import Move, Renderer
from runtime.families.delay import delay, undelay
from runtime.families.files import StoredTensors, reading
from runtime.trajectory import PLACEHOLDER, Ids, Output, Row

_AUDIO = "tied.embedding.modality_embeddings.0."
_CODEC = _AUDIO + "model."
_MARKERS = ("<|tts|>", "<|text|>", "<|audio|>", "<|ref_audio|>")
# Frames a second.
_OWN_FRAMES, _MIMI_FRAMES = 25, 12.5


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
        with reading(file):
            tokenizer: Tokenizer = Tokenizer.from_file(str(file))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _markers(self) -> dict[str, int]:
        added = {t.content: i for i, t in self._tokenizer.get_added_tokens_decoder().items()}
        if missing := [name for name in _MARKERS if name not in added]:
            raise ModelError(f"{self.folder / 'tokenizer.json'} lacks {', '.join(missing)}")
        return added

    def is_unused(self, name: str) -> bool:
        return name.startswith((_CODEC, "tied.head."))

    def is_frozen(self, name: str) -> bool:
        return name.startswith(_CODEC)

    def prompt_text(self, row: Row) -> str:
        if not isinstance(prompt := row["prompt"], str):
            raise DataError("a speech prompt is a text, not a chat")
        return prompt

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        task, text, audio, _ = map(self._markers.__getitem__, _MARKERS)
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [[task, text, *encoding.ids, audio] for encoding in encodings]

    def with_voice(
        self, ids: list[int], transcript: str | None, samples: int, rate: int
    ) -> list[int]:
        spoken = []
        # Early checkpoints have no marker for a transcript, and clone from the audio alone.
        if transcript and "<|ref_text|>" in self._markers:
            encoding = self._tokenizer.encode(transcript, add_special_tokens=False)
            spoken = [self._markers["<|ref_text|>"], *encoding.ids]
        rows = [PLACEHOLDER] * (self._frames(samples, rate) + self.cells - 1)
        return [ids[0], *spoken, self._markers["<|ref_audio|>"], *rows, *ids[1:]]

    def voice_encoder(self, *, random_weights: bool) -> VoiceEncoder:
        from runtime.families.voice_codec import higgs_encoder, mimi_encoder

        if self._mimi:
            encoder = mimi_encoder(self._mimi, self.cells)
        else:
            encoder = higgs_encoder(None if random_weights else self._codec_tensors())

        def encode(waveform: Waveform, rate: int) -> Ids:
            frames = encoder(waveform, rate, self._frames(len(waveform), rate))
            return delay(frames, self.begin, self.end)

        return encode

    def _frames(self, samples: int, rate: int) -> int:
        """A reference is padded to whole frames, and to the second that the codec needs."""
        return math.ceil(max(samples, rate) * (_MIMI_FRAMES if self._mimi else _OWN_FRAMES) / rate)

    def _codec_tensors(self) -> dict[str, Tensor]:
        stored = StoredTensors(self.folder)
        return {n.removeprefix(_CODEC): stored.read(n) for n in stored.shapes if self.is_frozen(n)}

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
        else:
            codec = load_higgs(None if random_weights else self._codec_tensors(), str(device))
        if codec.codebook_size != self.begin or codec.codebooks < self.cells:
            raise ModelError(
                f"the codec has {codec.codebook_size} codes in each of {codec.codebooks} "
                f"codebooks, but config.json implies {self.begin} in each of {self.cells}"
            )

        def render(samples: list[Ids]) -> list[Output]:
            # A begin or end code inside a frame means nothing to the codec; the server plays 0.
            clips = [np.where(frames < self.begin, frames, 0) for frames in map(undelay, samples)]
            return [Output(audio=Audio.from_waveform(w, codec.rate)) for w in codec.decode(clips)]

        return render
