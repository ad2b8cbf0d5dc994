"""The kinds of model that can be trained, by the `model_type` of their config."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime.errors import ModelError
from runtime.families.base import Family
from runtime.families.files import read_json
from runtime.families.higgs import Higgs
from runtime.families.text import Text
from runtime.families.thinker import Thinker
from runtime.models import model_folder
from runtime.user_code import load_function

FAMILIES: dict[str, Callable[[Path, dict[str, Any]], Family]] = {
    "higgs_multimodal_qwen3": Higgs,
    "llama": Text,
    "qwen3": Text,
    "qwen3_moe": Text,
    "qwen3_omni_moe": Thinker,
}


def load_family(name: str, *, weights: bool = False, own: str | None = None) -> Family:
    """Reads a model's description. With `weights`, a hub model's tensors are downloaded too."""
    folder = model_folder(name, weights=weights)
    config = read_json(folder / "config.json")
    if own:
        family: Family = load_function(own, "family", "folder", "config")(folder, config)
        return family
    if (kind := config.get("model_type")) not in FAMILIES:
        raise ModelError(
            f"{name} has model_type '{kind}'; supported are {', '.join(FAMILIES)}. For another, "
            "name a family of your own in model.family."
        )
    return FAMILIES[kind](folder, config)
