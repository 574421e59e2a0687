"""Faces of any size to triangles."""

import numpy as np

from m40clean.content import Content, Fields
from m40clean.errors import BrokenShape
from m40clean.ops.jit import Array, exact_kernel
from m40clean.shapes import Shape

MAX_CORNERS = 20_000


def mesh_of(points: Array, indices: Array, starts: Array, sizes: Array) -> Shape:
    """Face `i` has the `sizes[i]` corners from `indices[starts[i]]` on. No faces make a cloud."""
    if not len(starts):
        return Shape(points)
    if sizes.max() > MAX_CORNERS:
        raise BrokenShape(f"a face has more than the limit of {MAX_CORNERS:,} corners")
    starts, sizes = np.ascontiguousarray(starts, np.int64), np.ascontiguousarray(sizes, np.int64)
    indices = np.asarray(indices, np.float64)
    faces = np.empty((int(np.maximum(sizes - 2, 0).sum()), 3), np.int32)
    bad = _fans(indices, starts, sizes, len(points), faces)
    if bad >= 0:
        raise BrokenShape(f"face {bad + 1} names a vertex outside the {len(points)} that it has")
    shape = Shape(points, faces)
    if sizes.max() > 3:
        _clip_concave(np.ascontiguousarray(points, np.float64), sizes, faces)
    return shape


def list_corner_positions(starts: Array, sizes: Array) -> Array:
    """Return the concatenation of `range(start, start + size)` for each polygon."""
    sizes = sizes.astype(np.int64)
    return np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)


def build_polygon_content(
    points: Array,
    corners: Array,
    sizes: Array,
    vertex_fields: Fields,
    face_fields: Fields,
    corner_fields: Fields,
) -> Content:
    """Triangulate polygons, with all their values stored per point.

    Args:
        points: (N, 3) vertices.
        corners: (C,) vertex indices, polygon after polygon.
        sizes: (F,) the number of corners of each polygon.
        vertex_fields: (N, ...) values.
        face_fields: (F, ...) values.
        corner_fields: (C, ...) values.

    Returns:
        The content. With values per face or corner, each corner is a point of its own.
    """
    corners, sizes = corners.astype(np.int64), sizes.astype(np.int64)
    starts = np.cumsum(sizes) - sizes
    uninterpreted = ["lines"] if (sizes < 3).any() else []
    if not face_fields and not corner_fields:
        return Content(mesh_of(points, corners, starts, sizes), vertex_fields, {}, uninterpreted)
    loose_vertices = np.setdiff1d(np.arange(len(points)), corners)
    vertex_indices = np.concatenate([corners, loose_vertices])
    fields = {name: values[vertex_indices] for name, values in vertex_fields.items()}
    repeated = {name: values.repeat(sizes, axis=0) for name, values in face_fields.items()}
    for name, values in (repeated | corner_fields).items():
        padding = np.zeros((len(loose_vertices), *values.shape[1:]), values.dtype)
        fields[f"face {name}" if name in fields else name] = np.concatenate([values, padding])
    shape = mesh_of(points[vertex_indices], np.arange(len(corners)), starts, sizes)
    return Content(shape, fields, {}, uninterpreted)


@exact_kernel
def _fans(indices: Array, starts: Array, sizes: Array, vertices: int, faces: Array) -> int:
    """Fill `faces` with a fan per polygon; return the first polygon with a bad index, or -1."""
    done = 0
    for polygon in range(len(starts)):
        first = starts[polygon]
        for corner in range(sizes[polygon]):
            index = indices[first + corner]
            if not (0 <= index < vertices and index == np.floor(index)):
                return polygon
            if corner >= 2:
                faces[done, 0], faces[done, 1] = indices[first], indices[first + corner - 1]
                faces[done, 2] = index
                done += 1
    return -1


@exact_kernel
def _clip_concave(points: Array, sizes: Array, faces: Array) -> None:
    """Where a fan folds over, and so covers more than its polygon, clip ears in its place."""
    ring = np.empty(MAX_CORNERS, np.int32)
    done = 0
    for size in sizes:
        fan = faces[done : done + max(size - 2, 0)]
        done += len(fan)
        # Work in the coordinate plane in which the polygon is largest.
        axis, area = 0, 0.0
        for candidate in range(3 if size > 3 else 0):
            total = 0.0
            for t in range(len(fan)):
                total += _turn(points, candidate, fan[t, 0], fan[t, 1], fan[t, 2])
            if abs(total) > abs(area):
                axis, area = candidate, total
        folded = False
        for t in range(len(fan)):
            folded |= area * _turn(points, axis, fan[t, 0], fan[t, 1], fan[t, 2]) < 0
            ring[0], ring[t + 1], ring[t + 2] = fan[t, 0], fan[t, 1], fan[t, 2]
        tip = 0
        for t in range(len(fan) if folded else 0):
            left = size - t
            for _ in range(left):
                if _is_ear(points, axis, area, ring[:left], tip):
                    break
                tip = (tip + 1) % left
            fan[t, 0], fan[t, 1] = ring[(tip - 1) % left], ring[tip]
            fan[t, 2] = ring[(tip + 1) % left]
            for j in range(tip, left - 1):
                ring[j] = ring[j + 1]
            tip %= left - 1


@exact_kernel
def _is_ear(points: Array, axis: int, area: float, ring: Array, tip: int) -> bool:
    a, b, c = ring[(tip - 1) % len(ring)], ring[tip], ring[(tip + 1) % len(ring)]
    if area * _turn(points, axis, a, b, c) < 0:
        return False
    for other in ring:
        if (
            area * _turn(points, axis, a, b, other) > 0
            and area * _turn(points, axis, b, c, other) > 0
            and area * _turn(points, axis, c, a, other) >= 0
        ):
            return False
    return True


@exact_kernel
def _turn(points: Array, axis: int, a: int, b: int, c: int) -> float:
    """Twice the signed area of a triangle, seen along an axis."""
    u, v = (axis + 1) % 3, (axis + 2) % 3
    return (points[b, u] - points[a, u]) * (points[c, v] - points[a, v]) - (
        points[b, v] - points[a, v]
    ) * (points[c, u] - points[a, u])
