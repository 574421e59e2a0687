"""Compare two registered clouds at their full density.

Two statistics need no model of the sampling. A point lies in a gap of the other cloud if the
empty ball around it holds more points of its own cloud than chance allows. And a point's height
above the other's local plane is set against the heights of that cloud's own left-out points.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from m40clean.geometry.icp import advance
from m40clean.ops.jit import Array, f32, kernel
from m40clean.shapes import transform_points

_PLANE_NEIGHBORS = 10
_HEIGHT_QUERIES, _ICP_QUERIES = 2048, 512
_ICP_SCALES = (0.01, 0.003)
# The probability that a point of an independent sampling of the same surface lies in a gap.
_GAP_PROBABILITY = 1e-8
# A smaller cluster is a group of stray points.
_MIN_GAP_POINTS = 8
# Beyond this ratio of sizes, more points of the denser cloud show no more.
_MAX_DENSITY_RATIO = 4
# Smaller gaps are not measured: in RMS radii, and relative to the median distance.
_MIN_GAP, _MIN_GAP_RATIO = 0.002, 2
_OUTLIER_SHARE, _STANDARD_ERRORS = 0.01, 3


class DenseDistances(NamedTuple):
    """What sampling does not explain, in RMS radii and in the worse direction."""

    distance: float
    """The 99th percentile."""
    max_distance: float
    pose: Array
    """`(4, 4)` the refined similarity."""


class DenseCloud:
    """At most `max_count` of `(n, 3)` float64 points of about unit RMS radius."""

    def __init__(self, points: Array, max_count: int) -> None:
        # Repeated points would pass for a cluster. The hash also shuffles, independently of order.
        hashes = np.sin(points @ [12345.678, 23456.789, 34567.891])
        self.points = points[np.unique(hashes * 1e4 % 1, return_index=True)[1][:max_count]]
        self.tree = KDTree(self.points, balanced_tree=False)

    @cached_property
    def own_heights(self) -> Array:
        """`(q,)` sorted heights of left-out points."""
        return np.sort(self.fit_planes(self.points[:_HEIGHT_QUERIES], first_rank=2)[:, 6])

    def fit_planes(self, queries: Array, first_rank: int = 1) -> Array:
        """Return `(q, 7)`: the offset to the local plane, its normal, and the excess height."""
        ranks = np.arange(first_rank, first_rank + _PLANE_NEIGHBORS).clip(max=len(self.points))
        return _fit_planes(self.points, queries, self.tree.query(queries, ranks)[1])


def compare_dense_clouds(
    moving: DenseCloud, fixed: DenseCloud, poses: Iterable[Array], max_gap: float
) -> DenseDistances:
    """Measure two clouds under the best of some poses.

    Args:
        moving: The cloud that the poses apply to.
        fixed: The other cloud.
        poses: (4, 4) rough similarities, the likeliest first; at least one. A nearly symmetric
            shape has several, which only its details tell apart.
        max_gap: The search ends at a pose whose `max_distance` is below this.

    Returns:
        The distances under the pose with the least `max_distance`.
    """
    best: DenseDistances | None = None
    witnesses: list[Array] = []
    for rough_pose in poses:
        if (
            best
            and _measure_witnesses(moving, fixed, rough_pose, witnesses) > best.max_distance / 2
        ):
            continue
        pose = _refine_pose(moving, fixed, rough_pose)
        directions = [(moving, fixed, pose), (fixed, moving, np.linalg.inv(pose))]
        gaps = [_measure_gaps(*direction) for direction in directions]
        distance = max(_compute_percentile(*d, g) for d, g in zip(directions, gaps, strict=True))
        max_distance = max(distance, *(float(g.max()) for g in gaps))
        if best is None or max_distance < best.max_distance:
            best = DenseDistances(distance, max_distance, pose)
            witnesses = [
                cloud.points[: len(g)][g > 0.9 * max_distance]
                for cloud, g in zip((moving, fixed), gaps, strict=True)
            ]
        if best.max_distance < max_gap or not any(map(len, witnesses)):
            break
    assert best is not None
    return best


def _measure_witnesses(
    moving: DenseCloud, fixed: DenseCloud, pose: Array, witnesses: list[Array]
) -> float:
    distances = [
        fixed.tree.query(transform_points(witnesses[0], pose))[0],
        moving.tree.query(transform_points(witnesses[1], np.linalg.inv(pose)))[0],
    ]
    return float(np.median(np.concatenate(distances)))


def _refine_pose(moving: DenseCloud, fixed: DenseCloud, pose: Array) -> Array:
    """Run point-to-plane ICP from the sparser cloud onto the denser."""
    if len(moving.points) > len(fixed.points):
        return np.linalg.inv(_refine_pose(fixed, moving, np.linalg.inv(pose)))
    pose = pose.copy()
    for scale in _ICP_SCALES:
        points = transform_points(moving.points[:_ICP_QUERIES], pose)
        matches = np.hstack([points, fixed.fit_planes(points)[:, :6]])
        advance(pose, np.ascontiguousarray(matches.T, f32), scale, 1e-3)
    return pose


def _measure_gaps(source: DenseCloud, target: DenseCloud, pose: Array) -> Array:
    """Return each leading source point's distance to `target` if it lies in a gap, else 0."""
    points = source.points[: _MAX_DENSITY_RATIO * len(target.points)]
    distances, nearest = target.tree.query(transform_points(points, pose))
    # Under the null hypothesis, each neighbor is of either cloud in proportion to their sizes.
    own_share = len(source.points) / (len(source.points) + len(target.points))
    min_count = max(int(np.log(_GAP_PROBABILITY) / np.log(own_share)), _MIN_GAP_POINTS)
    suspects = np.flatnonzero(distances > max(_MIN_GAP, _MIN_GAP_RATIO * np.median(distances)))
    # A region that the target samples more thinly is no gap.
    counts = target.tree.query_ball_point(
        target.points[nearest[suspects]], distances[suspects], return_length=True
    )
    suspects = suspects[counts > _MIN_GAP_POINTS]
    radii = source.tree.query(points[suspects], [min_count + 1])[0][:, 0]
    suspects = suspects[radii * np.linalg.norm(pose[0, :3]) < distances[suspects]]
    gaps = np.zeros(len(points))
    gaps[suspects] = distances[suspects]
    return gaps


def _compute_percentile(source: DenseCloud, target: DenseCloud, pose: Array, gaps: Array) -> float:
    """Return the least distance that at most 1% more source points exceed than chance explains."""
    queries = transform_points(source.points[:_HEIGHT_QUERIES], pose)
    heights = np.sort(np.maximum(target.fit_planes(queries)[:, 6], gaps[: len(queries)]))
    shares = 1 - np.arange(1, len(heights) + 1) / len(heights)
    own_heights = target.own_heights
    own_shares = 1 - np.searchsorted(own_heights, heights, "right") / len(own_heights)
    errors = np.sqrt(shares / len(heights) + own_shares / len(own_heights))
    is_exceeded = shares - own_shares > _OUTLIER_SHARE + _STANDARD_ERRORS * errors
    return float(heights[is_exceeded].max(initial=0))


@kernel
def _fit_planes(points: Array, queries: Array, neighbors: Array) -> Array:
    """The height is reduced by the plane's own residual, which excuses edges and noise."""
    planes = np.zeros((len(queries), 7))
    count = neighbors.shape[1]
    offsets, mean, scatter = np.empty((count, 3)), np.empty(3), np.empty((3, 3))
    adjugate, normal, product = np.empty((3, 3)), np.empty(3), np.empty(3)
    for query in range(len(queries)):
        for i in range(3):
            mean[i] = 0
            for j in range(count):
                offsets[j, i] = points[neighbors[query, j], i] - queries[query, i]
                mean[i] += offsets[j, i] / count
        for i in range(3):
            for k in range(3):
                scatter[i, k] = 0
                for j in range(count):
                    scatter[i, k] += (offsets[j, i] - mean[i]) * (offsets[j, k] - mean[k])
        # The normal is the dominant eigenvector of the adjugate.
        largest = 0
        for i in range(3):
            for k in range(3):
                a, b, c, d = (i + 1) % 3, (i + 2) % 3, (k + 1) % 3, (k + 2) % 3
                adjugate[i, k] = scatter[a, c] * scatter[b, d] - scatter[a, d] * scatter[b, c]
            largest = i if adjugate[i, i] > adjugate[largest, largest] else largest
        for i in range(3):
            normal[i] = i == largest
        for _ in range(4):
            for i in range(3):
                product[i] = 0
                for k in range(3):
                    product[i] += adjugate[i, k] * normal[k]
            length = np.sqrt(product[0] ** 2 + product[1] ** 2 + product[2] ** 2)
            for i in range(3):
                normal[i] = product[i] / length if length > 0 else 0.0
        height = normal[0] * mean[0] + normal[1] * mean[1] + normal[2] * mean[2]
        residual = radius = 0.0
        for j in range(count):
            x, y, z = offsets[j, 0] - mean[0], offsets[j, 1] - mean[1], offsets[j, 2] - mean[2]
            residual = max(residual, abs(normal[0] * x + normal[1] * y + normal[2] * z))
            radius = max(radius, np.sqrt(x * x + y * y + z * z))
        # ICP trusts only flat neighborhoods.
        weight = 1 / (1 + (residual / (0.05 * radius + 1e-12)) ** 2)
        for i in range(3):
            planes[query, i], planes[query, 3 + i] = height * normal[i], weight * normal[i]
        planes[query, 6] = max(abs(height) - residual, 0.0)
    return planes
