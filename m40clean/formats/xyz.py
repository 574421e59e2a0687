"""Clouds as text: a row per point, with x, y and z first or named by a header."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from m40clean.content import Content, group_named_columns, group_unnamed_columns
from m40clean.errors import BrokenShape
from m40clean.formats.text import Rows, scan
from m40clean.normals import find_normal_names
from m40clean.ops.jit import Array
from m40clean.shapes import Motion, Shape

_SEPARATORS = b",;|\"'"
_TITLE_LINES = 30
_MAX_EXACT_INTEGER = 2**53
_AROUND_NAME = re.compile(r"^/+|[(\[].*")  # As in //X and x[m].
_COMMENTS = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s*#+([^\r\n]*))++")
_THOUSANDS = re.compile(rb'"-?\d{1,3}(?:,\d{3})+\.\d+"')
_SPREADSHEET_ERROR = re.compile(rb"(#N/A|#[A-Z/0]+[!?])[,;\t]")  # Else it passes for a comment.
# Commas between digits are decimal marks if something else stands between the numbers.
_DECIMAL_COMMAS = re.compile(
    rb"""(?m)^[^.\r\n]*?\d,\d[\deE+-]*(?:[;|\t ]+|",")["]?[-+]?\d[^.\r\n]*\r?$"""
)


class _Table(NamedTuple):
    rows: Rows
    body: Array
    """The rows that are points."""
    xyz_columns: list[int]
    named_columns: dict[str, int]
    unnamed_columns: list[int]
    """Both leave out x, y, z and a column of row numbers."""

    def get_unnamed_cells(self) -> Array:
        """`(n, 3 + unnamed)`, with x, y and z first."""
        return self.rows.get_cells(self.body, self.xyz_columns + self.unnamed_columns)


def read(data: bytes, path: Path) -> Shape:
    table = _table(data)
    return Shape(table.rows.numbers(table.body, table.xyz_columns, "a point"))


def read_content(data: bytes, path: Path) -> Content:
    table = _table(data)
    cells = table.get_unnamed_cells()
    named_cells = table.rows.get_cells(table.body, list(table.named_columns.values()))
    columns = dict(zip(table.named_columns, named_cells.T, strict=True))
    fields = group_named_columns(columns) | group_unnamed_columns(cells)
    has_text = np.isnan(cells).any() or np.isnan(named_cells).any()
    has_long_integers = any(
        (np.abs(values) >= _MAX_EXACT_INTEGER).any() for values in fields.values()
    )
    uninterpreted = ["cells that are not plain numbers"] if has_text or has_long_integers else []
    return Content(Shape(cells[:, :3]), fields, {}, uninterpreted)


def move(data: bytes, path: Path, motion: Motion) -> bytes:
    rows, body, xyz_columns, named_columns, unnamed_columns = table = _table(data)
    triples = [[named_columns[n] for n in names] for names in find_normal_names(named_columns)]
    if indices := motion.locate_normals(table.get_unnamed_cells()):
        triples.append([unnamed_columns[index - 3] for index in indices])
    return rows.rewritten(
        (body, xyz_columns, motion.points(rows.numbers(body, xyz_columns, "a point"))),
        *((body, triple, motion.normals(rows.get_cells(body, triple))) for triple in triples),
    )


def _cells(line: bytes) -> list[str]:
    return re.findall(r"[^\s,;|\"']+", line.decode(errors="replace").lower())


def _names(cells: list[str]) -> list[str]:
    """The columns that a header names; none unless x, y and z are among them."""
    bare = [_AROUND_NAME.sub("", cell) for cell in cells if cell.strip("/") and cell[0] not in "(["]
    return bare if {"x", "y", "z"} <= set(bare) else []


def _are_column_numbers(rows: Rows, cells: list[str]) -> bool:
    """Whether the first row is the `0,1,2` that pandas writes over an array of floats."""
    counted = len(cells) >= 3 and cells == list(map(str, range(len(cells))))
    return counted and len(rows) > 1 and b"," in rows.line(0) and b"." in rows.line(1)


def _table(data: bytes) -> _Table:
    middle = b"\n".join(data[len(data) // 2 :][:2000].splitlines()[1:-1]) or data[:2000]
    if _DECIMAL_COMMAS.search(middle):
        data = re.sub(rb"(?<=\d),(?=\d)", b".", data)
    if b"#" in data and (error := _SPREADSHEET_ERROR.search(data)):
        raise BrokenShape(f"has the spreadsheet error {error[1].decode()} in place of a number")
    if b'"' in data and (number := _THOUSANDS.search(data)):
        raise BrokenShape(f"has a thousands separator in {number[0].decode()}; save it without")
    rows = scan(data, separators=_SEPARATORS)
    names: list[str] = []
    above = (0, 0)
    for first in range(min(len(rows), _TITLE_LINES)):
        values = rows.values[rows.starts[first] :][: rows.widths[first]]
        cells = _cells(rows.line(first))
        if not first and _are_column_numbers(rows, cells):
            names = ["x", "y", "z", *cells[3:]]
            continue
        numbers = np.isfinite(values).sum() + sum(c.strip("+-") in ("nan", "inf") for c in cells)
        if numbers >= 3 and (names or not rows.words[first] or numbers == len(cells)):
            break
        above = (numbers, len(cells))
        names = _names(cells) or names
    else:
        raise BrokenShape("holds no rows of three or more numbers")
    width = int(rows.widths[first])
    if above[0] >= width - 1 and above[1] <= width + 1:
        raise rows.error(first - 1, "a point is not three numbers")
    body = np.arange(first, len(rows))
    uneven = rows.widths[first:] != width
    if uneven.any():
        raise rows.error(body[uneven.argmax()], f"not the {width} values of the rows before it")
    if first and rows.widths[first - 1] == 1 and not rows.words[first - 1]:
        declared = rows.values[rows.starts[first - 1]]
        if declared > len(body):
            raise BrokenShape(
                f"is truncated: it declares {declared:,.0f} points and has {len(body):,}"
            )

    # A first column that only numbers the rows, as pandas writes it, may have no name.
    steps = np.diff(rows.values[rows.starts[first:]])
    numbered = int(width > 3 and len(body) > 1 and bool((steps == 1).all()))
    if not names and (comments := _COMMENTS.match(data)):
        # NumPy's savetxt writes its header as a comment.
        commented = _names(_cells(comments[1]))
        names = commented if len(commented) == width else []
    if not names:
        names = [""] * numbered + ["x", "y", "z"]
    elif len(names) + numbered == width:
        names = [""] * numbered + names
    elif len(names) != width:
        raise rows.error(first, f"{width} values under a header of {len(names)} names")
    columns = [names.index(axis) for axis in "xyz"]
    named_columns: dict[str, int] = {}
    unnamed_columns = []
    for column, name in enumerate(names + [""] * (width - len(names))):
        if column in columns or (numbered and not column and not name):
            continue
        # pandas names the columns of an array by number.
        if name and not name.isdecimal() and name not in named_columns:
            named_columns[name] = column
        else:
            unnamed_columns.append(column)
    return _Table(rows, body, columns, named_columns, unnamed_columns)
