"""The exact distance between two registered surfaces, and the pose that makes it least."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from m40clean.geometry.closest import Tree, closest_offsets, find_largest_distances, tree_of
from m40clean.geometry.icp import advance, apply_pose
from m40clean.geometry.mesh import Mesh, sample
from m40clean.ops.jit import Array, exact_kernel, f32

MAX_DISTANCE = 0.075
"""Surfaces that are further apart than this are not measured."""
_SAMPLES = 8192
_EXACT = 2e-4
# Between these distances a pair may or may not be the same, and gets the most effort.
_COPY, _CLOSE = 0.003, 0.03
_FAR = 1e9
# The sampling noise of a percentile: a pose that gains less than this on its rival is no better.
_MIN_GAIN = 5e-4
# The outlier scales of successive ICP steps.
_REACHES = (0.02, 0.01, 0.004, 0.001)
_SIGNS = np.array(list(itertools.product((1.0, -1.0), repeat=3)))


class Solid(NamedTuple):
    """A shape of RMS radius 1: points on it and, for a mesh, its exact surface."""

    samples: Array
    """`(n, 3)`."""
    tree: Tree | None
    axes: Array | None
    """`(3, 3)` exact principal axes, as columns."""
    to_source: Array
    """`(4, 4)`."""
    vertices: Array | None = None
    """`(v, 3)` the corners of a mesh's faces."""


class Registration(NamedTuple):
    """Distances are in the worse of the directions that end on a mesh."""

    pose: Array
    """`(4, 4)`."""
    distance: float
    """The 99th percentile."""
    max_distance: float
    """The greatest distance of a sample or a vertex; NaN unless both are meshes."""


def solid_of(mesh: Mesh) -> Solid:
    axes = np.linalg.eigh(mesh.covariance)[1]
    vertices = mesh.points.compress(_mark_corners(len(mesh.points), mesh.faces, mesh.areas), axis=0)
    # STL repeats each vertex for every face.
    if len(vertices) > 2 * len(mesh.faces):
        vertices = vertices[np.unique(vertices @ [1, np.pi, np.e], return_index=True)[1]]
    return Solid(sample(mesh, _SAMPLES), tree_of(mesh), axes, mesh.to_source, vertices)


@exact_kernel
def _mark_corners(point_count: int, faces: Array, areas: Array) -> Array:
    """Return a mask of the points that belong to a face with area; `areas` is a running total."""
    is_corner = np.zeros(point_count, np.bool_)
    for face in range(len(faces)):
        if areas[face] > (areas[face - 1] if face else 0.0):
            for corner in range(3):
                is_corner[faces[face, corner]] = True
    return is_corner


def copy_pose(moving: Solid, fixed: Solid, mirror: bool) -> Registration | None:
    """The pose and distances of a copy, which needs no search.

    Its principal axes give it. A cube or a bottle has none, but if its faces are in the same
    order, so are its samples.
    """
    assert moving.axes is not None and fixed.axes is not None
    left, _, right = np.linalg.svd(fixed.samples[:64].T @ moving.samples[:64])
    best = None
    for turn in [*(fixed.axes * _SIGNS[:, None]) @ moving.axes.T, left @ right]:
        if (np.linalg.det(turn) < 0) == mirror:
            pose = np.eye(4)
            pose[:3, :3] = turn
            # A small part may break a symmetry that the percentile cannot see.
            found = _measure_pose(moving, fixed, pose, 2048, _EXACT)
            if found and (best is None or found.max_distance < best.max_distance):
                best = found
            if best and best.max_distance < _COPY:
                break
    return best


def best_pose(
    moving: Solid, fixed: Solid, poses: Iterable[Array], rival: Registration | None
) -> Registration | None:
    """Improve the best of some rough `(4, 4)` poses; None if none comes within `MAX_DISTANCE`.

    Poses that cannot beat a `rival` are given up.
    """
    starts: list[tuple[float, Array]] = []
    limit = min(MAX_DISTANCE, _with_leeway(rival.distance if rival else np.inf))
    for pose in poses:
        if (distance := _percentile(moving, fixed, pose, 1024, limit)) < limit:
            starts.append((distance, pose))
            limit = min(limit, _with_leeway(distance))
    if not starts:
        return None
    starts.sort(key=lambda start: start[0])
    # First trust what agrees, which finds an exact overlap; of a nearly symmetric shape, it may
    # lie behind a runner-up. Then spread what is left over the whole surface, which is what
    # lowers a high percentile.
    distance, best = starts[0]
    for start in [*(pose for _, pose in starts[: 6 if distance < _CLOSE else 1]), None]:
        pose = (best if start is None else start).copy()
        for reach in (None,) * 5 if start is None else _REACHES:
            _step(moving, fixed, pose, 384 if start is None else 256, reach)
        if (found := _percentile(moving, fixed, pose, 1024, distance)) < distance:
            best, distance = pose, found
        if distance < _COPY:
            break
    if rival and distance > rival.distance - _MIN_GAIN and not _has_unmatched_part(rival):
        return None
    count = _SAMPLES if _COPY < distance < _CLOSE else _SAMPLES // 3
    result = _measure_pose(moving, fixed, best, count, MAX_DISTANCE)
    # Under another pose of a nearly symmetric shape, a small part may meet its counterpart.
    for _, start in starts:
        if result is None or not _has_unmatched_part(result):
            break
        if _measure_vertices(moving, fixed, start, 0.0, 0.8 * result.max_distance) < np.inf:
            pose = start.copy()
            for reach in _REACHES:
                _step(moving, fixed, pose, 256, reach)
            other = _measure_pose(moving, fixed, pose, count, result.distance + _COPY)
            if other and other.max_distance < result.max_distance:
                result = other
    return result


def _has_unmatched_part(registration: Registration) -> bool:
    return registration.distance < _CLOSE / 2 and registration.max_distance > _CLOSE


def _measure_pose(
    moving: Solid, fixed: Solid, pose: Array, count: int, limit: float
) -> Registration | None:
    """Measure `count` samples a side and all vertices; None if the percentile reaches `limit`."""
    distance = max_distance = 0.0
    for points, tree, _ in _directions(moving, fixed, pose, count):
        largest = find_largest_distances(tree, points, len(points) // 100 + 1, limit)
        if largest[0] >= limit:
            return None
        distance = max(distance, float(largest[0]))
        if np.isinf(largest[-1]):
            largest = find_largest_distances(tree, points, 1, _FAR, limit)
        max_distance = max(max_distance, float(largest[-1]))
    return Registration(pose, distance, _measure_vertices(moving, fixed, pose, max_distance, _FAR))


def _measure_vertices(
    moving: Solid, fixed: Solid, pose: Array, floor: float, limit: float
) -> float:
    """The greatest distance of a vertex, or `floor`; infinite over `limit`, NaN for a cloud."""
    if moving.vertices is None or fixed.vertices is None:
        return np.nan
    moving, fixed = moving._replace(samples=moving.vertices), fixed._replace(samples=fixed.vertices)
    for points, tree, _ in _directions(moving, fixed, pose, None):
        if floor <= limit:
            floor = float(find_largest_distances(tree, points, 1, limit, floor)[0])
    return floor


def _with_leeway(distance: float) -> float:
    """How far off a rough pose may be and still, once improved, beat this distance."""
    return distance + _CLOSE if distance < _CLOSE else distance


def _directions(
    moving: Solid, fixed: Solid, pose: Array, count: int | None
) -> Iterable[tuple[Array, Tree, bool]]:
    """Each side's samples in the frame of the other's tree, and whether that is the moving one."""
    if fixed.tree is not None:
        yield _apply_pose(moving.samples[:count], pose, False), fixed.tree, False
    if moving.tree is not None:
        yield _apply_pose(fixed.samples[:count], pose, True), moving.tree, True


@exact_kernel
def _apply_pose(points: Array, pose: Array, is_inverted: bool) -> Array:
    """Apply a `(4, 4)` similarity or its inverse to `(n, 3)` points."""
    matrix = pose.copy()
    if is_inverted:
        squared_scale = pose[0, 0] ** 2 + pose[0, 1] ** 2 + pose[0, 2] ** 2
        for row in range(3):
            matrix[row, 3] = 0
            for column in range(3):
                matrix[row, column] = pose[column, row] / squared_scale
                matrix[row, 3] -= matrix[row, column] * pose[column, 3]
    moved = np.empty((len(points), 3))
    for i in range(len(points)):
        moved[i, 0], moved[i, 1], moved[i, 2] = apply_pose(
            matrix, points[i, 0], points[i, 1], points[i, 2]
        )
    return moved


def _percentile(moving: Solid, fixed: Solid, pose: Array, count: int, limit: float) -> float:
    """The distance on `count` samples a side; infinite if it is over `limit`."""
    worst = 0.0
    for points, tree, _ in _directions(moving, fixed, pose, count):
        worst = float(find_largest_distances(tree, points, len(points) // 100 + 1, limit, worst)[0])
        if worst > limit:
            break
    return worst


def _step(moving: Solid, fixed: Solid, pose: Array, count: int, reach: float | None) -> None:
    """One ICP step. Without a `reach`, the far points weigh most, bar the furthest 1%."""
    sides = []
    for points, tree, backwards in _directions(moving, fixed, pose, count):
        found = closest_offsets(tree, points, MAX_DISTANCE)
        offsets = found[:, :3]
        if backwards:
            offsets = -offsets @ pose[:3, :3].T
            points = fixed.samples[:count] - offsets
        lengths = np.minimum(found[:, 3], MAX_DISTANCE)
        normals = offsets / np.maximum(lengths, 1e-12)[:, None]
        if reach is None:
            rank = -(len(points) // 100) - 1
            high = np.partition(lengths, rank)[rank] + 1e-12
            normals *= np.where(lengths > 1.5 * high, 0, np.minimum(lengths / high, 1) + 0.1)[
                :, None
            ]
            # Such weights change fast with the pose, so a full step would overshoot.
            offsets = offsets * 0.5
        sides.append(np.hstack([points, offsets, normals]))
    advance(pose, np.ascontiguousarray(np.vstack(sides).T, f32), reach or 1e3, 1e-4)
