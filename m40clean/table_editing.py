"""Drop rows of a user's table and change single cells, keeping every other byte."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from m40clean.tables import Table


def rewrite_table(table: Table, path: Path, changes: Mapping[int, Mapping[int, str | int]]) -> None:
    """Write an edited version of a table's file.

    Args:
        table: The table as it was read.
        path: The new file.
        changes: For the index of each row to keep, the new cells by column. A cell is a relative
            path, or the index of the row whose cell in that column is to be repeated.
    """
    lines = io.StringIO(table.path.read_bytes().decode(), newline="").readlines()
    spans = [slice(start, end) for start, (end, _) in zip(table.starts, table.rows, strict=True)]
    texts = ["".join(lines[span]) for span in spans]
    for index, span in enumerate(spans):
        lines[span] = [""] * (span.stop - span.start)
        if index not in changes:
            continue
        lines[span.start] = texts[index]
        if changes[index]:
            cells, line_end = _split_row(texts[index], table.separator)
            for column, value in changes[index].items():
                cells += [""] * (column + 1 - len(cells))
                if isinstance(value, int):
                    cells[column] = _split_row(texts[value], table.separator)[0][column]
                else:
                    cells[column] = _format_path(value, table.separator)
            lines[span.start] = table.separator.join(cells) + line_end
    path.write_bytes("".join(lines).encode())


def _split_row(text: str, separator: str) -> tuple[list[str], str]:
    """Return a row's cells with their quotes and spaces, and its line ending."""
    row, escaped = text.rstrip("\r\n"), re.escape(separator)
    cells = re.findall(rf'((?: *"(?:[^"]|"")*")?[^{escaped}]*){escaped}', row + separator)
    return cells, text[len(row) :]


def _format_path(path: str, separator: str) -> str:
    # A spreadsheet would run a cell that starts with one of these.
    path = f"./{path}" if path.startswith(tuple("=+-@' \t")) else path
    needs_quotes = any(character in path for character in f'{separator}"\r\n')
    return '"{}"'.format(path.replace('"', '""')) if needs_quotes else path
