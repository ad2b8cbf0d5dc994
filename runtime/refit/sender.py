"""The trainer's side of a refit: tensors go through the two halves of one reused buffer."""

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
        """`sizes` are the tensors' in bytes. Each half holds at least the largest."""
        padded = [_padded(size) for size in sizes]
        self._half = max(min(_padded(bucket_bytes // 2), sum(padded)), *padded)
        self.buffer = SharedBuffer(2 * self._half, device)
        self.link = self.buffer.link

    def buckets(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
        """A bucket may travel while the next is gathered. The one after that overwrites it."""
        entries: list[Entry] = []
        start = offset = 0
        for name, tensor in tensors:
            if offset + tensor.nbytes > start + self._half:
                yield self._seal(entries)
                start = offset = self._half - start
                entries = []
            entries.append(Entry(name, dtype_name(tensor.dtype), tuple(tensor.shape), offset, 0))
            view_of(self.buffer.bytes, entries[-1]).copy_(tensor)
            offset += _padded(tensor.nbytes)
        yield self._seal(entries)

    def _seal(self, entries: list[Entry]) -> Bucket:
        # Reading the sums back also waits for the copies, so the buffer is complete.
        sums = checksums(view_of(self.buffer.bytes, entry) for entry in entries)
        return Bucket(
            tuple(dataclasses.replace(e, checksum=s) for e, s in zip(entries, sums, strict=True))
        )
