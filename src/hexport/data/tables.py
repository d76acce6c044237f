"""Rows of text from lines, CSV and JSON Lines. Each file is streamed."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from hexport.backend.errors import InvalidInputError

LINES, DELIMITED, JSON_LINES = (".txt",), (".csv", ".tsv"), (".jsonl", ".ndjson")
SUFFIXES = LINES + DELIMITED + JSON_LINES

_ROWS_TO_JUDGE_BY, _LONGEST_LINE, _LONGEST_HEADING_WORDS = 50, 2**24, 3
_TEXTS = (
    "text sentence sentence1 text1 query question premise prompt content body review "
    "text_pair sentence2 text2 passage document context hypothesis answer"
).split()
"""In the order in which a pair has them."""
_LABELS = "label labels target score relevance class category sentiment transcription".split()
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

Record = Mapping[str, Any]


class Row(NamedTuple):
    where: str
    texts: list[str]
    label: Any = None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} is not UTF-8 text ({error.reason}). Save it so.") from None
    except csv.Error as error:
        raise InvalidInputError(f"{path} is not readable as CSV: {error}.") from None


def _lines(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        for line in iter(lambda: file.readline(_LONGEST_LINE), ""):
            if "\0" in line:
                raise InvalidInputError(f"{path} is not UTF-8 text: it has a zero byte.")
            if len(line) == _LONGEST_LINE:
                raise InvalidInputError(f"{path} has a line of over 16 MiB.")
            yield line


def _filled(path: Path) -> Iterator[tuple[int, str]]:
    return ((n, line.strip()) for n, line in enumerate(_lines(path), start=1) if line.strip())


def _cells(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that has anything in it, with the number of its last line."""
    reader = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=True, strict=False)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not re.fullmatch(r"sep=.?", row[0].strip()):
            yield reader.line_num, cells


def _layout(path: Path) -> tuple[str, int]:
    """The delimiter that gives the rows one width, and that width."""

    def evenness(delimiter: str) -> tuple[bool, float, int, str]:
        widths = [
            len(row) for _, row in itertools.islice(_cells(path, delimiter), _ROWS_TO_JUDGE_BY)
        ]
        usual = max(widths, key=lambda width: (widths.count(width), width), default=1)
        return usual > 1, widths.count(usual) / max(len(widths), 1), usual, delimiter

    has_columns, _, width, delimiter = max(map(evenness, "\t;,|"), key=lambda found: found[:2])
    return (delimiter, width) if has_columns else ("\t", 1)


def _heading(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.casefold())


def _is_header(cells: Sequence[str], named: Sequence[str]) -> bool:
    known = {*_TEXTS, *_LABELS, "file_name", *(name for name in named if not name.isdecimal())}
    is_short = all(len(cell.split()) <= _LONGEST_HEADING_WORDS for cell in cells)
    return is_short and not known.isdisjoint(map(_heading, cells))


def _delimited(path: Path, named: Sequence[str]) -> Iterator[tuple[int, Record]]:
    delimiter, width = _layout(path)
    rows = _cells(path, delimiter)
    first = list(itertools.islice(rows, _ROWS_TO_JUDGE_BY))
    headers = (n for n, (_, cells) in enumerate(first[:10]) if _is_header(cells, named))
    start = next((n for n in headers if len(first[n][1]) == width), None)  # A title may precede it.
    names = [""] * width if start is None else list(map(_heading, first[start][1]))
    names = [name or str(number) for number, name in enumerate(names, start=1)]
    for number, cells in itertools.chain(first[0 if start is None else start + 1 :], rows):
        if any(cells[width:]):
            raise InvalidInputError(
                f"{path}, line {number} has {len(cells)} cells, and most lines have {width}. "
                f"Put quotes around text that has {delimiter!r} in it."
            )
        if start is None or cells != first[start][1]:  # Joined files repeat their header.
            yield number, dict(itertools.zip_longest(names, cells[:width], fillvalue=""))


def _json_lines(path: Path) -> Iterator[tuple[int, Record]]:
    for number, line in _filled(path):
        try:
            item = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"{path}, line {number} is not JSON: {error}.") from None
        listed = enumerate(item if isinstance(item, list) else [item], start=1)
        pairs = item.items() if isinstance(item, dict) else listed
        yield number, {_heading(str(key)): value for key, value in pairs}


def records(path: Path, named: Sequence[str] = ()) -> Iterator[tuple[int, Record]]:
    """Each line's number, and its cells by heading. With no headings, those are 1, 2 and so on."""
    if path.suffix.lower() in DELIMITED:
        return _delimited(path, named)
    if path.suffix.lower() in JSON_LINES:
        return _json_lines(path)
    parted = ((number, re.split(r" *\t\s*", line)) for number, line in _filled(path))
    return ((n, {str(at): x for at, x in enumerate(cells, start=1)}) for n, cells in parted)


def label_of(record: Record, column: str | None = None) -> Any:
    found = record.get(column or next((name for name in _LABELS if name in record), ""))
    return None if found == "" else found


def _text_columns(path: Path, record: Record) -> list[str]:
    is_text = {n: isinstance(x, str) and x and not _NUMBER.fullmatch(x) for n, x in record.items()}
    found = [name for name in _TEXTS if name in record]
    found = found or [n for n in record if is_text[n] and n not in (*_LABELS, "id", "idx")]
    if not 0 < len(found) <= 2:
        raise InvalidInputError(
            f"{path} has the columns {', '.join(record)}, and it is not clear which hold the text. "
            "Name one, or two for pairs, with --columns."
        )
    return found


def rows(path: Path, columns: Sequence[str] = (), label: str | None = None) -> Iterator[Row]:
    """One text or a pair in each, from the columns that are named or have the usual names."""
    columns, label = list(map(_heading, columns)), label and _heading(label)
    is_plain = path.suffix.lower() in LINES and not columns
    for number, record in records(path, [*columns, *filter(None, [label])]):
        where = f"{path}, line {number}"
        columns = list(record) if is_plain else columns or _text_columns(path, record)
        if len(columns) > 2:
            raise InvalidInputError(f"{where} has {len(columns)} texts. One, or a pair, is needed.")
        for name in (name for name in (*columns, label) if name and name not in record):
            raise InvalidInputError(f"{where} has no column {name!r}, only {', '.join(record)}.")
        texts = [record[name] for name in columns]
        if not all(isinstance(text, str | int | float) and str(text).strip() for text in texts):
            raise InvalidInputError(f"{where} has no text in {' or '.join(columns)}.")
        yield Row(where, [str(text).strip() for text in texts], label_of(record, label))
