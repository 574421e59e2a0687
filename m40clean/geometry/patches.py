"""A sparse cloud as a surface: a small plane at each point, and how well those predict it.

The distance from a point to a patch counts a step off its plane in full and a step along it
only a little. That sees a difference several times smaller than the gaps between the points.
"""

from typing import NamedTuple

import numpy as np

from m40clean.ops.cpu import FARTHEST_KEY, INDEX_MASK, nearest_neighbours, pack, packed_distance
from m40clean.ops.jit import Array, f32, inline_kernel, kernel

SLIDE = 0.02
"""What a squared step along a patch costs, as a share of one off it, when clouds are compared."""
MIN_SURFACE_POINTS = 200
"""Fewer points show no surface: such a cloud is expected to match point for point."""
NEIGHBOURS = 16
_SPARSE_SPACING = 0.1
_TRIALS = 32
_ON_PLANE = 0.008


class Surface(NamedTuple):
    """The patches of a canonical cloud, and what a second sampling of its surface would show."""

    patches: Array
    """`(6, n)` float32: points, then unit normals of either sign."""
    spacing: float
    """The expected distance from a fresh sample to the nearest point."""
    usual: float
    """The expected mean distance from fresh samples to the patches."""
    worst: float
    """The expected `tail` of those distances."""
    evenness: float
    """From 0 for random points to 1 for farthest points."""


def surface_of(cloud: Array) -> Surface:
    """Fit the patches of a canonical `(3, n)` cloud."""
    count = cloud.shape[1]
    if count <= NEIGHBOURS:
        return Surface(np.vstack([cloud, np.zeros_like(cloud)]), _SPARSE_SPACING, 0.0, 0.0, 0.0)
    neighbours, gaps = nearest_neighbours(cloud, cloud, NEIGHBOURS + 1)
    patches, left_out = _fit_patches(cloud, neighbours, gaps)
    if count < MIN_SURFACE_POINTS:
        return Surface(patches, _SPARSE_SPACING, 0.0, 0.0, 0.0)
    # A left-out point stands for a fresh one in a random cloud. In an even cloud, such as a
    # farthest-point one, it is further from the others than a fresh one would be.
    spacing = float(gaps[:, 1].mean())
    evenness = min(max((0.5 - float(gaps[:, 1].std()) / spacing) / 0.35, 0.0), 1.0)
    return Surface(
        patches,
        spacing * (1 - 0.45 * evenness),
        float(left_out.mean()) * (1 - 0.38 * evenness),
        tail(left_out) * (1 - 0.2 * evenness),
        evenness,
    )


def tail(distances: Array) -> float:
    """The mean of the largest 2% of `(n,)` distances, bar the top 0.5%, which may be strays."""
    count = len(distances)
    return float(np.sort(distances)[count - count // 50 - 1 : count - count // 200].mean())


@kernel
def patch_cost(squared_distance: np.float32, height: np.float32, slide: np.float32) -> np.float32:
    return slide * squared_distance + (f32(1) - slide) * height * height


@inline_kernel
def nearest_patch(patches: Array, x: float, y: float, z: float, slide: float) -> np.int32:
    """The packed key of the patch that is nearest to a point."""
    qx, qy, qz = f32(x), f32(y), f32(z)
    nearest = np.int32(FARTHEST_KEY)
    for j in range(patches.shape[1]):
        dx, dy, dz = patches[0, j] - qx, patches[1, j] - qy, patches[2, j] - qz
        height = patches[3, j] * dx + patches[4, j] * dy + patches[5, j] * dz
        cost = patch_cost(dx * dx + dy * dy + dz * dz, height, f32(slide))
        nearest = min(nearest, pack(cost, j))
    return nearest


@kernel
def _fit_patches(cloud: Array, neighbours: Array, gaps: Array) -> tuple[Array, Array]:
    """The patches `(6, n)`, and each point's distance `(n,)` to those fitted without it.

    Of the planes through a point and two neighbours, its patch is the one that holds most of
    the others. Least squares would blend the two sides of a board, or the faces at an edge.
    """
    count = cloud.shape[1]
    patches = np.empty((6, count), f32)
    reaches = np.empty(count, f32)
    left_out = np.full(count, 1e9, f32)
    offsets = np.empty((3, NEIGHBOURS), f32)
    x, y, z = offsets[0], offsets[1], offsets[2]
    planes = np.empty((4, _TRIALS), f32)
    nx, ny, nz, misses = planes[0], planes[1], planes[2], planes[3]
    heights = np.empty((NEIGHBOURS, _TRIALS), f32)
    spanned_by = np.zeros((NEIGHBOURS, _TRIALS), f32)
    for i in range(count):
        for j in range(NEIGHBOURS):
            for axis in range(3):
                offsets[axis, j] = cloud[axis, np.uint16(neighbours[i, j + 1])] - cloud[axis, i]
        a, b = 0, 1
        for t in range(len(nx)):
            u, v, w = (
                y[a] * z[b] - z[a] * y[b],
                z[a] * x[b] - x[a] * z[b],
                x[a] * y[b] - y[a] * x[b],
            )
            # Three points in a line span no plane: a null normal leaves the plain distance.
            area = np.sqrt(u * u + v * v + w * w)
            spans = area > f32(1e-3) * gaps[i, a + 1] * gaps[i, b + 1]
            scale = f32(1) / area if spans else f32(0)
            nx[t], ny[t], nz[t], misses[t] = u * scale, v * scale, w * scale, 0 if spans else 1
            spanned_by[a, t] = spanned_by[b, t] = 2
            a, b = (a + 1, b) if a + 1 < b else (0, b + 1)
        for j in range(NEIGHBOURS):
            dx, dy, dz = x[j], y[j], z[j]
            for t in range(len(nx)):
                heights[j, t] = abs(nx[t] * dx + ny[t] * dy + nz[t] * dz)
                misses[t] += min(heights[j, t], f32(_ON_PLANE))
        best = np.int32(FARTHEST_KEY)
        for t in range(len(nx)):
            best = min(best, pack(misses[t], t))
        for axis in range(3):
            patches[axis, i], patches[3 + axis, i] = cloud[axis, i], planes[axis, best & INDEX_MASK]
        reaches[i] = (gaps[i, NEIGHBOURS] * f32(1.001)) ** 2
        for j in range(NEIGHBOURS):
            best = np.int32(FARTHEST_KEY)
            for t in range(len(nx)):
                without = misses[t] - min(heights[j, t], f32(_ON_PLANE)) + spanned_by[j, t]
                best = min(best, pack(abs(without), t))
            gap, other = gaps[i, j + 1], np.uint16(neighbours[i, j + 1])
            cost = patch_cost(gap * gap, heights[j, best & INDEX_MASK], f32(SLIDE))
            left_out[other] = min(left_out[other], np.sqrt(cost))
    for i in range(count):
        qx, qy, qz = cloud[0, i], cloud[1, i], cloud[2, i]
        best = np.int32(FARTHEST_KEY)
        for j in range(count):
            dx, dy, dz = patches[0, j] - qx, patches[1, j] - qy, patches[2, j] - qz
            squared = dx * dx + dy * dy + dz * dz
            height = patches[3, j] * dx + patches[4, j] * dy + patches[5, j] * dz
            key = pack(patch_cost(squared, height, f32(SLIDE)), 0)
            best = min(best, key if squared > reaches[j] else np.int32(FARTHEST_KEY))
        left_out[i] = min(left_out[i], packed_distance(best))
    return patches, left_out
