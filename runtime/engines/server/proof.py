"""Proves that a refit reached a server's tensors, since its loader skips names without a word.

A server hashes its own fused and sharded tensors, in a way that varies by version. So hashes are
compared only with earlier ones: whatever the trainer changed must have changed on the server. The
first comparison is with a refit of zeros, which every tensor then differs from.
"""

import re
from collections.abc import Sequence

from runtime.errors import RefitError
from runtime.refit.protocol import Bucket

_RENAMES = (
    (r"^thinker\.", ""),
    (r"^body\.", "backbone.model."),
    (r"^tied\.embedding\.text_embedding\.", "backbone.model.embed_tokens."),
    (r"^tied\.embedding\.modality_.*", "multimodal_embedding.modality_embedding_0.weight"),
    (r"^tied\.head\.modality_heads\.0\.", "modality_head."),
    (r"experts\.\d+\.(gate|up)_proj\.weight$", "experts.w13_weight"),
    (r"experts\.\d+\.down_proj\.weight$", "experts.w2_weight"),
    (r"\.[qkv]_proj\.", ".qkv_proj."),
    (r"\.(gate|up)_proj\.", ".gate_up_proj."),
)


def server_name(name: str) -> str:
    """The server's tensor that holds this one of the checkpoint."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


class Proof:
    def __init__(self, names: Sequence[str]) -> None:
        self._holders = {name: server_name(name) for name in names}
        self._sent: dict[str, int] = {}
        self._before: tuple[dict[str, int], list[dict[str, str]]] | None = None

    @property
    def has_baseline(self) -> bool:
        return self._before is not None

    def drop_baseline(self) -> None:
        self._before = None

    def begin(self) -> None:
        self._sent = {}

    def note(self, bucket: Bucket) -> None:
        for entry in bucket.entries:
            if entry.name not in self._holders:
                raise RefitError(f"the engine has no tensor named {entry.name}")
            self._sent[entry.name] = entry.checksum

    def require_all(self) -> None:
        if missing := self._holders.keys() - self._sent.keys():
            raise RefitError(f"{min(missing)} was never sent ({len(missing)} missing in all)")

    def require_places(self, digests: list[dict[str, str]]) -> None:
        for name, holder in self._holders.items():
            if not digests or any(holder not in rank for rank in digests):
                raise RefitError(
                    f"the server has no tensor for {name} (it would be {holder}). Does it serve "
                    "the same model as model.path?"
                )

    def check(self, digests: list[dict[str, str]]) -> None:
        """Takes the server's hashes after the refit, which become the next one's baseline."""
        self.require_places(digests)
        if self._before:
            sent, held = self._before
            for name, holder in self._holders.items():
                is_same = all(a[holder] == b[holder] for a, b in zip(held, digests, strict=True))
                if is_same and sent[name] != self._sent[name]:
                    raise RefitError(
                        f"the server reported success, but did not load {name}: its {holder} is "
                        "unchanged. Does it use the trainer's dtype?"
                    )
        self._before = self._sent, digests
