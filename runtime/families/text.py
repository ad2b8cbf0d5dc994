"""Text models (Qwen3, Qwen3-MoE, Llama): the one-cell case."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import jinja2
import numpy as np
import torch
from torch import Tensor

from runtime.errors import DataError, ModelError
from runtime.families.backbone import Backbone, Weight
from runtime.families.base import Move, Renderer
from runtime.families.files import read_json, reading
from runtime.paths import exists
from runtime.trajectory import Ids, Message, Output, Row


class Text:
    cells = 1
    makes: Literal["text", "audio"] = "text"
    prefix = ""
    """What a composite checkpoint puts before this model's tensor names."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder = folder
        self.config = config
        self.backbone = Backbone.from_config(config)
        self.choices = self.backbone.vocabulary
        table = (self.choices, self.backbone.hidden)
        self.weights: Sequence[Weight] = [
            Weight(f"{self.prefix}model.embed_tokens.weight", table, "action_embedding"),
            *self.backbone.weights(f"{self.prefix}model."),
            *(
                []
                if self.backbone.tied
                else [Weight(f"{self.prefix}lm_head.weight", table, "head")]
            ),
        ]

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # Given a folder with no tokenizer, transformers builds an empty one without complaint.
        if not any((self.folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
            raise ModelError(f"{self.folder} has no tokenizer.json")
        with reading(self.folder / "tokenizer.json"):
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every id that the config, the generation config or the tokenizer calls an end."""
        generation = self.folder / "generation_config.json"
        stated = [
            self.tokenizer.eos_token_id,
            self.config.get("eos_token_id"),
            read_json(generation).get("eos_token_id") if exists(generation) else None,
        ]
        ids = [int(i) for entry in stated if entry is not None for i in np.ravel(entry)]
        if not ids:
            raise ModelError(f"{self.folder} names no eos_token_id, so no sample could end")
        return tuple(dict.fromkeys(ids))

    def loaded_name(self, name: str) -> str:
        """What transformers calls a tensor, once it has loaded the whole checkpoint."""
        return name

    def is_unused(self, name: str) -> bool:
        return name == f"{self.prefix}lm_head.weight" or name.endswith(".rotary_emb.inv_freq")

    def is_frozen(self, name: str) -> bool:
        return False

    def prompt_text(self, row: Row) -> str:
        prompt, tools = row["prompt"], _tools(row.get("tools"))
        if self.tokenizer.chat_template is None:
            if tools or not isinstance(prompt, str):
                raise DataError("the row has a chat or `tools`, but the model has no chat template")
            return self._opening + prompt
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if chat[-1]["role"] == "assistant":
            raise DataError(
                "the prompt ends with the assistant's reply, which the model would only have to "
                "copy. Move that to `answer` or `completion`."
            )
        text = self.chat_text(chat, tools)
        if tools and text == self.chat_text(chat):
            raise DataError("the row has `tools`, and the model's chat template does not show them")
        return text

    def chat_text(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, bool] | None = None,
    ) -> str:
        """Ends where the assistant's next reply begins."""
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools or None, tokenize=False, add_generation_prompt=True, **options or {}
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise DataError(f"the model's chat template refuses the prompt: {error}") from None
        return text

    @cached_property
    def _opening(self) -> str:
        """The BOS that the tokenizer puts before plain text, if any. A template writes its own."""
        adds_bos = self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]
        return str(self.tokenizer.bos_token) if adds_bos else ""

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        ids: list[list[int]] = self.tokenizer(texts, add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        return ids

    def demonstration(self, row: Row) -> Ids:
        if not isinstance(completion := row.get("completion"), str):
            raise DataError("a supervised row needs a `completion` text")
        return np.array([*self.tokenize([completion])[0], self.stop_ids[0]], np.int32)[:, None]

    def move(self, step: Tensor, drawn: Tensor, memory: Tensor) -> Move:
        finished = _flags(self.stop_ids, self.choices, drawn.device)[drawn[:, 0]]
        return Move(drawn, torch.ones_like(drawn, dtype=torch.bool), memory, finished)

    def renderer(self, device: torch.device, *, random_weights: bool) -> Renderer:
        def render(samples: list[Ids]) -> list[Output]:
            said = [a[:-1, 0] if a[-1, 0] in self.stop_ids else a[:, 0] for a in samples]
            texts = self.tokenizer.backend_tokenizer.decode_batch(
                [ids.tolist() for ids in said], skip_special_tokens=True
            )
            return [Output(text=text) for text in texts]

        return render


def _tools(given: Any) -> list[Mapping[str, Any]]:
    """Tables, and many datasets, hold them as JSON text."""
    with suppress(ValueError):
        match (json.loads(given) if given and isinstance(given, str) else given) or []:
            case list(tools) if all(isinstance(tool, dict) for tool in tools):
                return tools
    raise DataError("`tools` must be a list of objects, or such a list as JSON text")


@cache
def _flags(ids: tuple[int, ...], count: int, device: torch.device) -> Tensor:
    return torch.isin(torch.arange(count), torch.tensor(ids)).to(device)
