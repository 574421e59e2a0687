"""The exact closest point on a triangle mesh, through a tree of boxes."""

from typing import NamedTuple

import numpy as np

from m40clean.geometry.mesh import Mesh
from m40clean.ops.jit import Array, exact_kernel, f32, inline_kernel, kernel

type Vector = tuple[float, float, float]

_LEAF = 4
MAX_DEPTH = 96
_CELLS, _CELLS_PER_RADIUS = 32, 8


class Tree(NamedTuple):
    corners: Array
    """`(m, 9)` float32 triangles, in the order of the leaves."""
    boxes: Array
    """`(nodes, 6)` float32: the low corner, then the high one."""
    links: Array
    """`(nodes, 2)`: a leaf's first triangle and their count, or the first child and 0."""
    hints: Array
    """For each cell of a grid, a triangle that was near a point in it. They change no result."""


def tree_of(mesh: Mesh) -> Tree:
    # A face without area is no part of the surface.
    faces = mesh.faces[np.diff(mesh.areas, prepend=0) > 0]
    corners = mesh.points.astype(f32).take(faces.ravel(), axis=0).reshape(-1, 9)
    order, boxes, links = build_hierarchy(corners)
    return Tree(corners.take(order, axis=0), boxes, links, np.zeros(_CELLS**3, np.uint32))


def build_hierarchy(corners: Array) -> tuple[Array, Array, Array]:
    """Return the leaf order of `(m, 9)` float32 triangles, and a `Tree`'s boxes and links."""
    count = len(corners)
    boxes, links = np.empty((2 * count, 6), f32), np.empty((2 * count, 2), np.int32)
    order = np.arange(count, dtype=np.int32)
    node_count = _build(corners, order, boxes, links)
    return order, boxes[:node_count].copy(), links[:node_count].copy()


@exact_kernel
def _build(corners: Array, order: Array, boxes: Array, links: Array) -> int:
    """Split the triangles' centres at the middle of their longest side; return the node count."""
    bounds = np.empty((len(corners), 6), f32)
    for t in range(len(corners)):
        for k in range(3):
            bounds[t, k] = min(corners[t, k], corners[t, 3 + k], corners[t, 6 + k])
            bounds[t, 3 + k] = max(corners[t, k], corners[t, 3 + k], corners[t, 6 + k])
    depths = np.zeros(len(links), np.uint8)
    links[0, 0], links[0, 1] = 0, len(corners)
    node, nodes = 0, 1
    while node < nodes:
        first, count = links[node, 0], links[node, 1]
        if count > _LEAF:
            axis, widest, middle = 0, f32(-1), f32(0)
            for k in range(3):
                low, high = f32(np.inf), f32(-np.inf)
                for i in range(first, first + count, 1 + count // 32):
                    centre = bounds[order[i], k] + bounds[order[i], 3 + k]
                    low, high = min(low, centre), max(high, centre)
                if high - low > widest:
                    axis, widest, middle = k, high - low, (low + high) / f32(2)
            split = first
            for i in range(first, first + count):
                t = order[i]
                order[i], order[split] = order[split], t
                split += bounds[t, axis] + bounds[t, 3 + axis] < middle
            if not first < split < first + count or depths[node] > MAX_DEPTH - 34:
                split = first + count // 2
            links[nodes, 0], links[nodes, 1] = first, split - first
            links[nodes + 1, 0], links[nodes + 1, 1] = split, first + count - split
            depths[nodes] = depths[nodes + 1] = depths[node] + 1
            links[node, 0], links[node, 1] = nodes, 0
            nodes += 2
        node += 1
    for node in range(nodes - 1, -1, -1):
        first, count = links[node, 0], links[node, 1]
        for k in range(3):
            low, high = f32(np.inf), f32(-np.inf)
            for i in range(first, first + (count or 2)):
                low = min(low, bounds[order[i], k] if count else boxes[i, k])
                high = max(high, bounds[order[i], 3 + k] if count else boxes[i, 3 + k])
            boxes[node, k], boxes[node, 3 + k] = low, high
    return nodes


def closest_offsets(tree: Tree, points: Array, limit: float) -> Array:
    """For `(n, 3)` points, `(n, 4)`: the offset to the surface, and its length.

    A point further away than `limit` gets no offset and an infinite length.
    """
    return _search(tree, points, limit, np.zeros(0))


def find_largest_distances(
    tree: Tree, points: Array, count: int, limit: float, floor: float = 0.0
) -> Array:
    """Return the `(count,)` largest distances of `(n, 3)` points, ascending and at least `floor`.

    A distance past `limit` is infinite, and the search ends once all are.
    """
    largest = np.full(count, floor)
    _search(tree, points, limit, largest)
    return largest


@exact_kernel
def _search(tree: Tree, points: Array, limit: float, largest: Array) -> Array:
    """If `largest` has room, it keeps the largest distances in order, and only those are exact.

    Most points are then settled by the first triangle that is nearer than any of those.
    """
    corners, boxes, links, hints = tree
    found = np.zeros((len(points), 4))
    stack, gaps = np.empty(MAX_DEPTH + 2, np.uint32), np.empty(MAX_DEPTH + 2, f32)
    for i in range(len(points)):
        point = (points[i, 0], points[i, 1], points[i, 2])
        best, found[i, 3] = limit * limit, np.inf
        # Nothing is nearer than rounding.
        enough = max(largest[0] ** 2 if len(largest) else 0.0, 1e-12)
        cell = 0
        for k in range(3):
            cell = cell * _CELLS + (int(point[k] * _CELLS_PER_RADIUS + 1024) & (_CELLS - 1))
        # The margins leave ties to the tree, so that earlier calls cannot sway them.
        offset = _to_triangle(corners, hints[cell], point, best)
        if enough > 1e-12 and _dot(offset, offset) < 0.98 * min(enough, best):
            continue
        best = min(best, 1.02 * max(_dot(offset, offset), enough) + 1e-11)
        stack[0], gaps[0], waiting = 0, 0, 1
        while waiting and best > enough:
            waiting -= 1
            if gaps[waiting] >= best:
                continue
            first, count = links[stack[waiting], 0], links[stack[waiting], 1]
            for t in range(first, first + count):
                offset = _to_triangle(corners, np.uint32(t), point, best)
                if _dot(offset, offset) < best:
                    best, hints[cell] = _dot(offset, offset), t
                    found[i, 0], found[i, 1], found[i, 2] = offset
                    found[i, 3] = np.sqrt(best)
            if count == 0:
                left = _to_box(boxes, np.uint32(first), point)
                right = _to_box(boxes, np.uint32(first + 1), point)
                stack[waiting], gaps[waiting] = first + (left < right), max(left, right)
                stack[waiting + 1], gaps[waiting + 1] = first + (left >= right), min(left, right)
                waiting += 2
        for rank in range(len(largest)):
            if found[i, 3] <= largest[rank]:
                break
            largest[max(rank - 1, 0)], largest[rank] = largest[rank], found[i, 3]
        if len(largest) and largest[0] > limit:
            break
    return found


@inline_kernel
def _to_box(boxes: Array, node: np.uint32, point: Vector) -> np.float32:
    total = f32(0)
    for k in range(3):
        gap = max(boxes[node, k] - f32(point[k]), f32(point[k]) - boxes[node, 3 + k], f32(0))
        total += gap * gap
    return total


@inline_kernel
def _to_triangle(corners: Array, t: np.uint32, point: Vector, best: float) -> Vector:
    """The offset to the triangle, or to its plane if that is no nearer than `best` (squared)."""
    a = (corners[t, 0] - point[0], corners[t, 1] - point[1], corners[t, 2] - point[2])
    b = (corners[t, 3] - point[0], corners[t, 4] - point[1], corners[t, 5] - point[2])
    c = (corners[t, 6] - point[0], corners[t, 7] - point[1], corners[t, 8] - point[2])
    ab, bc, ca = _along(b, a, -1.0), _along(c, b, -1.0), _along(a, c, -1.0)
    normal = _cross(ab, bc)
    area, height = _dot(normal, normal), _dot(normal, a)
    if area > 1e-30 and (
        height * height > 1.001 * best * area
        or min(
            _dot(_cross(a, ab), normal), _dot(_cross(b, bc), normal), _dot(_cross(c, ca), normal)
        )
        >= 0
    ):
        return _along((0.0, 0.0, 0.0), normal, height / area)
    nearest = a
    for start, edge in ((a, ab), (b, bc), (c, ca)):
        share = min(max(-_dot(start, edge) / (_dot(edge, edge) + 1e-30), 0.0), 1.0)
        offset = _along(start, edge, share)
        if _dot(offset, offset) < _dot(nearest, nearest):
            nearest = offset
    return nearest


@kernel
def _along(start: Vector, step: Vector, times: float) -> Vector:
    return start[0] + times * step[0], start[1] + times * step[1], start[2] + times * step[2]


@kernel
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@kernel
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
