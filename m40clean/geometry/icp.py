"""Point-to-plane ICP with scale. A pose is a float64 similarity; only its top three rows count."""

from typing import NamedTuple

import numpy as np

from m40clean.geometry.patches import Surface, nearest_patch
from m40clean.ops.cpu import INDEX_MASK, nearest_neighbours, packed_distance
from m40clean.ops.jit import Array, f32, kernel

_CELL_PATCHES = 64


class Cells(NamedTuple):
    """Overlapping parts of a surface. ICP looks for a match in the nearest one only."""

    centres: Array
    """`(6, c)` patches that cover the surface evenly."""
    members: Array
    """`(c, 6, k)` the patches around each."""


def cells_of(surface: Surface) -> Cells:
    patches = surface.patches
    count = patches.shape[1]
    centres = patches[:, : 64 if count <= 1200 else 128].copy()
    members = nearest_neighbours(patches[:3], centres[:3], min(_CELL_PATCHES, count))[0]
    return Cells(centres, np.ascontiguousarray(patches.take(members, axis=1).swapaxes(0, 1)))


@kernel
def apply_pose(pose: Array, x: float, y: float, z: float) -> tuple[float, float, float]:
    return (
        pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z + pose[0, 3],
        pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z + pose[1, 3],
        pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z + pose[2, 3],
    )


@kernel
def advance(pose: Array, matches: Array, reach: float, pull: float) -> None:
    """Take one Gauss-Newton step in turn, shift and scale.

    `matches` `(9, n)` float32 holds posed points, the offsets to their matches, and the normals
    there. A point much further than `reach` from its plane loses its say. `pull` weighs the
    offsets themselves, which hold the sheets and rods that planes let slide.
    """
    count = matches.shape[1]
    rows = np.empty((8, count), f32)
    total = tx = ty = tz = sx = sy = sz = f32(0)
    for i in range(count):
        x, y, z = matches[0, i], matches[1, i], matches[2, i]
        dx, dy, dz = matches[3, i], matches[4, i], matches[5, i]
        gap = matches[6, i] * dx + matches[7, i] * dy + matches[8, i] * dz
        weight = f32(1) / (f32(1) + (gap / f32(reach)) ** 2)
        total += weight
        tx += weight * (y * dz - z * dy)
        ty += weight * (z * dx - x * dz)
        tz += weight * (x * dy - y * dx)
        sx, sy, sz = sx + weight * dx, sy + weight * dy, sz + weight * dz
        root = np.sqrt(weight)
        nx, ny, nz = root * matches[6, i], root * matches[7, i], root * matches[8, i]
        rows[0, i], rows[1, i], rows[2, i] = y * nz - z * ny, z * nx - x * nz, x * ny - y * nx
        rows[3, i], rows[4, i], rows[5, i] = nx, ny, nz
        rows[6, i], rows[7, i] = x * nx + y * ny + z * nz, root * gap
    system = np.empty((8, 8))
    for a in range(7):
        for b in range(a, 8):
            product = f32(0)
            for i in range(count):
                product += rows[a, i] * rows[b, i]
            system[a, b] = system[b, a] = product
        system[a, a] += (pull + 1e-6) * total + 1e-12
    for a, value in enumerate((tx, ty, tz, sx, sy, sz)):
        system[a, 7] += pull * value
    for a in range(7):
        for other in range(7):
            if other != a:
                factor = system[other, a] / system[a, a]
                for b in range(8):
                    system[other, b] -= factor * system[a, b]
    for a in range(7):
        system[a, 7] /= system[a, a]

    p, q, r = system[0, 7] / 2, system[1, 7] / 2, system[2, 7] / 2
    growth = 1 + min(max(system[6, 7], -0.05), 0.05)
    cayley = 2 / (1 + p * p + q * q + r * r)
    for column in range(4):
        e, f, g = pose[0, column], pose[1, column], pose[2, column]
        u, v, w = q * g - r * f, r * e - p * g, p * f - q * e
        pose[0, column] = growth * (e + cayley * (u + q * w - r * v))
        pose[1, column] = growth * (f + cayley * (v + r * u - p * w))
        pose[2, column] = growth * (g + cayley * (w + p * v - q * u))
    for axis in range(3):
        pose[axis, 3] += system[3 + axis, 7]


@kernel
def match_patches(moving: Array, cells: Cells, pose: Array, slide: float, matches: Array) -> float:
    """Fill `matches` `(9, n)` for the first `n` points of `moving`; return their mean distance."""
    count = matches.shape[1]
    centres, members = cells
    homes = np.empty(count, np.int32)
    for i in range(count):
        x, y, z = apply_pose(pose, moving[0, i], moving[1, i], moving[2, i])
        matches[0, i], matches[1, i], matches[2, i] = x, y, z
        homes[i] = nearest_patch(centres, x, y, z, 1.0) & INDEX_MASK
    total = 0.0
    for i in range(count):
        cell = members[homes[i]]
        x, y, z = np.float64(matches[0, i]), np.float64(matches[1, i]), np.float64(matches[2, i])
        key = nearest_patch(cell, x, y, z, slide)
        total += min(float(packed_distance(key)), 0.3)
        for axis in range(3):
            matches[3 + axis, i] = cell[axis, key & INDEX_MASK] - matches[axis, i]
            matches[6 + axis, i] = cell[3 + axis, key & INDEX_MASK]
    return total / count
