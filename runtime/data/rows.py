"""Reads a user's data file or folder into rows, and reports a bad one by file and number."""

from pathlib import Path
from typing import Any

from runtime.data.formats import READERS, Place
from runtime.errors import DataError
from runtime.trajectory import Row


def data_files(path: Path) -> list[Path]:
    """A folder stands for the data files right inside it, in the order of their names."""
    if not path.is_dir():
        return [path]
    files = (file for file in path.iterdir() if file.suffix.lower() in READERS)
    return sorted(file for file in files if not file.name.startswith("."))


def read_rows(path: Path, column: str = "prompt") -> dict[Place, Row]:
    """Every row has a valid `prompt`, taken from `column`."""
    rows = {}
    for file in data_files(path):
        if not (reader := READERS.get(file.suffix.lower())):
            raise DataError(f"{file} is neither a folder nor a file ending in {', '.join(READERS)}")
        try:
            for number, value in reader(file, column):
                with (place := Place(file, number)):
                    rows[place] = _checked(value, column)
        except OSError as error:
            raise DataError(f"cannot read {file}: {error.strerror or 'no such file'}") from None
        except UnicodeDecodeError:
            raise DataError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if not rows:
        raise DataError(f"{path} has no rows")
    return rows


def _checked(value: Any, column: str) -> Row:
    row = {column: value} if isinstance(value, str) else value
    if not isinstance(row, dict):
        raise DataError(f'a row must be a text or one object, such as {{"{column}": "..."}}')
    if column not in row:
        raise DataError(
            f"the row has no `{column}`, only {', '.join(map(repr, row)) or 'nothing'}; "
            "data.column chooses the column"
        )
    prompt = row["prompt"] = row[column]
    if not (prompt.strip() if isinstance(prompt, str) else _is_chat(prompt)):
        raise DataError(
            f"`{column}` must be a text, or a list of messages with `role` and `content`"
        )
    try:
        for text in [prompt] if isinstance(prompt, str) else (m["content"] for m in prompt):
            text.encode()
    except UnicodeEncodeError:
        raise DataError("the prompt holds half of a \\u surrogate pair") from None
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
