"""The run's JSONL files. Lines are in order of `step`, so a resume reads only their ends."""

import json
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from runtime.paths import exists
from runtime.storage.durable import Desk

Line = Mapping[str, Any]


def encode_lines(lines: Iterable[Line]) -> bytes:
    text = "".join(json.dumps(line, ensure_ascii=False, allow_nan=False) + "\n" for line in lines)
    # JSON allows these raw, but many readers take them for line ends.
    text = text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
    return text.encode(errors="backslashreplace")  # Half a surrogate pair becomes its JSON escape.


class Log:
    def __init__(self, file: Path, desk: Desk | None = None) -> None:
        self.file, self._desk = file, desk or Desk(file.parent)

    def append(self, lines: Iterable[Line]) -> None:
        content = encode_lines(lines)
        with self.file.open("ab") as file:
            self._desk.check()
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def lines(self) -> list[Line]:
        return [line for _, line in self._backwards()][::-1]

    def since(self, step: int) -> list[Line]:
        found = (line for _, line in self._backwards())
        return list(takewhile(lambda line: line["step"] >= step, found))[::-1]

    def last(self) -> Line | None:
        return next((line for _, line in self._backwards()), None)

    @property
    def steps_done(self) -> int:
        return int(line["step"]) + 1 if (line := self.last()) else 0

    def cut_from(self, step: int) -> None:
        """Drops the lines of `step` and later, and one that a crash left unfinished."""
        if exists(self.file):
            end = next((end for end, line in self._backwards() if line["step"] < step), 0)
            self._desk.check()
            os.truncate(self.file, end)

    def _backwards(self) -> Iterator[tuple[int, Line]]:
        if not exists(self.file) or not self.file.stat().st_size:
            return
        with self.file.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
            end = text.rfind(b"\n") + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError):
                    yield end, json.loads(text[start:end])
                end = start
