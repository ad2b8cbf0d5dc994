"""A family of one's own: `model.family=examples/mistral.py:Mistral`."""

from pathlib import Path
from typing import Any

import antiphon


class Mistral(antiphon.Text):
    """With no sliding window, Mistral is Llama under another name."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        if config.get("sliding_window"):
            raise antiphon.AntiphonError(f"{folder} has a sliding window, which is not supported")
        super().__init__(folder, config | {"model_type": "llama"})
