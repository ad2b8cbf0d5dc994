"""An agent's calls on disk, from the moment that each was served until its attempt is sealed."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from runtime.agents.capture import Record
from runtime.errors import RunFolderError
from runtime.paths import exists
from runtime.storage.durable import Desk, create_file

_FORMAT = 1


@dataclass(frozen=True)
class Staging:
    folder: Path
    desk: Desk

    def stage(self, *records: Record) -> None:
        """Returns once they are durable. Staging the same record again changes nothing.

        They share one file, with a name for each, since it is the flushes that take the time.
        """
        new = []
        for record in records:
            if not exists(self.folder / record.key):
                new.append(record)
            elif self.read(record.key) != record:
                raise RunFolderError(f"another call is staged as {record.key}")
        lines = (f"{r.key} {json.dumps({'format': _FORMAT, **vars(r)})}\n" for r in new)
        # A file that a crash tears was never acknowledged, so it needs no temporary name.
        create_file(self.folder, [record.key for record in new], "".join(lines).encode())

    def read(self, key: str) -> Record:
        try:
            lines = (self.folder / key).read_text().splitlines()
            fields = json.loads(dict(line.split(" ", 1) for line in lines)[key])
            if fields.pop("format") != _FORMAT:
                raise ValueError("another format")
            return Record(**fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            self.desk.check()
            raise RunFolderError(f"{self.folder / key} is missing or damaged ({error})") from None

    def discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self.folder / key).unlink(missing_ok=True)
