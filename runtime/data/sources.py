"""Finds the files that a data setting stands for: one, a folder's, a pattern's or the hub's."""

from pathlib import Path

from runtime.data.formats import READERS
from runtime.errors import DataError
from runtime.models import from_hub

HUB = "hf:/"
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")


def data_files(path: Path) -> list[Path]:
    """Returns them in the order of their names."""
    if str(path).startswith(HUB):
        return _download(path)
    if path.is_dir():
        return _readable(list(path.iterdir()))
    if "*" in path.name and not path.exists():
        return _readable(list(path.parent.glob(path.name)))
    return [path]


def _readable(files: list[Path]) -> list[Path]:
    """A compressed data file is among them, so that it is refused and not passed over."""

    def is_data(file: Path) -> bool:
        unpacked = file.with_suffix("") if file.suffix.lower() in _COMPRESSED else file
        return unpacked.suffix.lower() in READERS and not file.name.startswith(".")

    found = sorted(filter(is_data, files))
    texts = [file for file in found if file.suffix.lower() == ".txt"]
    if 0 < len(texts) < len(found):
        raise DataError(
            f"{texts[0]} lies among data files of another kind, and each of its lines would be a "
            "prompt. Move it, or name the files by a pattern such as *.jsonl."
        )
    return found


def _download(path: Path) -> list[Path]:
    """Only data files are fetched. A dataset's loading script is never run."""
    shown = str(path).replace(HUB, f"{HUB}/", 1)
    if len(path.parts) < 5 or path.parts[1] != "datasets":
        raise DataError(
            f"{shown} must name a dataset and its split's files, such as "
            "hf://datasets/openai/gsm8k/main/train-*.parquet"
        )
    name, _, revision = "/".join(path.parts[2:4]).partition("@")
    pattern = "/".join(path.parts[4:])
    refusal = DataError(f"the hub does not give you the dataset {name}")
    selection = {"repo_type": "dataset", "revision": revision or None, "allow_patterns": pattern}
    folder = from_hub(name, refusal, **selection)
    if not (files := _readable(list(folder.glob(pattern)))):
        raise DataError(f"{name} has no data file that matches {pattern}")
    return files
