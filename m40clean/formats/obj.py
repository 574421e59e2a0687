"""Wavefront OBJ. All its objects, groups and materials make one shape."""

import os
import re
from itertools import islice
from pathlib import Path

import numpy as np

from m40clean.content import (
    COLORS,
    NORMALS,
    PART_NAMES,
    TEXTURE_COORDINATES,
    Content,
    Fields,
    normalize_colors,
)
from m40clean.errors import BrokenShape
from m40clean.formats import file_bytes
from m40clean.formats.polygons import build_polygon_content, list_corner_positions, mesh_of
from m40clean.formats.references import resolve_reference
from m40clean.formats.text import Rows, scan, word
from m40clean.shapes import Array, Motion, Shape, hash_parts

_XYZ = [1, 2, 3]
_STATEMENTS = ("v", "vt", "vn", "f", "o", "g", "s", "usemtl", "mtllib")
_LIBRARY = re.compile(rb"(?im)^(?:\xef\xbb\xbf)?[ \t]*mtllib[ \t]+([^\r\n\0]+)")
_TEXTURE = re.compile(rb"(?im)^[ \t]*(?:map_\w+|bump|disp|decal|norm|refl)[ \t]+([^\r\n\0]+)")


def read(data: bytes, path: Path) -> Shape:
    rows = _scan(data)
    vertices, faces = _find_rows(rows, "v"), _find_rows(rows, "f")
    if not len(vertices):
        raise BrokenShape("holds no vertices ('v' lines)")
    points = rows.numbers(vertices, _XYZ, "a vertex")
    sizes = rows.widths[faces] - 1
    if len(faces) and sizes[-1] < 3 and faces[-1] == len(rows) - 1:
        raise rows.error(faces[-1], "the file is truncated in a face")
    indices = rows.values[list_corner_positions(rows.starts[faces] + 1, sizes)]
    corners = _resolve_indices(indices, faces, sizes, vertices)
    return mesh_of(points, corners, np.cumsum(sizes) - sizes, sizes)


def read_content(data: bytes, path: Path) -> Content:
    rows = _scan(data)
    vertices, faces = _find_rows(rows, "v"), _find_rows(rows, "f")
    sizes = rows.widths[faces] - 1
    uninterpreted = []
    if not np.isin(rows.words, list(map(word, _STATEMENTS))).all() or b"#MRGB" in data:
        uninterpreted.append("lines, curves or other statements")
    vertex_fields: Fields = {}
    if (extra_cells := _read_numbers(rows, vertices, 4)) is None:
        uninterpreted.append("irregular columns")
    elif extra_cells.size:
        vertex_fields[COLORS] = normalize_colors(extra_cells)
    corner_fields: Fields = {}
    for position, statement, name in ((1, "vt", TEXTURE_COORDINATES), (2, "vn", NORMALS)):
        if not len(entries := _find_rows(rows, statement)):
            continue
        if (table := _read_numbers(rows, entries, 1)) is None or not table.size:
            uninterpreted.append(name)
        elif not len(faces) and len(entries) == len(vertices):
            vertex_fields[name] = table
        elif (indices := _read_corner_indices(rows, position, entries)) is not None:
            corner_fields[name] = table[indices]
        else:
            uninterpreted.append(name)
    indices = rows.values[list_corner_positions(rows.starts[faces] + 1, sizes)]
    content = build_polygon_content(
        rows.numbers(vertices, _XYZ, "a vertex"),
        _resolve_indices(indices, faces, sizes, vertices),
        sizes,
        vertex_fields,
        _read_face_states(rows, faces, has_materials=bool(companions(data, path))),
        corner_fields,
    )
    content.uninterpreted.extend(uninterpreted)
    return content


def move(data: bytes, path: Path, motion: Motion) -> bytes:
    rows = _scan(data)
    vertices, normals = _find_rows(rows, "v"), _find_rows(rows, "vn")
    return rows.rewritten(
        (vertices, _XYZ, motion.points(rows.numbers(vertices, _XYZ, "a vertex"))),
        (normals, _XYZ, motion.normals(rows.get_cells(normals, _XYZ))),
    )


def companions(data: bytes, path: Path) -> list[Path]:
    """The material libraries, and their textures."""
    libraries = []
    for line in _LIBRARY.findall(data) if b"mtllib" in data.lower() else []:
        # A line names one library whose name has spaces, or several.
        names = [line] if resolve_reference(line, path.parent) else line.split()
        libraries += [resolve_reference(name, path.parent) for name in names]
    paths = list(filter(None, libraries))
    for library in [path for path in paths if os.access(path, os.R_OK)]:
        for line in _TEXTURE.findall(file_bytes(library)):
            # Options come first, so the name is the longest tail of the line that is a file.
            tails = (line[match.start() :] for match in re.finditer(rb"\S+", line))
            textures = (resolve_reference(tail, library.parent) for tail in tails)
            paths += islice(filter(None, textures), 1)
    return list(dict.fromkeys(paths))


def _find_rows(rows: Rows, statement: str) -> Array:
    return np.flatnonzero(rows.words == word(statement))


def _read_numbers(rows: Rows, lines: Array, first_column: int) -> Array | None:
    """Return the `(lines, k)` cells from a column on; None if they are no table of numbers."""
    width = int(rows.widths[lines[0]])
    if (rows.widths[lines] != width).any():
        return None
    table = rows.get_cells(lines, list(range(first_column, width)))
    return None if np.isnan(table).any() else table


def _resolve_indices(indices: Array, faces: Array, sizes: Array, entries: Array) -> Array:
    """An index counts from 1 or, if negative, back from the last of `entries` before its face."""
    if (indices < 0).any():
        indices = indices + (indices < 0) * np.repeat(np.searchsorted(entries, faces) + 1, sizes)
    return indices - 1


def _read_corner_indices(rows: Rows, position: int, entries: Array) -> Array | None:
    """Return the index at `position` of each `v/vt/vn` corner, or None unless all have one."""
    faces = _find_rows(rows, "f")
    sizes = rows.widths[faces] - 1
    split_rows = scan(rows.data.replace(b"//", b"/0/"), separators=b"/")
    split_faces = _find_rows(split_rows, "f")
    token_counts = split_rows.widths[split_faces] - 1
    arity = int(token_counts.sum() // max(sizes.sum(), 1))
    if arity <= position or not np.array_equal(token_counts, arity * sizes):
        return None
    positions = list_corner_positions(split_rows.starts[split_faces] + 1, token_counts)
    indices = _resolve_indices(split_rows.values[positions[position::arity]], faces, sizes, entries)
    return indices.astype(np.int64) if ((indices >= 0) & (indices < len(entries))).all() else None


def _read_face_states(rows: Rows, faces: Array, has_materials: bool) -> Fields:
    """Return each face's material, object, group and smoothing group, where they tell any apart."""
    fields: Fields = {}
    for statement, name in (
        ("usemtl", "material names"),
        ("o", PART_NAMES),
        ("g", "group names"),
        ("s", "smoothing groups"),
    ):
        changes = _find_rows(rows, statement)
        values = [b"", *(b" ".join(rows.line(row).split()[1:]) for row in changes.tolist())]
        # Hashes keep the memory of long names independent of the number of corners.
        hashes = np.array([hash_parts(value) for value in values], np.uint64)
        states = hashes[np.searchsorted(changes, faces)]
        if len(np.unique(states)) > 1 or (statement == "usemtl" and has_materials and len(faces)):
            fields[name] = states
    return fields


def _scan(data: bytes) -> Rows:
    if b"\\" in data:
        data = re.sub(rb"(?<=[\d \t])\\\r?\n(?=[ \t]*[-+.\d])", b" ", data)
    return scan(data, slashes=True)
