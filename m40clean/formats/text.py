"""The scanner under every text format: bytes to rows of numbers, at several hundred MB/s."""

import codecs
import re
from dataclasses import dataclass

import numpy as np

from m40clean.errors import BrokenShape
from m40clean.ops.jit import Array, exact_kernel

_TOKEN, _GAP, _LINE_END, _COMMENT = 0, 1, 2, 3
_POWERS = 10.0 ** np.arange(309)


def word(text: str) -> int:
    """What `Rows.words` holds for a row that starts with this word, in any case."""
    return int.from_bytes(text.encode()[:7], "big")


@dataclass(frozen=True)
class Rows:
    """The lines that hold anything but a `#` comment."""

    data: bytes
    separators: bytes
    values: Array
    """Every token as float64; NaN where it is not a finite number."""
    starts: Array
    """`(rows,)` where each row begins in `values`."""
    widths: Array
    """`(rows,)` tokens in each row."""
    words: Array
    """`(rows,)` the `word` that a row starts with, or 0 for a number."""
    offsets: Array
    """`(rows,)` where each row's first token is in `data`."""

    def __len__(self) -> int:
        return len(self.starts)

    def numbers(self, rows: Array, columns: list[int], what: str) -> Array:
        """`(rows, columns)` finite numbers."""
        table = np.empty((len(rows), len(columns)))
        bad = _gather(self.values, self.starts, self.widths, rows, np.array(columns), table)
        if bad >= 0:
            short = self.widths[bad] <= max(columns)
            cause = "is cut short" if short else "is non-finite or not a number"
            raise self.error(bad, f"{what} {cause}")
        return table

    def get_cells(self, rows: Array, columns: list[int]) -> Array:
        """`(rows, columns)` values; NaN for a cell that is missing or not a finite number."""
        is_present = self.widths[rows, None] > np.array(columns, np.int64)
        indices = np.where(is_present, self.starts[rows, None] + np.array(columns, np.int64), 0)
        return np.where(is_present, self.values[indices], np.nan)

    def line(self, row: int) -> bytes:
        return re.compile(rb"[^\r\n]*").match(self.data, self.offsets[row]).group()  # type: ignore[union-attr]

    def error(self, row: int, cause: str) -> BrokenShape:
        number = len(self.data[: self.offsets[row] + 1].splitlines())
        return BrokenShape(
            f"line {number}: {cause}: {self.line(row)[:60].decode(errors='replace')!r}"
        )

    def rewritten(self, *changes: tuple[Array, list[int] | Array, Array]) -> bytes:
        """The text with some cells replaced.

        A change is `(n,)` rows, `(k,)` or `(n, k)` columns, and their `(n, k)` new numbers. A row
        with a non-finite number, such as a missing normal, keeps its text.
        """
        tokens = re.compile(rb"([^\s#" + re.escape(self.separators) + rb"]+)")
        cells: dict[int, list[tuple[int, float]]] = {}
        for rows, columns, table in changes:
            is_finite = np.isfinite(table).all(axis=1)
            arrays = rows, np.broadcast_to(columns, table.shape), table
            for row, indices, numbers in zip(*(a[is_finite].tolist() for a in arrays), strict=True):
                cells.setdefault(row, []).extend(zip(indices, numbers, strict=True))
        pieces, done = [], 0
        for row in sorted(cells):
            line = self.line(row)
            parts = tokens.split(line)
            for column, number in cells[row]:
                parts[2 * column + 1] = b"%.15g" % number
            pieces += [self.data[done : self.offsets[row]], *parts]
            done = self.offsets[row] + len(line)
        return b"".join([*pieces, self.data[done:]])


def scan(data: bytes, start: int = 0, separators: bytes = b"", slashes: bool = False) -> Rows:
    """Split at white space and `separators`. With `slashes`, `7/1/2` is the number 7."""
    if b"\0" in data[start : start + 64]:
        raise BrokenShape("is not UTF-8 text; it may be UTF-16 or binary")
    start = max(start, text_start(data))
    kinds = np.zeros(256, np.uint8)
    kinds[list(b" \t\v\f\0\x1a" + separators)] = _GAP
    kinds[list(b"\r\n")] = _LINE_END
    kinds[ord("#")] = _COMMENT
    # A final line end lets the scanner's inner loops run without checking for the end.
    text = np.frombuffer(data if data.endswith(b"\n") else data + b"\n", np.uint8)
    gaps, lines = _count_breaks(text, np.frombuffer(separators, np.uint8))
    values, table = np.empty(gaps + 1), np.empty((4, lines), np.int64)
    rows = _scan(text, start, kinds, slashes, _POWERS, values, table)
    return Rows(data, separators, values, *table[:, :rows])


def text_start(data: bytes) -> int:
    return len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0


@exact_kernel
def _count_breaks(text: Array, separators: Array) -> tuple[int, int]:
    gaps = lines = 0
    for i in range(len(text)):
        gaps += text[i] <= 35
        lines += (text[i] == 10) | (text[i] == 13)
    for separator in separators:
        for i in range(len(text)):
            gaps += text[i] == separator
    return gaps, lines


@exact_kernel
def _scan(
    text: Array, start: int, kinds: Array, slashes: bool, powers: Array, values: Array, table: Array
) -> int:
    """Fill `values` and the `(4, lines)` table of starts, widths, words and offsets."""
    one = np.uint64(1)  # Unsigned indices spare the check for negative ones.
    i, size = np.uint64(start), np.uint64(len(text))
    count, first, rows = np.uint64(0), np.uint64(0), 0
    while i < size:
        kind = kinds[text[i]]
        if kind != _TOKEN:
            if kind == _COMMENT:
                while kinds[text[i]] != _LINE_END:
                    i += one
            if kind != _GAP and count > first:
                table[0, rows], table[1, rows] = first, count - first
                first, rows = count, rows + 1
            i += one
            continue
        token = i
        negative = text[i] == 45
        i += np.uint64(negative or text[i] == 43)
        digits, mantissa, exponent = 0, 0, 0
        while 48 <= text[i] <= 57:
            if mantissa < 10**17:
                mantissa = mantissa * 10 + (text[i] - 48)
            else:
                exponent += 1
            digits, i = digits + 1, i + one
        if text[i] == 46:
            i += one
            while 48 <= text[i] <= 57:
                if mantissa < 10**17:
                    mantissa, exponent = mantissa * 10 + (text[i] - 48), exponent - 1
                digits, i = digits + 1, i + one
        if digits and text[i] | 32 == 101:
            i += one
            sign = -1 if text[i] == 45 else 1
            i += np.uint64(text[i] == 45 or text[i] == 43)
            digits = power = 0
            while 48 <= text[i] <= 57:
                power, digits, i = min(power * 10 + (text[i] - 48), 9999), digits + 1, i + one
            exponent += sign * power
        is_number = digits > 0 and (kinds[text[i]] != _TOKEN or (slashes and text[i] == 47))
        while kinds[text[i]] == _TOKEN:
            i += one
        if not is_number or exponent > 290:
            value = np.nan
        elif exponent < 0:
            value = mantissa / powers[min(-exponent, 308)]
        else:
            value = mantissa * powers[exponent]
        values[count] = -value if negative else value
        if count == first:
            table[2, rows], table[3, rows] = 0, token
            if not is_number:
                for j in range(token, min(i, token + np.uint64(7))):
                    table[2, rows] = table[2, rows] << 8 | text[j] | 32
        count += one
    return rows


@exact_kernel
def _gather(
    values: Array, starts: Array, widths: Array, rows: Array, columns: Array, table: Array
) -> int:
    """Fill `table`; return the first row that lacks a number, or -1."""
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(columns)):
            if columns[j] >= widths[row] or np.isnan(values[starts[row] + columns[j]]):
                return row
            table[i, j] = values[starts[row] + columns[j]]
    return -1
