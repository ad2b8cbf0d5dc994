"""Greedy, batched transcription with transformers' Whisper."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoTokenizer,
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

from runtime.audio import Waveform
from runtime.devices import fused, has_fast_bfloat16
from runtime.errors import RewardError
from runtime.models import load_whole, model_folder
from runtime.products import product
from runtime.rewards.speech.waveform import RATE, Speech, split_at_pauses, why_not_speech
from runtime.rewards.speech.whisper_decoder import Decoding

_FULL_WINDOW = 30 * RATE
# Fast English is under 10 tokens a second; scripts spelled in bytes need several times more.
_SPARE_TOKENS = 12
_TOKENS_PER_SECOND = 16
_BYTE_TOKENS_PER_SECOND = 64
# Whisper's published rule: a piece is empty if it looks voiceless and its transcript is unsure.
_NO_SPEECH_PROBABILITY = 0.6
_UNSURE_LOGPROB = -1.0
_KEPT_SHARE = 0.75


class _Piece(NamedTuple):
    """At most 30 seconds of the `clip`-th clip."""

    clip: int
    waveform: Waveform
    language: str


@dataclass
class _Draft:
    """A transcript as it is decoded."""

    limit: int
    voiceless: bool
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0

    def ended(self, end_token: int) -> bool:
        return end_token in self.tokens[-1:] or len(self.tokens) == self.limit

    @property
    def imagined(self) -> bool:
        return self.voiceless and self.logprob / len(self.tokens) < _UNSURE_LOGPROB


class Whisper:
    """A clip's transcript depends on that clip alone, up to rounding."""

    def __init__(
        self,
        name: str,
        device: str,
        *,
        batch_size: int,
        window: float = 30,
        forced_tokens: int | None = None,
    ) -> None:
        """With `forced_tokens`, the weights are random and every transcript has that length."""
        folder = model_folder(name, weights=forced_tokens is None)
        self._device = torch.device(device)
        self._dtype = _fastest_dtype(self._device)
        if forced_tokens is None:
            model = load_whole(WhisperForConditionalGeneration, folder, dtype=self._dtype)
        else:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                model = WhisperForConditionalGeneration(WhisperConfig.from_pretrained(folder))
        torch.nn.Module.to(model.eval(), self._device, self._dtype)
        self._model = model
        self._features = WhisperFeatureExtractor.from_pretrained(folder)
        self._tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, clean_up_tokenization_spaces=False
        )
        self._generation = GenerationConfig.from_pretrained(folder).to_dict()
        self._batch_size = batch_size
        self._window = round(window * 50) * RATE // 50
        self._forced_tokens = forced_tokens
        self._end: int = self._generation["eos_token_id"]
        # Everything after the end token is a language, task or timestamp token.
        self._banned = torch.arange(model.config.vocab_size, device=device) > self._end
        self._banned[self._generation["suppress_tokens"] or []] = True
        self._banned[self._end] = forced_tokens is not None
        self._banned_first = self._banned.clone()
        self._banned_first[self._generation["begin_suppress_tokens"]] = True

    @torch.inference_mode()
    def transcribe(self, clips: Sequence[Speech]) -> list[str]:
        pieces = [
            _Piece(index, waveform, clip.language)
            for index, clip in enumerate(clips)
            for waveform in self._pieces(clip.waveform)
        ]
        short = [i for i, piece in enumerate(pieces) if len(piece.waveform) <= self._window]
        drafts = self._hear(pieces, short, self._window)
        rest = [i for i in range(len(pieces)) if i not in drafts or self._should_retry(drafts[i])]
        drafts |= self._hear(pieces, rest, _FULL_WINDOW)
        parts: list[list[str]] = [[] for _ in clips]
        for index, piece in enumerate(pieces):
            if not drafts[index].imagined:
                text = self._tokenizer.decode(drafts[index].tokens, skip_special_tokens=True)
                parts[piece.clip].append(str(text).strip())
        return [" ".join(part) for part in parts]

    def _pieces(self, waveform: Waveform) -> list[Waveform]:
        """Leaves out a long clip's voiceless stretches, for which Whisper would invent words."""
        pieces = split_at_pauses(waveform, _FULL_WINDOW)
        if len(pieces) == 1 or self._forced_tokens:
            return pieces
        return [piece for piece in pieces if not why_not_speech(piece)]

    def _hear(self, pieces: list[_Piece], chosen: list[int], window: int) -> dict[int, _Draft]:
        drafts: dict[int, _Draft] = {}
        for indices in batched(chosen, self._batch_size):
            batch = [pieces[index] for index in indices]
            drafts.update(
                zip(indices, self._decode(self._encode(batch, window), batch), strict=True)
            )
        return drafts

    def _should_retry(self, draft: _Draft) -> bool:
        """A short window makes Whisper loop now and then, where the full one would not."""
        looped = draft.tokens[-1] != self._end and not self._forced_tokens
        return looped and self._window < _FULL_WINDOW

    def _encode(self, pieces: list[_Piece], window: int) -> Tensor:
        """The stock encoder's layers, without its demand for exactly 30 seconds of input."""
        features = self._log_mel(pieces, window).to(self._dtype)
        encoder = self._model.model.encoder
        states = gelu(encoder.conv2(gelu(encoder.conv1(features)))).transpose(1, 2)
        states = (states + encoder.embed_positions.weight[: states.shape[1]]).contiguous()
        for layer in encoder.layers:
            states = _through(states, layer)
        encoded: Tensor = encoder.layer_norm(states)
        return encoded

    def _log_mel(self, pieces: list[_Piece], window: int) -> Tensor:
        """The stock extractor's features. It would pad on the host, and copy them back there."""
        stock, clips = self._features, [torch.from_numpy(piece.waveform) for piece in pieces]
        heard = pad_sequence(clips, batch_first=True).to(self._device)
        taper = torch.hann_window(stock.n_fft, device=self._device)
        heard = pad(heard, (0, window - heard.shape[1]))
        spectra = heard.stft(stock.n_fft, stock.hop_length, window=taper, return_complex=True)
        bands = heard.new_tensor(stock.mel_filters.T) @ spectra[..., :-1].abs().square()
        levels: Tensor = bands.clamp(min=1e-10).log10()
        return levels.maximum(levels.amax(dim=(1, 2), keepdim=True) - 8) / 4 + 1

    def _decode(self, encoded: Tensor, pieces: list[_Piece]) -> list[_Draft]:
        """Unlike `generate`, gives each piece its own limit, and drops those that have ended."""
        prefixes = torch.tensor([self._prefix(p.language) for p in pieces], device=self._device)
        limits = list(map(self._token_limit, pieces))
        decoding = Decoding(self._model.model.decoder, encoded, prefixes.shape[1] + max(limits))
        states = decoding.step(prefixes)
        drafts = list(map(_Draft, limits, self._looks_voiceless(states[:, 0])))
        active, banned = drafts, self._banned_first
        while True:
            logits = product(states[:, -1].contiguous(), self._model.proj_out.weight).float()
            logprobs, best = logits.masked_fill(banned, -math.inf).log_softmax(-1).max(-1)
            for draft, token, logprob in zip(active, best.tolist(), logprobs.tolist(), strict=True):
                if not draft.ended(self._end):
                    draft.tokens.append(token)
                    draft.logprob += logprob
            going = [slot for slot, draft in enumerate(active) if not draft.ended(self._end)]
            if not going:
                return drafts
            # Dropping copies the cache of all the rest, which one piece less would not repay.
            if len(going) <= _KEPT_SHARE * len(active):
                decoding.keep(kept := torch.tensor(going, device=self._device))
                active, best = [active[slot] for slot in going], best[kept]
            states, banned = decoding.step(best[:, None]), self._banned

    def _looks_voiceless(self, first_states: Tensor) -> list[bool]:
        no_speech = self._generation["no_timestamps_token_id"] - 1
        probabilities = self._model.proj_out(first_states).float().softmax(-1)[:, no_speech]
        voiceless: list[bool] = (probabilities > _NO_SPEECH_PROBABILITY).tolist()
        return voiceless

    def _prefix(self, language: str) -> list[int]:
        ids = self._generation
        if f"<|{language}|>" not in (ids["lang_to_id"] if ids["is_multilingual"] else ["<|en|>"]):
            raise RewardError(f"this Whisper model does not know the language '{language}'")
        task = []
        if ids["is_multilingual"]:
            task = [ids["lang_to_id"][f"<|{language}|>"], ids["task_to_id"]["transcribe"]]
        return [ids["decoder_start_token_id"], *task, ids["no_timestamps_token_id"]]

    def _token_limit(self, piece: _Piece) -> int:
        """More tokens than anyone can say in the time: only a transcript that loops gets there."""
        pace = _TOKENS_PER_SECOND if piece.language == "en" else _BYTE_TOKENS_PER_SECOND
        spoken = _SPARE_TOKENS + math.ceil(pace * len(piece.waveform) / RATE)
        room: int = self._model.config.max_target_positions - len(self._prefix(piece.language))
        return min(self._forced_tokens or spoken, room)


@fused(0)
def _through(states: Tensor, layer: torch.nn.Module) -> Tensor:
    after: Tensor = layer(states, None)
    return after


def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
