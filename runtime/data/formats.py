"""The file formats that rows come in. Each reader yields a row's number with its raw value."""

import csv
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from runtime.errors import DataError

Reader = Callable[[Path, str], Iterator[tuple[int, Any]]]
"""Takes a file and the name of the prompt's column."""

_OUR_COLUMNS = (
    *("answer", "completion", "language", "says", "seconds"),
    *("audio", "image", "video", "reference_audio", "reference_text"),
)

csv.field_size_limit(2**30)


class Place(NamedTuple):
    """Where a row stands. A `DataError` raised in `with place:` says so."""

    file: Path
    number: int

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, DataError):
            unit = "row" if self.file.suffix.lower() in (".json", ".parquet") else "line"
            raise DataError(f"{self.file}, {unit} {self.number}: {error}") from None


def _open(file: Path) -> TextIO:
    return file.open(encoding="utf-8-sig")


def _json_lines(file: Path, column: str) -> Iterator[tuple[int, Any]]:
    with _open(file) as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise DataError(
                    f"{file}, line {number}: not JSON ({error.msg} at column {error.colno}). Each "
                    f'line must be one object, such as {{"{column}": "..."}}; an array needs a '
                    ".json file"
                ) from None


def _json_array(file: Path, column: str) -> Iterator[tuple[int, Any]]:
    try:
        with _open(file) as text:
            rows = json.load(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{file}, line {error.lineno}: not JSON ({error.msg}). One object a line needs a "
            ".jsonl file"
        ) from None
    if not isinstance(rows, list):
        raise DataError(f"{file} must hold an array of rows")
    yield from enumerate(rows, 1)


def _table(file: Path, column: str) -> Iterator[tuple[int, Any]]:
    """Spreadsheets write commas, semicolons or tabs; the right one finds the column."""
    with _open(file) as text:
        first, spellings = text.readline(), {key.lower(): key for key in (*_OUR_COLUMNS, column)}
        for delimiter in "\t,;" if file.suffix.lower() == ".tsv" else ",;\t":
            names = next(csv.reader([first], delimiter=delimiter, skipinitialspace=True), [])
            header = [spellings.get(name.strip().lower(), name.strip()) for name in names]
            if column in header:
                break
        else:
            raise DataError(
                f"{file}, line 1: no column is named `{column}` in {first.strip()[:80]!r}. The "
                "header must be the first line; data.column chooses the column."
            )
        if len(named := list(filter(None, header))) > len(set(named)):
            raise DataError(f"{file}, line 1: two columns have the same name")
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        number = 2
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} columns")
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error("an opening quotation mark swallows the next rows")
                if any(cell.strip() for cell in cells):
                    yield number, {k: v.strip() for k, v in zip(header, cells, strict=False) if k}
                number = reader.line_num + 2
        except csv.Error as error:
            raise DataError(
                f"{file}, line {number}: {error}. A cell with {delimiter!r} or a quotation mark "
                "needs quotes around it, and its own quotation marks doubled."
            ) from None


def _parquet(file: Path, column: str) -> Iterator[tuple[int, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.read_table(file)
        rows = table.to_pylist()
    except ArrowException as error:
        raise DataError(f"{file} is not a readable Parquet file: {error}") from None
    for name in [field.name for field in table.schema if "struct<" in str(field.type)]:
        for row in rows:
            row[name] = _without_padding(row[name])
    yield from enumerate(rows, 1)


def _without_padding(value: Any, is_listed: bool = False) -> Any:
    """Parquet gives each tool or message the fields of all others, as nulls that a model sees."""
    if isinstance(value, list):
        return [_without_padding(item, True) for item in value]
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if not (is_listed and item is None))
        return {key: _without_padding(item, is_listed) for key, item in kept}
    return value


def _text_lines(file: Path, column: str) -> Iterator[tuple[int, Any]]:
    with _open(file) as lines:
        yield from ((n, line.strip()) for n, line in enumerate(lines, 1) if line.strip())


READERS: dict[str, Reader] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_array,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _text_lines,
}
