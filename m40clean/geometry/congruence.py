"""Find the rigid motions under which two shapes differ only by the rounding of their coordinates.

Three extreme vertices of one shape are corners of any triangulation of its surface. Each triple
of the other's vertices with the same distances gives a pose, so the search does not depend on
principal axes, vertex order or symmetry.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from m40clean.geometry.coverage import TriangleIndex, build_triangle_index, find_uncovered_point
from m40clean.geometry.mesh import corners_in_use
from m40clean.geometry.moments import compute_moments
from m40clean.geometry.rounding import estimate_rounding
from m40clean.shapes import Array, Shape, transform_points

# In RMS radii: the arithmetic of this module, and how far rounding can move a centroid.
_MIN_TOLERANCE, _CENTROID_SLACK = 1e-11, 2e-3
# In tolerances: how far off a point is under a pose from three anchors, and from all vertices.
_ANCHOR_POSE_ERROR, _FIT_MARGIN = 8, 1.25
# Bounds on the work for a pair that is highly symmetric and not congruent.
_MAX_ANCHORS, _MAX_POSES, _MAX_PROOFS = 1024, 2048, 96
_PROBE_COUNT, _FIT_COUNT = 32, 4096
_AXIS_ALIGNED_COSINE = 1 - 1e-4
# A tolerance near the spacing of the points would match two independent samplings.
_MAX_SHARE_OF_SPACING = 0.25


class Congruence(NamedTuple):
    transform: Array
    """`(4, 4)` rigid motion from the first shape's coordinates to the second's."""
    tolerance: float
    """The distance that rounding explains, in the shapes' units."""
    residual: float
    """The greatest distance between corresponding vertices, in RMS radii."""


class _Operand:
    """One shape of a pair, centered and divided by the pair's common `unit`."""

    def __init__(self, shape: Shape, min_error: float, unit: float | None = None) -> None:
        center, spreads = compute_moments(shape)
        self.shape, self.center = shape, center
        self.unit = unit or float(np.linalg.norm(spreads))
        self.points = (shape.points.astype(np.float64) - center) / self.unit
        # A sheet has no thickness, but its second axis still bounds its detail.
        rounding = estimate_rounding(
            shape.points, max(spreads[0], spreads[1] / 100, spreads[2] / 1e4)
        )
        self.is_coarse = rounding.is_coarse
        self.error = max(rounding.error, min_error) / self.unit
        self.fine_error = max(rounding.fine_error, min_error) / self.unit
        self.witnesses = _take_evenly(self.points, _PROBE_COUNT)
        """`(k, 3)` points on it that reject most wrong poses at little cost."""

    @cached_property
    def vertex_tree(self) -> KDTree:
        return KDTree(self.points, balanced_tree=False)

    @cached_property
    def triangle_index(self) -> TriangleIndex:
        return build_triangle_index(self.points[list_all_triangles(self.shape)])

    def estimate_spacing(self) -> float:
        """Return the median distance from a point to the nearest one at another position."""
        distances = self.vertex_tree.query(_take_evenly(self.points, 256), 8)[0]
        return float(np.median(np.where(distances > 0, distances, np.inf).min(axis=1)))

    def find_distant_point(self, queries: Array, tolerance: float) -> Array | None:
        """Return a `(3,)` point of `(k, 3)` points or `(k, 3, 3)` triangles beyond `tolerance`."""
        if self.shape.faces is None:
            max_distance = _FIT_MARGIN * tolerance
            distances = self.vertex_tree.query(queries, distance_upper_bound=max_distance)[0]
            return queries[distances.argmax()] if np.isinf(distances.max()) else None
        triangles = queries if queries.ndim == 3 else queries[:, None].repeat(3, axis=1)
        return find_uncovered_point(self.triangle_index, triangles, tolerance)

    def contains_witnesses(self, other: "_Operand", pose: Array, tolerance: float) -> bool:
        return self.find_distant_point(transform_points(other.witnesses, pose), tolerance) is None

    def contains(self, other: "_Operand", pose: Array, tolerance: float) -> bool:
        """Return whether all of `other` lies on this shape; if not, give it a new witness."""
        elements = other.points if other.shape.faces is None else other.triangle_index.corners
        point = self.find_distant_point(transform_points(elements, pose), tolerance)
        if point is not None:
            witness = transform_points(point, np.linalg.inv(pose))
            other.witnesses = np.vstack([witness, other.witnesses])
        return point is None


def find_congruences(
    first: Shape,
    second: Shape,
    min_errors: tuple[float, float] = (0.0, 0.0),
    rough_transform: Array | None = None,
) -> Iterator[Congruence]:
    """Yield the proper rigid motions that lay all of each shape on the other.

    Args:
        first: A mesh or a cloud.
        second: A shape of the same kind.
        min_errors: Each shape's rounding error, where its coordinates no longer show it.
        rough_transform: (4, 4) registration of `first` onto `second`. It locates the centroid
            where duplicate faces have moved that.

    Yields:
        One congruence, or several for a symmetric shape.
    """
    moving = _Operand(first, min_errors[0])
    fixed = _Operand(second, min_errors[1], moving.unit)
    tolerance = moving.error + fixed.error + _MIN_TOLERANCE
    if first.faces is None:
        tolerance = min(tolerance, _MAX_SHARE_OF_SPACING * fixed.estimate_spacing())
    centers = [np.zeros(3)]
    if rough_transform is not None:
        center = (transform_points(moving.center, rough_transform) - fixed.center) / moving.unit
        centers += [center] if np.linalg.norm(center) > _CENTROID_SLACK / 2 else []
    poses = chain.from_iterable(_match_anchors(moving, fixed, c, tolerance) for c in centers)
    if len(moving.points) == len(fixed.points):
        poses = chain([_fit_rigid_motion(moving.points, fixed.points)], poses)
    plausible_poses = (
        pose
        for pose in islice(poses, _MAX_POSES)
        if fixed.contains_witnesses(moving, pose, _ANCHOR_POSE_ERROR * tolerance)
        and moving.contains_witnesses(fixed, np.linalg.inv(pose), _ANCHOR_POSE_ERROR * tolerance)
    )
    for pose in islice(plausible_poses, _MAX_PROOFS):
        if congruence := _prove_congruence(moving, fixed, pose, tolerance):
            yield congruence


def list_all_triangles(shape: Shape) -> Array:
    """Return a mesh's `(m, 3)` faces, and a degenerate one for each vertex that is in none."""
    assert shape.faces is not None
    loose_vertices = np.flatnonzero(~corners_in_use(shape))
    return np.vstack([shape.faces.astype(np.int64), loose_vertices[:, None].repeat(3, axis=1)])


def _prove_congruence(
    moving: _Operand, fixed: _Operand, pose: Array, tolerance: float
) -> Congruence | None:
    sources = np.vstack([_take_evenly(moving.points, _FIT_COUNT), _choose_anchors(moving.points)])
    for max_distance in (_ANCHOR_POSE_ERROR * tolerance, 2 * tolerance):
        distances, indices = fixed.vertex_tree.query(
            transform_points(sources, pose), distance_upper_bound=max_distance
        )
        is_matched = np.isfinite(distances)
        if not is_matched.any():
            return None
        sources, targets = sources[is_matched], fixed.points[indices[is_matched]]
        pose = _fit_rigid_motion(sources, targets)
    # On two coarse grids with parallel axes, one step is as likely a design as it is rounding.
    is_axis_aligned = np.abs(pose[:3, :3]).max(axis=1).min() > _AXIS_ALIGNED_COSINE
    if moving.is_coarse and fixed.is_coarse and is_axis_aligned:
        tolerance = min(tolerance, moving.fine_error + fixed.fine_error + _MIN_TOLERANCE)
    directions = [(fixed, moving, pose), (moving, fixed, np.linalg.inv(pose))]
    if not all(target.contains_witnesses(s, p, tolerance) for target, s, p in directions):
        return None
    if not all(target.contains(source, p, tolerance) for target, source, p in directions):
        return None
    residual = np.linalg.norm(transform_points(sources, pose) - targets, axis=1).max()
    transform = pose.copy()
    transform[:3, 3] = fixed.center + moving.unit * pose[:3, 3] - pose[:3, :3] @ moving.center
    return Congruence(transform, tolerance * moving.unit, float(residual))


def _choose_anchors(points: Array) -> Array:
    """Return three of `(n, 3)` centered points that span a large triangle of the convex hull."""
    radii = np.linalg.norm(points, axis=1)
    offsets = points - points[radii.argmax()]
    lengths = np.linalg.norm(offsets, axis=1)
    heights = np.linalg.norm(np.cross(offsets, offsets[lengths.argmax()]), axis=1)
    # Of the vertices on an edge parallel to the first two anchors, the weight prefers its ends.
    third_index = (heights * (1 + 0.1 * radii / radii.max())).argmax()
    return points[[radii.argmax(), lengths.argmax(), third_index]]


def _match_anchors(
    moving: _Operand, fixed: _Operand, center: Array, tolerance: float
) -> Iterator[Array]:
    """Yield a `(4, 4)` pose for each triple of vertices of `fixed` that could be the anchors."""
    anchors = _choose_anchors(moving.points)
    radii = np.linalg.norm(fixed.points - center, axis=1)
    slack = _CENTROID_SLACK + 4 * tolerance + np.linalg.norm(center)
    firsts, seconds, thirds = (
        np.unique(fixed.points[np.abs(radii - radius) <= slack], axis=0)
        for radius in np.linalg.norm(anchors, axis=1)
    )

    def select_candidates(candidates: Array, vertex: Array, anchor_offset: Array) -> Array:
        errors = np.linalg.norm(candidates - vertex, axis=1) - np.linalg.norm(anchor_offset)
        return candidates[np.abs(errors) <= 2 * tolerance]

    radius_errors = np.abs(np.linalg.norm(firsts - center, axis=1) - np.linalg.norm(anchors[0]))
    for first in firsts[radius_errors.argsort(kind="stable")[:_MAX_ANCHORS]]:
        for second in select_candidates(seconds, first, anchors[1] - anchors[0]):
            candidates = select_candidates(thirds, first, anchors[2] - anchors[0])
            for third in select_candidates(candidates, second, anchors[2] - anchors[1]):
                yield _fit_rigid_motion(anchors, np.array([first, second, third]))


def _fit_rigid_motion(sources: Array, targets: Array) -> Array:
    """Return the `(4, 4)` proper motion between two `(n, 3)` arrays, by Kabsch's algorithm."""
    source_mean, target_mean = sources.mean(axis=0), targets.mean(axis=0)
    left, _, right = np.linalg.svd((targets - target_mean).T @ (sources - source_mean))
    left[:, 2] *= np.sign(np.linalg.det(left @ right))
    pose = np.eye(4)
    pose[:3, :3] = left @ right
    pose[:3, 3] = target_mean - pose[:3, :3] @ source_mean
    return pose


def _take_evenly(points: Array, max_count: int) -> Array:
    return points[:: -(-len(points) // max_count)]
