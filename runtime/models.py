"""Finds a model's files: in a local folder, or on the Hugging Face hub."""

from pathlib import Path

from runtime.errors import ModelError

DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def model_folder(name: str, *, weights: bool = True) -> Path:
    """Returns the folder of `name`, downloading what is missing. No code is ever fetched."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import errors, snapshot_download

    patterns = [*DESCRIPTION_FILES, "*.safetensors"] if weights else DESCRIPTION_FILES
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (errors.HFValidationError, errors.HfHubHTTPError, OSError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(
            f"'{name}' is neither a folder nor a model that the hub gives you ({reason}). "
            "Check the name; for a gated model run `hf auth login`."
        ) from None
