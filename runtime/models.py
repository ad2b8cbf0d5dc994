"""Finds a model's files, in a local folder or on the Hugging Face hub, and loads it whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from runtime.errors import AntiphonError, ModelError
from runtime.paths import exists

_DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def file_patterns(*, weights: bool, also: Sequence[str] = ()) -> list[str]:
    """The files that make up a model. `also` names more that hold weights."""
    return [*_DESCRIPTION_FILES, *(["*.safetensors", *also] if weights else [])]


def model_folder(
    name: str, *, weights: bool = True, parts: Sequence[str] = (), also: Sequence[str] = ()
) -> Path:
    """Returns the folder of `name`, downloading what is missing. No code is ever fetched.

    With `parts`, it downloads those subfolders instead of the top.
    """
    if exists(Path(name)) and Path(name).is_dir():
        return Path(name)
    patterns = file_patterns(weights=weights, also=also)
    wanted = [f"{part}/{pattern}" for part in parts for pattern in patterns] or patterns
    unwanted = ["*.fp16*"] if parts else [f"*/{p}" for p in patterns if p != "*.jinja"]
    refusal = ModelError(f"'{name}' is neither a folder nor a model that the hub gives you")
    return from_hub(name, refusal, allow_patterns=wanted, ignore_patterns=unwanted)


def load_whole(kind: Any, folder: Path, **options: Any) -> Any:
    """transformers would make up the tensors that the files lack, and only warn."""
    try:
        # The folder's config may ask for an attention that is not installed, or is hub code.
        options |= {"attn_implementation": None, "trust_remote_code": False}
        model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot load {folder}: {' '.join(str(error).split())}") from None
    # Speech encoders use that vector only to train themselves, and many are published without it.
    if missing := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
        raise ModelError(f"{folder} lacks {len(missing)} of its tensors, such as {missing[0]}")
    return model


def from_hub(name: str, refusal: AntiphonError, **selection: Any) -> Path:
    """Raises `refusal`, with the hub's reason added."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, **selection))
    except (errors.HFValidationError, errors.HTTPError, OSError) as error:  # type: ignore[attr-defined]
        reason = str(error).strip().splitlines()[0]
        raise type(refusal)(
            f"{refusal} ({reason}). Check the name; for a gated one run `hf auth login`."
        ) from None


def pipeline_indexes(folder: Path) -> list[Path]:
    return sorted(folder.glob("*model_index.json"))
