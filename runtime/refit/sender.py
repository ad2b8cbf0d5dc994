"""The trainer's side of a refit: tensors go through one reused flat buffer."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from runtime.refit.checksum import checksums
from runtime.refit.protocol import Bucket, Entry
from runtime.refit.transports import SharedBuffer, dtype_name, view_of

_ALIGNMENT = 16


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


class Sender:
    def __init__(self, sizes: Sequence[int], bucket_bytes: int, device: torch.device) -> None:
        """`sizes` are the tensors' in bytes. The buffer holds at least the largest."""
        padded = [_padded(size) for size in sizes]
        self._buffer = SharedBuffer(max(min(bucket_bytes, sum(padded)), *padded), device)
        self.link = self._buffer.link

    def buckets(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
        """Each bucket is overwritten by the next, so every replica must load it first."""
        entries: list[Entry] = []
        offset = 0
        for name, tensor in tensors:
            if offset + tensor.nbytes > len(self._buffer.bytes):
                yield self._seal(entries)
                entries, offset = [], 0
            entries.append(Entry(name, dtype_name(tensor.dtype), tuple(tensor.shape), offset, 0))
            view_of(self._buffer.bytes, entries[-1]).copy_(tensor)
            offset += _padded(tensor.nbytes)
        yield self._seal(entries)

    def _seal(self, entries: list[Entry]) -> Bucket:
        # Reading the sums back also waits for the copies, so the buffer is complete.
        sums = checksums(view_of(self._buffer.bytes, entry) for entry in entries)
        return Bucket(
            tuple(dataclasses.replace(e, checksum=s) for e, s in zip(entries, sums, strict=True))
        )
