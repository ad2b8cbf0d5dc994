"""An agent's calls on disk, from the moment that each was served until its attempt is sealed."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from runtime.agents.capture import Record
from runtime.errors import RunFolderError
from runtime.storage.durable import Desk, create_file

_FORMAT = 1


@dataclass(frozen=True)
class Staging:
    folder: Path
    desk: Desk

    def stage(self, record: Record) -> None:
        """Returns once it is durable. Staging the same record again changes nothing."""
        content = json.dumps({"format": _FORMAT, **vars(record)}).encode()
        try:
            # A file that a crash tears was never acknowledged, so it needs no temporary name.
            create_file(self.folder / record.key, content)
        except FileExistsError:
            if self.read(record.key) != record:
                raise RunFolderError(f"another call is staged as {record.key}") from None

    def read(self, key: str) -> Record:
        try:
            fields = json.loads((self.folder / key).read_bytes())
            if fields.pop("format") != _FORMAT:
                raise ValueError("another format")
            return Record(**fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            self.desk.check()
            raise RunFolderError(f"{self.folder / key} is missing or damaged ({error})") from None

    def discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self.folder / key).unlink(missing_ok=True)
