"""Finds a user's files, and the labels that come with them."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from hexport.backend.errors import InvalidInputError
from hexport.backend.formats import files
from hexport.data import tables

_METADATA = "metadata.csv", "metadata.jsonl"
_LONGEST_TRANSCRIPT = 2**20


def _in_counting_order(path: Path) -> list[Any]:
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if part.isdecimal() else part for part in parts]


def _walk(folder: Path, suffixes: Collection[str], is_deep: bool) -> Iterator[Path]:
    """Hidden files are what systems leave behind, such as macOS's `._photo.jpg`."""
    for path in sorted(folder.iterdir(), key=_in_counting_order):
        if path.name.startswith((".", "~$")) or path.name == "__MACOSX":
            continue
        if path.is_dir():
            is_loop = folder.resolve().is_relative_to(path.resolve())
            yield from _walk(path, suffixes, is_deep) if is_deep and not is_loop else ()
        elif path.suffix.lower() in suffixes:
            yield path


def found_in(path: Path, suffixes: Collection[str], is_deep: bool = True) -> Iterator[Path]:
    """The file, or those of a folder in counting order. Files of other kinds are passed over."""
    if path.is_dir():
        yield from _walk(path, suffixes, is_deep)
    elif not path.is_file():
        raise InvalidInputError(f"There is no file {path}.")
    elif path.suffix.lower() in suffixes:
        yield path


class Labels:
    """From a folder's `metadata.csv` or `metadata.jsonl`, or from a `.txt` beside each file."""

    def __init__(self, path: Path, column: str | None) -> None:
        self._listed: dict[Path, Any] = {}
        for table in (path / name for name in _METADATA if (path / name).is_file()):
            for number, record in tables.records(table):
                if not isinstance(record.get("file_name"), str):
                    raise InvalidInputError(f"{table}, line {number} has no file_name.")
                label = tables.label_of(record, column)
                file = path / record["file_name"].replace("\\", "/")
                self._listed[file] = record.get("text") if label is None else label

    def listed(self, file: Path) -> Any:
        return self._listed.get(file)

    def transcript(self, file: Path) -> Any:
        beside = (file.with_suffix(suffix) for suffix in (".txt", ".TXT"))
        texts = (files.read_text(each, _LONGEST_TRANSCRIPT) for each in beside if each.is_file())
        return self.listed(file) or next(texts, None)
