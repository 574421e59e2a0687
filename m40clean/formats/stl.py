"""STL, as text or binary. The length tells them apart, since both may begin with `solid`."""

from pathlib import Path

import numpy as np

from m40clean.content import Content
from m40clean.errors import BrokenShape
from m40clean.formats.text import Rows, scan, word
from m40clean.ops.jit import Array
from m40clean.shapes import Motion, Shape

_HEADER = 84
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
_XYZ = [1, 2, 3]


def read(data: bytes, path: Path) -> Shape:
    facets = _binary(data)
    if facets is not None:
        points = facets["corners"].reshape(-1, 3)
    else:
        rows, vertices = _text(data)
        points = rows.numbers(vertices, _XYZ, "a vertex")
    return Shape(points, np.arange(len(points), dtype=np.int32).reshape(-1, 3))


def read_content(data: bytes, path: Path) -> Content:
    """Facet normals follow from the corners, and the header is a comment."""
    shape, facets = read(data, path), _binary(data)
    if facets is None:
        has_parts = (_text(data)[0].words == word("solid")).sum() > 1
        return Content(shape, uninterpreted=["several solids"] if has_parts else [])
    has_color = b"COLOR=" in data[:_HEADER] or b"MATERIAL=" in data[:_HEADER]
    uninterpreted = ["a color in the header"] if has_color else []
    if data[_HEADER + facets.nbytes :].strip(b"\0\t\r\n "):
        uninterpreted.append("trailing bytes")
    fields = {"stl": facets["attribute"].repeat(3)} if facets["attribute"].any() else {}
    return Content(shape, fields, {}, uninterpreted)


def move(data: bytes, path: Path, motion: Motion) -> bytes:
    facets = _binary(data)
    if facets is not None:
        facets = facets.copy()
        facets["normal"] = motion.normals(facets["normal"])
        facets["corners"] = motion.points(facets["corners"])
        return data[:_HEADER] + facets.tobytes() + data[_HEADER + facets.nbytes :]
    rows, vertices = _text(data)
    headings = np.flatnonzero((rows.words == word("facet")) & (rows.widths == 5))
    normals = rows.get_cells(headings, [2, 3, 4])
    return rows.rewritten(
        (vertices, _XYZ, motion.points(rows.numbers(vertices, _XYZ, "a vertex"))),
        (headings, [2, 3, 4], motion.normals(normals)),
    )


def _binary(data: bytes) -> Array | None:
    count = int.from_bytes(data[_HEADER - 4 : _HEADER], "little")
    held = (len(data) - _HEADER) // _FACET.itemsize
    if count == held:
        return np.frombuffer(data, _FACET, count, _HEADER)
    if b"\0" in data[:1024]:
        raise BrokenShape(
            f"is truncated or not UTF-8 text: as a binary STL it declares {count:,} triangles "
            f"and holds {max(held, 0):,}"
        )
    return None


def _text(data: bytes) -> tuple[Rows, Array]:
    rows = scan(data)
    vertices = np.flatnonzero(rows.words == word("vertex"))
    if not len(vertices):
        raise BrokenShape("holds no STL triangles")
    if word("endsolid") not in rows.words[vertices[-1] :] and rows.words[-1] != word("end"):
        raise BrokenShape("is truncated: it has no 'endsolid' line")
    if len(vertices) % 3 or (vertices[2::3] - vertices[::3] != 2).any():
        raise BrokenShape("has a facet that is not a triangle")
    return rows, vertices
