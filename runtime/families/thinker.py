"""The text backbone of Qwen3-Omni's thinker, read in place from the composite checkpoint."""

from functools import cached_property
from pathlib import Path
from typing import Any

from runtime.errors import DataError, ModelError
from runtime.families.files import read_json
from runtime.families.text import Text
from runtime.paths import exists
from runtime.trajectory import Row

_MEDIA = ("audio", "image", "video")


class Thinker(Text):
    """The towers, the talker and its vocoder are frozen, and never loaded."""

    prefix = "thinker."

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        try:
            self._thinker: dict[str, Any] = config["thinker_config"]
            text = self._thinker["text_config"]
        except KeyError as error:
            raise ModelError(f"{folder / 'config.json'} lacks {error}") from None
        # For text, M-RoPE's three position axes are equal, which makes it plain RoPE.
        rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
        rope = {k: v for k, v in rope.items() if "mrope" not in k and k != "interleaved"}
        text = {k: v for k, v in text.items() if k != "rope_scaling"} | {
            "model_type": "qwen3_moe",
            "architectures": ["Qwen3MoeForCausalLM"],
            "rope_parameters": rope,
        }
        super().__init__(folder, text)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer, of_processor = super().tokenizer, self.folder / "chat_template.json"
        if tokenizer.chat_template is None and exists(of_processor):
            tokenizer.chat_template = read_json(of_processor).get("chat_template")
        return tokenizer

    def loaded_name(self, name: str) -> str:
        return name.replace("thinker.model.", "thinker.model.language_model.")

    def is_unused(self, name: str) -> bool:
        return self.is_frozen(name) or super().is_unused(name)

    def is_frozen(self, name: str) -> bool:
        return not name.startswith(("thinker.model.", "thinker.lm_head."))

    def prompt_text(self, row: Row) -> str:
        if media := [key for kind in _MEDIA for key in (kind, f"{kind}s") if row.get(key)]:
            raise DataError(f"the row holds `{media[0]}`, and the thinker trains on text only")
        text = super().prompt_text(row)
        if found := next((token for token in self._placeholders if token in text), None):
            raise DataError(
                f"the prompt holds the media placeholder {found}, and the thinker trains on text "
                "only"
            )
        return text

    @cached_property
    def _placeholders(self) -> list[str]:
        ids = [self._thinker.get(f"{kind}_token_id") for kind in _MEDIA]
        tokens = self.tokenizer.convert_ids_to_tokens([i for i in ids if i is not None])
        return [token for token in tokens if token]
