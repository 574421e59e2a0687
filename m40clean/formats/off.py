"""OFF, with its colour and normal variants, and ModelNet's headers such as `OFF490 518 0`."""

import re
from pathlib import Path

import numpy as np

from m40clean.content import COLORS, NORMALS, Content, Fields, normalize_colors
from m40clean.errors import BrokenShape
from m40clean.formats.polygons import build_polygon_content, list_corner_positions, mesh_of
from m40clean.formats.text import Rows, scan, text_start
from m40clean.ops.jit import Array
from m40clean.shapes import Motion, Shape

_KEYWORD = re.compile(rb"(?:\s|#[^\r\n]*+)*+(?:ST)?C?(N?)C?OFF", re.IGNORECASE)


def read(data: bytes, path: Path) -> Shape:
    rows, vertices, faces, _ = _sections(data)
    points = rows.numbers(vertices, [0, 1, 2], "a vertex")
    return mesh_of(points, *counted_lists(rows, faces, 0))


def read_content(data: bytes, path: Path) -> Content:
    rows, vertices, faces, has_normals = _sections(data)
    _, starts, sizes = counted_lists(rows, faces, 0)
    vertex_fields = _read_colors(rows, vertices, 6 if has_normals else 3)
    if has_normals:
        vertex_fields[NORMALS] = rows.get_cells(vertices, [3, 4, 5])
    face_fields = _read_colors(rows, faces, sizes.astype(np.int64) + 1)
    points = rows.numbers(vertices, [0, 1, 2], "a vertex")
    corners = rows.values[list_corner_positions(starts, sizes)]
    content = build_polygon_content(points, corners, sizes, vertex_fields, face_fields, {})
    if len(rows) > 1 + len(vertices) + len(faces):
        content.uninterpreted.append("edges")
    extra_fields = (values for name, values in content.fields.items() if name != NORMALS)
    if any(np.isnan(values).any() for values in extra_fields):
        content.uninterpreted.append("irregular columns")
    return content


def move(data: bytes, path: Path, motion: Motion) -> bytes:
    rows, vertices, _, has_normals = _sections(data)
    changes = [(vertices, [0, 1, 2], motion.points(rows.numbers(vertices, [0, 1, 2], "a vertex")))]
    if has_normals:
        changes.append((vertices, [3, 4, 5], motion.normals(rows.get_cells(vertices, [3, 4, 5]))))
    return rows.rewritten(*changes)


def _read_colors(rows: Rows, lines: Array, first_columns: Array | int) -> Fields:
    """Return the cells after the geometry: colors, and perhaps texture coordinates."""
    counts = rows.widths[lines] - first_columns
    if counts.max(initial=0) <= 0:
        return {}
    if counts.min() < counts.max():
        return {COLORS: np.full((len(lines), 1), np.nan)}
    positions = list_corner_positions(rows.starts[lines] + first_columns, counts)
    table = rows.values[positions].reshape(len(lines), -1)
    return {COLORS: normalize_colors(table)} if counts[0] in (3, 4) else {"values": table}


def counted_lists(rows: Rows, faces: Array, column: int) -> tuple[Array, Array, Array]:
    """The indices, starts and sizes of faces that are written as a count and then its corners."""
    sizes = rows.numbers(faces, [column], "a face")[:, 0]
    wrong = (sizes + column >= rows.widths[faces]) | (sizes != np.floor(sizes)) | (sizes < 0)
    if wrong.any():
        raise rows.error(faces[wrong.argmax()], "a face has fewer corners than it declares")
    return rows.values, rows.starts[faces] + column + 1, sizes


def _sections(data: bytes) -> tuple[Rows, Array, Array, bool]:
    keyword = _KEYWORD.match(data, text_start(data))
    rows = scan(data, keyword.end() if keyword else 0)
    if not len(rows):
        raise BrokenShape("is truncated: it has no counts")
    if rows.words[0]:
        raise rows.error(0, "not the header of a text OFF file")
    counts = rows.numbers(np.arange(1), list(range(min(max(rows.widths[0], 2), 3))), "the header")
    if (counts < 0).any() or (counts % 1).any():
        raise rows.error(0, "not the counts of an OFF file")
    vertices, faces, *edges = map(int, counts[0].tolist())
    lines = len(rows) - 1
    if not vertices + faces <= lines <= vertices + faces + sum(edges):
        cause = "is truncated" if lines < vertices + faces else "has the wrong counts"
        raise BrokenShape(
            f"{cause}: it declares {vertices:,} vertices and {faces:,} faces, "
            f"but holds {lines:,} lines of them"
        )
    numbers = np.arange(1, 1 + vertices + faces)
    return rows, numbers[:vertices], numbers[vertices:], bool(keyword and keyword.group(1))
