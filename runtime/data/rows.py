"""Reads a user's data file into rows, and reports a bad one by file and line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime.errors import DataError
from runtime.trajectory import Row


@contextmanager
def at_line(file: Path, line: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{file}, line {line}: {error}") from None


def read_rows(file: Path) -> dict[int, Row]:
    """Returns the rows of a JSONL file by line number. Each has a valid `prompt`."""
    rows = {}
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    with at_line(file, number):
                        rows[number] = _parse(line)
    except OSError as error:
        raise DataError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if not rows:
        raise DataError(f"{file} has no rows")
    return rows


def _parse(line: str) -> Row:
    try:
        row = json.loads(line)
        if "\\u" in line:
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise DataError("the row holds half of a \\u surrogate pair") from None
    except json.JSONDecodeError as error:
        raise DataError(
            f"not JSON ({error.msg} at column {error.colno}). Each line must be one object, "
            'such as {"prompt": "..."}'
        ) from None
    if not isinstance(row, dict):
        raise DataError('each line must be one object, such as {"prompt": "..."}')
    if "prompt" not in row:
        raise DataError(f"the row has no `prompt`, only {', '.join(map(repr, row)) or 'nothing'}")
    prompt = row["prompt"]
    if not (prompt.strip() if isinstance(prompt, str) else _is_chat(prompt)):
        raise DataError("`prompt` must be a text, or a list of messages with `role` and `content`")
    return row


def _is_chat(prompt: Any) -> bool:
    return (
        isinstance(prompt, list)
        and bool(prompt)
        and all(
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and isinstance(message.get("content"), str)
            for message in prompt
        )
    )
