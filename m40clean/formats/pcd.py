"""PCD clouds, as text, binary or LZF-compressed. A point with a NaN coordinate is missing."""

import re
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from m40clean.content import COLORS, Content, group_named_columns, normalize_colors
from m40clean.errors import BrokenShape
from m40clean.formats import MAX_BYTES
from m40clean.formats.text import Rows, scan, text_start
from m40clean.normals import find_normal_names
from m40clean.ops.jit import Array, exact_kernel
from m40clean.shapes import Motion, Shape

_DATA_LINE = re.compile(rb"(?im)^[ \t]*DATA[ \t]+(\w+)[^\r\n]*(?:\r?\n|\r|\Z)")
_MAX_HEADER_BYTES = 1 << 16
_ASCII, _BINARY, _COMPRESSED = "ascii", "binary", "binary_compressed"
_TYPES = {code: f"<{code}" for code in ["f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]}
_XYZ, _PADDING = ["x", "y", "z"], "_"
_DEFAULT_VIEWPOINT = [0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0]
_LZF_MAX_RATIO, _LZF_MAX_LITERAL = 88, 32


class _Header(NamedTuple):
    record: np.dtype[np.void]
    """One point. Every field is a `(count,)` array; padding is named `_ 0`, `_ 1`, ..."""
    point_count: int
    is_organized: bool
    viewpoint: list[float]
    encoding: str
    body_offset: int

    @property
    def names(self) -> tuple[str, ...]:
        return self.record.names or ()


def read(data: bytes, path: Path) -> Shape:
    points = _stack_columns(_read_fields(data, _parse_header(data)), _XYZ)
    return Shape(points[_find_present(points)])


def read_content(data: bytes, path: Path) -> Content:
    header = _parse_header(data)
    fields = _read_fields(data, header)
    points = _stack_columns(fields, _XYZ)
    is_present = _find_present(points)
    columns = {
        name: values[is_present, 0] if values.shape[1] == 1 else values[is_present]
        for name, values in fields.items()
        if name not in _XYZ and not name.startswith(f"{_PADDING} ")
    }
    uninterpreted = ["the pixel grid"] if header.is_organized else []
    if header.viewpoint != _DEFAULT_VIEWPOINT:
        uninterpreted.append("the viewpoint")
    if header.encoding == _ASCII:
        # The scanner reads neither subnormal packed colors nor 64-bit integers exactly.
        uninterpreted += [
            f"the field {name}"
            for name in columns
            if (name in ("rgb", "rgba") and header.record[name].base.kind == "f")
            or header.record[name].base in (np.int64, np.uint64)
        ]
    elif "rgb" in columns and columns["rgb"].itemsize == 4 and columns["rgb"].ndim == 1:
        channels = columns.pop("rgb").view(np.uint8).reshape(-1, 4)
        columns[COLORS] = normalize_colors(channels[:, 2::-1])
    return Content(Shape(points[is_present]), group_named_columns(columns), {}, uninterpreted)


def move(data: bytes, path: Path, motion: Motion) -> bytes:
    header = _parse_header(data)
    if any(header.record[axis].base.kind != "f" for axis in _XYZ):
        raise BrokenShape("has whole-number coordinates, which cannot hold a moved shape")
    fields = _read_fields(data, header)
    normal_steps = [(names, motion.normals) for names in find_normal_names(fields)]
    steps = [(_XYZ, motion.points), *normal_steps]
    with np.errstate(invalid="ignore"):
        changes = [(names, step(_stack_columns(fields, names))) for names, step in steps]
    if header.encoding == _ASCII:
        rows, columns = _scan_body(data, header), _locate_columns(header)
        lines = np.arange(header.point_count)
        return rows.rewritten(
            *((lines, [columns[name][0] for name in names], table) for names, table in changes)
        )
    fields = {name: values.copy() for name, values in fields.items()}
    for names, table in changes:
        for name, column in zip(names, table.T, strict=True):
            fields[name][:, 0] = column
    if header.encoding == _COMPRESSED:
        body = b"".join(values.tobytes() for values in fields.values())
        packed = _encode_lzf(body)
        return data[: header.body_offset] + struct.pack("<II", len(packed), len(body)) + packed
    body = np.hstack([values.view(np.uint8) for values in fields.values()]).tobytes()
    return data[: header.body_offset] + body + data[header.body_offset + len(body) :]


def _parse_header(data: bytes) -> _Header:
    data_line = _DATA_LINE.search(data, 0, _MAX_HEADER_BYTES)
    if not data_line:
        raise BrokenShape("has no PCD header that ends with a DATA line")
    text = data[text_start(data) : data_line.start()].decode(errors="replace").lower()
    entries = {words[0]: words[1:] for words in map(str.split, text.splitlines()) if words}
    try:
        names = entries.get("fields") or entries["columns"]
        sizes, kinds, counts = (
            entries.get(key, [default] * len(names))
            for key, default in (("size", "4"), ("type", "f"), ("count", "1"))
        )
        fields = enumerate(zip(names, kinds, sizes, counts, strict=True))
        record = np.dtype(
            [
                (
                    f"{name} {index}" if name == _PADDING else name,
                    _TYPES[kind + size],
                    (int(count),),
                )
                for index, (name, kind, size, count) in fields
            ]
        )
        height = int(entries.get("height", ["1"])[0])
        if "points" in entries:
            point_count = int(entries["points"][0])
        else:
            point_count = int(entries["width"][0]) * height
        viewpoint = list(map(float, entries.get("viewpoint", []))) or _DEFAULT_VIEWPOINT
    except (LookupError, ValueError, TypeError) as error:
        raise BrokenShape(f"has an invalid PCD header ({type(error).__name__}: {error})") from None
    encoding = data_line[1].decode().lower()
    if encoding not in (_ASCII, _BINARY, _COMPRESSED):
        raise BrokenShape(f"has an invalid PCD header: DATA {encoding}")
    if not all(axis in names and record[axis].shape == (1,) for axis in _XYZ):
        raise BrokenShape(f"has the fields {' '.join(names)}, and not x, y and z")
    if point_count <= 0:
        raise BrokenShape("holds no points")
    return _Header(record, point_count, height > 1, viewpoint, encoding, data_line.end())


def _read_fields(data: bytes, header: _Header) -> dict[str, Array]:
    """Return each stored field as a `(points, count)` array."""
    count = header.point_count
    if header.encoding == _ASCII:
        rows = _scan_body(data, header)
        lines = np.arange(count)
        return {name: rows.get_cells(lines, c) for name, c in _locate_columns(header).items()}
    if header.encoding == _BINARY:
        if count * header.record.itemsize > len(data) - header.body_offset:
            raise _make_truncation_error(header)
        table = np.frombuffer(data, header.record, count, header.body_offset)
        return {name: table[name] for name in header.names}
    # Compressed data holds one field after the other, and no padding.
    names = [name for name in header.names if not name.startswith(f"{_PADDING} ")]
    body = _decompress_body(data, header, count * sum(header.record[n].itemsize for n in names))
    fields, offset = {}, 0
    for name in names:
        fields[name] = np.frombuffer(body, header.record[name], count, offset)
        offset += fields[name].nbytes
    return fields


def _locate_columns(header: _Header) -> dict[str, list[int]]:
    """Return the columns of each field in a text body."""
    columns, start = {}, 0
    for name in header.names:
        columns[name] = list(range(start, start + header.record[name].shape[0]))
        start += len(columns[name])
    return columns


def _scan_body(data: bytes, header: _Header) -> Rows:
    rows = scan(data, header.body_offset)
    if len(rows) < header.point_count:
        raise _make_truncation_error(header)
    if len(rows) > header.point_count:
        raise rows.error(header.point_count, "more lines than the header declares")
    width = sum(header.record[name].shape[0] for name in header.names)
    if (is_uneven := rows.widths != width).any():
        raise rows.error(int(is_uneven.argmax()), f"not the {width} values of the header")
    return rows


def _decompress_body(data: bytes, header: _Header, expected_size: int) -> Array:
    start = header.body_offset + 8
    if len(data) < start:
        raise _make_truncation_error(header)
    packed_size, size = struct.unpack_from("<II", data, header.body_offset)
    if packed_size > len(data) - start or size < expected_size:
        raise _make_truncation_error(header)
    if size != expected_size or size > min(_LZF_MAX_RATIO * packed_size, MAX_BYTES):
        raise BrokenShape(f"declares {size:,} uncompressed bytes, which do not fit its header")
    body = np.empty(size, np.uint8)
    if not _decode_lzf(np.frombuffer(data, np.uint8, packed_size, start), body):
        raise BrokenShape("has damaged compressed data")
    return body


def _stack_columns(fields: dict[str, Array], names: list[str]) -> Array:
    return np.stack([fields[name][:, 0] for name in names], axis=1)


def _find_present(points: Array) -> Array:
    return ~np.isnan(points).any(axis=1)


def _make_truncation_error(header: _Header) -> BrokenShape:
    return BrokenShape(f"is truncated: it ends before its {header.point_count:,} points do")


def _encode_lzf(body: bytes) -> bytes:
    """Write literal runs only: valid LZF, 3% larger than `body`."""
    starts = range(0, len(body), _LZF_MAX_LITERAL)
    runs = (body[start : start + _LZF_MAX_LITERAL] for start in starts)
    return b"".join(bytes([len(run) - 1]) + run for run in runs)


@exact_kernel
def _decode_lzf(packed: Array, body: Array) -> bool:
    """Fill `body`; return whether `packed` is valid and has exactly that size."""
    source = target = np.int64(0)
    while source < len(packed):
        control = np.int64(packed[source])
        source += 1
        if control < _LZF_MAX_LITERAL:
            length = control + 1
            if source + length > len(packed) or target + length > len(body):
                return False
            for index in range(length):
                body[target + index] = packed[source + index]
            source += length
        else:
            length = (control >> 5) + 2
            is_long = length == 9
            if source + is_long >= len(packed):
                return False
            length += is_long * np.int64(packed[source])
            distance = ((control & 31) << 8) + np.int64(packed[source + is_long]) + 1
            source += 1 + is_long
            if distance > target or target + length > len(body):
                return False
            for index in range(target, target + length):
                body[index] = body[index - distance]
        target += length
    return bool(target == len(body))
