"""Reading CSV files as people save them, and writing ones that a spreadsheet shows as text."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from m40clean.errors import BadInput
from m40clean.outputs import new_file

type FilePath = str | os.PathLike[str]

_SEPARATORS = ",;\t|"
_TITLE_LINES = 30
_GAPS = re.compile(r"[\s-]+")
_NEGATIVE = re.compile(r"-\d+(\.\d+)?")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    """The column names as they were written."""
    columns: list[str]
    """The same in lower case, with aliases resolved."""
    rows: list[tuple[int, list[str]]]
    """Each row's line number, and one cell per column."""
    starts: list[int]
    """How many lines precede each row, which may span several."""
    separator: str

    def records(self) -> Iterable[tuple[str, dict[str, str]]]:
        """Each row's place, for messages, and its cells by column."""
        for line, cells in self.rows:
            yield f"{self.path}, line {line}", dict(zip(self.columns, cells, strict=True))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path}: not UTF-8 text; save it again with the UTF-8 encoding") from None


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, without the space around them."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except ValueError as error:
        raise BadInput(f"{path}: not valid JSON ({error})") from None


class NoHeader(BadInput):
    """No line names the columns that are needed."""


def read_table(
    path: Path, *choices: Sequence[str], aliases: Mapping[str, str] | None = None
) -> Table:
    """Read the table whose header is the first line to name all columns of one of `choices`."""

    def name_of(cell: str) -> str:
        name = _GAPS.sub("_", cell.strip().lower())
        return aliases.get(name, name) if aliases else name

    def names(cells: list[str]) -> list[str]:
        return list(map(name_of, cells))

    lines = io.StringIO(read_text(path)).readlines()
    try:
        for skipped, line in enumerate(islice(lines, _TITLE_LINES)):
            for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
                header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                columns = names(header)
                if any(set(choice) <= set(columns) for choice in choices):
                    twice = [name for name in columns if name and columns.count(name) > 1]
                    if twice:
                        raise BadInput(f"{path}: two columns stand for '{twice[0]}'")
                    rows = _rows(path, lines, skipped + 1, separator, len(header))
                    # Tables that were pasted together repeat their header.
                    body = [
                        (start, (number, cells))
                        for start, number, cells in rows
                        if name_of(cells[0]) != columns[0] or names(cells) != columns
                    ]
                    starts = [start for start, _ in body]
                    return Table(path, header, columns, [r for _, r in body], starts, separator)
    except csv.Error as error:
        raise BadInput(f"{path}: not valid CSV ({error}); look for an unclosed quote") from None
    wanted = " or ".join(f"'{','.join(choice)}'" for choice in choices)
    raise NoHeader(f"{path}: found no header line with the columns {wanted}")


def _rows(
    path: Path, lines: list[str], start: int, separator: str, width: int
) -> Iterable[tuple[int, int, list[str]]]:
    """Yield the line counts before and after each row, and its cells."""
    # Strict, because an unclosed quote would swallow the rest of the file without a word.
    body = (line.rstrip(" \n") + "\n" for line in lines[start:])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    end = start
    for raw in reader:
        row_start, end = end, start + reader.line_num
        cells = list(map(str.strip, raw))
        if cells != raw:
            # Space inside quotes is part of the value, as in a file name that starts with one.
            source = "".join(lines[row_start:end])
            is_quoted = ('"{}"'.format(cell.replace('"', '""')) in source for cell in raw)
            cells = [r if q and c else c for r, c, q in zip(raw, cells, is_quoted, strict=True)]
        if any(cells[width:]):
            raise BadInput(
                f"{path}, line {end}: {len(cells)} cells under {width} "
                f"columns; put quotes around a cell that holds {separator!r}"
            )
        if "'" in (text := "".join(cells)):
            cells = [c[1:] if c[:1] == "'" and _FORMULA.match(c) else c for c in cells]
        if text:
            yield row_start, end, cells[:width] + [""] * (width - len(cells))


def guard_table(path: Path, header: Sequence[str], what: str) -> None:
    """Refuse to replace any file but an earlier table with this header."""
    if path.exists():
        with path.open("rb") as file:
            if file.readline(1 << 16) != f"{','.join(header)}\n".encode():
                raise BadInput(f"{path}: exists and is not an earlier {what}; choose another name")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a CSV file. Text that a spreadsheet would run gets a leading apostrophe."""
    with (
        new_file(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_cell, header))
        quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for row in rows:
            cells = list(map(_cell, row))
            has_outer_space = any(isinstance(c, str) and c != c.strip() for c in cells)
            (quoting_writer if has_outer_space else writer).writerow(cells)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not _NEGATIVE.fullmatch(value) else value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return "" if value != value else f"{value:.6g}"
    return value
