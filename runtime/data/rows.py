"""Reads a user's data into rows, and reports a bad one by file and number."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from runtime.data.formats import READERS, Place
from runtime.data.sources import data_files
from runtime.errors import DataError
from runtime.imports import without_collections
from runtime.trajectory import Row

Rows = dict[Place, Row]
_MEDIA = frozenset({"audio", "image", "video", "reference_audio"})
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*\Z""", re.DOTALL)


def read_rows(path: Path, column: str = "prompt", media: Collection[str] = ()) -> Rows:
    """Every row has a valid `prompt`, taken from `column`, and its media's paths are absolute."""
    rows: Rows = {}
    paths = _MEDIA.union(media)
    for file in data_files(path):
        if not (reader := READERS.get(file.suffix.lower())):
            raise DataError(f"{file} is neither a folder nor a file ending in {', '.join(READERS)}")
        try:
            with without_collections():
                for number, value in reader(file, column):
                    with (place := Place(file, number)):
                        row = _checked(value, column)
                    for key in paths.intersection(row):
                        row[key] = _beside(file, row[key])
                    rows[place] = row
        except OSError as error:
            raise DataError(f"cannot read {file}: {error.strerror or 'no such file'}") from None
        except UnicodeDecodeError:
            raise DataError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if not rows:
        raise DataError(f"{path} has no rows")
    if absent := [key for key in media if not any(key in row for row in rows.values())]:
        raise DataError(f"data.media: no row of {path} has a `{absent[0]}`")
    return rows


def _beside(file: Path, path: object) -> object:
    """A path that was written on Windows has backslashes."""
    is_path = isinstance(path, str) and path and "://" not in path
    return str(file.absolute().parent / str(path).replace("\\", "/")) if is_path else path


def _checked(value: Any, column: str) -> dict[str, Any]:
    row = {column: value} if isinstance(value, str) else value
    if not isinstance(row, dict):
        raise DataError(f'a row must be a text or one object, such as {{"{column}": "..."}}')
    prompt = row["prompt"] = row[column] if column in row else _inside(row, column)
    if not (prompt.strip() if isinstance(prompt, str) else _is_chat(prompt)):
        raise DataError(
            f"`{column}` must be a text, or a list of messages with `role` and `content`"
        )
    if isinstance(prompt, str) and _CHAT_AS_TEXT.match(prompt):
        raise DataError(
            f"`{column}` is a chat that was saved as text. Save it as a list, in JSONL or Parquet."
        )
    try:
        for text in [prompt] if isinstance(prompt, str) else (m.get("content") for m in prompt):
            (text or "").encode()
    except UnicodeEncodeError:
        raise DataError("the prompt holds half of a \\u surrogate pair") from None
    return row


def _inside(row: dict[str, Any], column: str) -> Any:
    found: Any = row
    for key in column.split("."):
        if not isinstance(found, dict) or key not in found:
            raise DataError(
                f"the row has no `{column}`, only {', '.join(map(repr, row)) or 'nothing'}; "
                "data.column chooses the column"
            )
        found = found[key]
    return found


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(map(_is_message, prompt))


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
