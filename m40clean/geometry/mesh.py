"""The area of a triangle mesh: its moments, and points spread over it."""

from typing import NamedTuple

import numpy as np

from m40clean.errors import BrokenShape
from m40clean.ops.jit import Array, exact_kernel
from m40clean.shapes import Shape


class Mesh(NamedTuple):
    """A mesh with its centroid at the origin and an RMS radius of 1, both exact."""

    points: Array
    """`(n, 3)` float64."""
    faces: Array
    """`(m, 3)` int32."""
    areas: Array
    """`(m,)` running total of the faces' areas."""
    covariance: Array
    """`(3, 3)`."""
    to_source: Array
    """`(4, 4)` shift and scale back to the source's coordinates."""


def measure(shape: Shape) -> Mesh:
    """Normalise a shape that has faces."""
    assert shape.faces is not None
    points = np.array(shape.points, np.float64, order="C")
    faces = np.require(shape.faces, np.int32, ["C", "W"])
    areas, covariance, to_source = np.empty(len(faces)), np.zeros((3, 3)), np.eye(4)
    _normalise(points, faces, areas, covariance, to_source)
    # Rounding leaves collinear corners a trace of area.
    if not areas[-1] > 1e-9:
        raise BrokenShape("has zero area: all its faces are points or lines")
    return Mesh(points, faces, areas, covariance, to_source)


def corners_in_use(shape: Shape) -> Array:
    """A mask over a mesh's points: files may hold vertices that belong to no face."""
    used = np.zeros(len(shape.points), bool)
    used[shape.faces] = True
    return used


def sample(mesh: Mesh, count: int) -> Array:
    """`(count, 3)` points, uniform by area, the same on every machine.

    They are stratified, so they show the surface with less noise than random ones, and shuffled,
    so that every prefix is a fair sample too.
    """
    points = np.empty((count, 3))
    _sample(mesh.points, mesh.faces, mesh.areas, points)
    return points


def points_of(shape: Shape, count: int) -> Array:
    """A cloud's own points, or `count` samples of a mesh, in the source's coordinates."""
    if shape.faces is None:
        return shape.points
    mesh = measure(shape)
    return sample(mesh, count) * mesh.to_source[0, 0] + mesh.to_source[:3, 3]


@exact_kernel
def _normalise(
    points: Array, faces: Array, areas: Array, covariance: Array, to_source: Array
) -> None:
    """Move `points` in place, and fill in the other fields of a `Mesh`."""
    # Squares of raw coordinates could overflow, or drown a small shape that is far from zero.
    origin, unit = points[faces[0, 0]].copy(), 1e-300
    for i in range(len(points)):
        for k in range(3):
            points[i, k] -= origin[k]
            unit = max(unit, abs(points[i, k]))
    for i in range(len(points)):
        for k in range(3):
            points[i, k] *= 1 / unit
    total = mx = my = mz = xx = yy = zz = xy = xz = yz = 0.0
    for f in range(len(faces)):
        a, b, c = np.uint32(faces[f, 0]), np.uint32(faces[f, 1]), np.uint32(faces[f, 2])
        ax, ay, az = points[a, 0], points[a, 1], points[a, 2]
        bx, by, bz = points[b, 0], points[b, 1], points[b, 2]
        cx, cy, cz = points[c, 0], points[c, 1], points[c, 2]
        ux, uy, uz, vx, vy, vz = bx - ax, by - ay, bz - az, cx - ax, cy - ay, cz - az
        area = (
            np.sqrt((uy * vz - uz * vy) ** 2 + (uz * vx - ux * vz) ** 2 + (ux * vy - uy * vx) ** 2)
            / 2
        )
        total += area
        areas[f] = total
        sx, sy, sz = ax + bx + cx, ay + by + cy, az + bz + cz
        mx, my, mz = mx + area * sx, my + area * sy, mz + area * sz
        xx += area * (sx * sx + ax * ax + bx * bx + cx * cx)
        yy += area * (sy * sy + ay * ay + by * by + cy * cy)
        zz += area * (sz * sz + az * az + bz * bz + cz * cz)
        xy += area * (sx * sy + ax * ay + bx * by + cx * cy)
        xz += area * (sx * sz + ax * az + bx * bz + cx * cz)
        yz += area * (sy * sz + ay * az + by * bz + cy * cz)
    centre = (mx / (3 * total), my / (3 * total), mz / (3 * total))
    second = (xx, xy, xz, xy, yy, yz, xz, yz, zz)
    variance = (xx + yy + zz) / (12 * total) - centre[0] ** 2 - centre[1] ** 2 - centre[2] ** 2
    radius = np.sqrt(variance)
    for k in range(3):
        to_source[k, k], to_source[k, 3] = radius * unit, origin[k] + centre[k] * unit
        for j in range(3):
            covariance[k, j] = (second[3 * k + j] / (12 * total) - centre[k] * centre[j]) / variance
    for i in range(len(points)):
        for k in range(3):
            points[i, k] = (points[i, k] - centre[k]) * (1 / radius)
    for f in range(len(faces)):
        areas[f] *= 1 / variance


@exact_kernel
def _sample(points: Array, faces: Array, areas: Array, samples: Array) -> None:
    count, face, state = len(samples), 0, 1
    for i in range(count):
        state = (state * 1103515245 + 12345) % (1 << 31)
        place = (i + state / (1 << 31)) / count * areas[-1]
        while areas[face] <= place and face < len(faces) - 1:
            face += 1
        before = areas[face - 1] if face else 0.0
        # The place within the face's share sets the depth; a golden-ratio sequence, the side.
        depth = np.sqrt((place - before) / max(areas[face] - before, 1e-300))
        side = i * 0.6180339887498949 % 1
        swap = (state >> 8) % (i + 1) if count < 1 << 20 else state % (i + 1)
        for k in range(3):
            a, b, c = (
                points[faces[face, 0], k],
                points[faces[face, 1], k],
                points[faces[face, 2], k],
            )
            samples[i, k] = samples[swap, k]
            samples[swap, k] = a + depth * (b - a + side * (c - b))
