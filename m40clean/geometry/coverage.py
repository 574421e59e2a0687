"""Prove that every point of some triangles lies within a tolerance of a mesh, in float64.

Each mesh triangle has a convex hull of eight planes at the tolerance. A query triangle is covered
if nothing remains of it after those hulls are subtracted. No point is sampled, so the proof holds
for any two triangulations, and for segments and points given as degenerate triangles.
"""

from typing import NamedTuple

import numpy as np

from m40clean.geometry.closest import MAX_DEPTH, build_hierarchy
from m40clean.ops.jit import Array, exact_kernel, f32

_PLANE_COUNT = 8
# The subtracted hull is wider than the one that selects it, so each subtraction makes progress.
_MARGIN = 1.25
_MAX_POLYGON_SIZE, _MAX_PENDING = 48, 2048
_MAX_PIECES_PER_TRIANGLE = 400
_FLOAT32_SLACK = 1e-6


class TriangleIndex(NamedTuple):
    corners: Array
    """`(m, 3, 3)` float64 triangles, in the order of the leaves."""
    boxes: Array
    links: Array
    """The nodes, as in `closest.Tree`."""


def build_triangle_index(triangles: Array) -> TriangleIndex:
    """Index `(m, 3, 3)` float64 triangles of about unit radius."""
    order, boxes, links = build_hierarchy(triangles.reshape(-1, 9).astype(f32))
    return TriangleIndex(triangles.take(order, axis=0), boxes, links)


def find_uncovered_point(index: TriangleIndex, triangles: Array, tolerance: float) -> Array | None:
    """Find a point of `triangles` that cannot be proved to lie near the indexed mesh.

    Args:
        index: The mesh.
        triangles: (K, 3, 3) float64 query triangles.
        tolerance: Points within this distance always pass. None passes beyond 2.2 times as far.

    Returns:
        A (3,) point, or None if all of `triangles` is covered.
    """
    witness = np.empty(3)
    is_covered = _subtract_hulls(*index, np.ascontiguousarray(triangles), tolerance, witness)
    return None if is_covered else witness


@exact_kernel
def _subtract_hulls(
    corners: Array, boxes: Array, links: Array, triangles: Array, tolerance: float, centroid: Array
) -> bool:
    """Return whether `triangles` are covered; if not, `centroid` is that of a remaining piece."""
    pending = np.empty((_MAX_PENDING, _MAX_POLYGON_SIZE, 3))
    sizes = np.empty(_MAX_PENDING, np.int64)
    polygon, inner = np.empty((_MAX_POLYGON_SIZE, 3)), np.empty((_MAX_POLYGON_SIZE, 3))
    planes, stack = np.empty((_PLANE_COUNT, 4)), np.empty(MAX_DEPTH + 2, np.int64)
    budget = _MAX_PIECES_PER_TRIANGLE * (len(triangles) + len(corners))
    for triangle in range(len(triangles)):
        for corner in range(3):
            for axis in range(3):
                pending[0, corner, axis] = triangles[triangle, corner, axis]
        sizes[0], pending_count = 3, 1
        while pending_count:
            pending_count, budget = pending_count - 1, budget - 1
            size = sizes[pending_count]
            for axis in range(3):
                total = 0.0
                for corner in range(size):
                    polygon[corner, axis] = pending[pending_count, corner, axis]
                    total += polygon[corner, axis]
                centroid[axis] = total / size
            if (
                budget < 0
                or pending_count + _PLANE_COUNT > _MAX_PENDING
                or not _find_hull(corners, boxes, links, centroid, tolerance, stack, planes)
            ):
                return False
            for plane in range(_PLANE_COUNT):
                offset = planes[plane, 3] + _MARGIN * tolerance
                outer = pending[pending_count]
                outer_size = _clip(polygon, size, planes[plane], offset, 1.0, outer)
                if outer_size:
                    size = _clip(polygon, size, planes[plane], offset, -1.0, inner)
                    if min(size, outer_size) < 0:
                        return False
                    polygon, inner = inner, polygon
                    sizes[pending_count] = outer_size
                    pending_count += 1
    return True


@exact_kernel
def _find_hull(
    corners: Array,
    boxes: Array,
    links: Array,
    point: Array,
    tolerance: float,
    stack: Array,
    planes: Array,
) -> bool:
    """Fill `planes` for a triangle whose hull holds `point`; return whether there is one."""
    stack[0], depth = 0, 1
    while depth:
        depth -= 1
        node, is_inside = stack[depth], True
        for axis in range(3):
            padding = tolerance + _FLOAT32_SLACK * (1 + abs(point[axis]))
            is_inside &= boxes[node, axis] - padding <= point[axis]
            is_inside &= point[axis] <= boxes[node, 3 + axis] + padding
        if not is_inside:
            continue
        first, count = links[node, 0], links[node, 1]
        if not count:
            stack[depth], stack[depth + 1] = first, first + 1
            depth += 2
        for triangle in range(first, first + count):
            _fill_planes(corners[triangle], planes)
            excess = -np.inf
            for plane in range(_PLANE_COUNT):
                excess = max(excess, _dot(planes[plane], point) - planes[plane, 3])
            if excess <= tolerance:
                return True
    return False


@exact_kernel
def _fill_planes(triangle: Array, planes: Array) -> None:
    """Fill `(8, 4)` unit normals and offsets: an oriented box, and the two shorter edges."""
    start, length = 0, 0.0
    for corner in range(3):
        squared = 0.0
        for axis in range(3):
            squared += (triangle[(corner + 1) % 3, axis] - triangle[corner, axis]) ** 2
        if squared > length**2:
            start, length = corner, np.sqrt(squared)
    a, b, c = triangle[start], triangle[(start + 1) % 3], triangle[(start + 2) % 3]
    along, across, normal = planes[3], planes[1], planes[6]
    smallest = 0
    for axis in range(3):
        along[axis] = (b[axis] - a[axis]) / length if length else 1.0 * (axis == 0)
        across[axis] = a[axis] - c[axis]
        smallest = axis if abs(along[axis]) < abs(along[smallest]) else smallest
    position = -_dot(along, across)
    _cross(along, across, normal)
    height = np.sqrt(_dot(normal, normal))
    if height <= 1e-14 * length or not length:
        # Any direction across a segment serves as its normal.
        for axis in range(3):
            normal[axis] = axis == smallest
    _cross(normal, along, across)
    scale = 1 / np.sqrt(_dot(across, across))
    for axis in range(3):
        across[axis] *= scale
    _cross(along, across, normal)
    for plane, run, sign in ((0, position, -1.0), (2, length - position, 1.0)):
        edge = np.hypot(run, height)
        for axis in range(3):
            outward = sign * height * along[axis] - run * across[axis]
            planes[plane, axis] = outward / edge if edge else -across[axis]
    for axis in range(3):
        planes[4, axis], planes[5, axis] = -along[axis], -across[axis]
        planes[7, axis] = -normal[axis]
    for plane in range(_PLANE_COUNT):
        direction = planes[plane]
        planes[plane, 3] = max(_dot(direction, a), _dot(direction, b), _dot(direction, c))


@exact_kernel
def _clip(
    polygon: Array, size: int, normal: Array, offset: float, side: float, clipped: Array
) -> int:
    """Keep the part of a convex polygon on one `side` of a plane; return its size, or -1."""
    count, previous = 0, size - 1
    previous_height = side * (_dot(normal, polygon[previous]) - offset)
    for corner in range(size):
        if count + 2 > len(clipped):
            return -1
        height = side * (_dot(normal, polygon[corner]) - offset)
        if (height > 0) != (previous_height > 0):
            share = previous_height / (previous_height - height)
            for axis in range(3):
                origin = polygon[previous, axis]
                clipped[count, axis] = origin + share * (polygon[corner, axis] - origin)
            count += 1
        if height > 0:
            for axis in range(3):
                clipped[count, axis] = polygon[corner, axis]
            count += 1
        previous, previous_height = corner, height
    return count


@exact_kernel
def _dot(a: Array, b: Array) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@exact_kernel
def _cross(a: Array, b: Array, product: Array) -> None:
    product[0] = a[1] * b[2] - a[2] * b[1]
    product[1] = a[2] * b[0] - a[0] * b[2]
    product[2] = a[0] * b[1] - a[1] * b[0]
