"""Bring a cloud into a frame that does not depend on its pose, size or sampling."""

from dataclasses import dataclass

import numpy as np

from m40clean.ops.cpu import FARTHEST_KEY, MAX_POINTS, farthest_points
from m40clean.ops.jit import Array, f32, kernel

LEADING_POINTS = 128
_DENSITY_RADIUS = 0.3
_STRAY_SPACINGS = 4.5
_STRAY_SHARE = 0.02


@dataclass(frozen=True)
class Canonical:
    """A cloud centred, scaled to radius 1 and turned onto its principal axes."""

    points: Array
    """`(3, n)` float32. The first `LEADING_POINTS` cover the shape evenly."""
    spreads: Array
    """`(3,)` standard deviations along the axes, largest first."""
    to_source: Array
    """`(4, 4)` similarity, never a mirror, back to the coordinates that were given."""


def thinned(points: Array) -> Array:
    """At most `MAX_POINTS` of `(n, 3)` points, the same ones each time."""
    if len(points) <= MAX_POINTS:
        return points
    return points[np.random.default_rng(0).choice(len(points), MAX_POINTS, replace=False)]


def canonical(points: Array) -> Canonical:
    """Normalise `(n, 3)` finite points: at most `MAX_POINTS`, and not all in one place.

    Points are weighted by the inverse of their density. That takes most sampling noise out of
    the frame, and makes random, farthest-point and scanned clouds of one surface agree.
    """
    points = np.array(points.T, np.float64, order="C")
    # Medians first: one far stray must not squeeze the shape into a few float32 steps.
    origin = np.partition(points, points.shape[1] // 2)[:, points.shape[1] // 2, None]
    points -= origin
    reach = np.abs(points).max(axis=0)
    unit = np.partition(reach, len(reach) // 2)[len(reach) // 2] or reach.max()
    cloud = _without_repeats_and_strays(np.clip(points / unit, -1e6, 1e6).astype(f32))

    rms_radius = np.sqrt(cloud.var(axis=1).sum())
    weights = 1 / _density(cloud, f32(_DENSITY_RADIUS * rms_radius)).astype(np.float64)
    weights /= weights.sum()
    centre = (cloud @ weights)[:, None]
    centred = cloud - centre
    variances, axes = np.linalg.eigh((centred * weights) @ centred.T)
    variances, axes = np.maximum(variances[::-1], 0), axes[:, ::-1]
    axes = axes * np.sign(np.linalg.det(axes))
    radius = np.sqrt(variances.sum())

    to_source = np.eye(4)
    to_source[:3, :3] = axes * radius * unit
    to_source[:3, 3:] = origin + centre * unit
    turned = (axes.T @ centred / radius).astype(f32)
    return Canonical(_even_points_first(turned), np.sqrt(variances) / radius, to_source)


def _even_points_first(cloud: Array) -> Array:
    leading = np.empty(min(LEADING_POINTS, cloud.shape[1]), np.int32)
    farthest_points(cloud, leading)
    rest = np.ones(cloud.shape[1], bool)
    rest[leading] = False
    return cloud.take(np.concatenate([leading, np.flatnonzero(rest)]), axis=1)


def _without_repeats_and_strays(cloud: Array) -> Array:
    gaps, repeated = _gaps(cloud)
    cloud, gaps = cloud.compress(~repeated, axis=1), gaps[~repeated]
    spacing = np.partition(gaps, len(gaps) // 2)[len(gaps) // 2]
    suspects = np.argsort(-gaps, kind="stable")[: int(_STRAY_SHARE * len(gaps))]
    suspects = suspects[gaps[suspects] > _STRAY_SPACINGS * spacing]
    return np.ascontiguousarray(np.delete(cloud, suspects, axis=1))


@kernel
def _gaps(cloud: Array) -> tuple[Array, Array]:
    """Each point's distance to the nearest other place, and whether an earlier point is there."""
    x, y, z = cloud[0], cloud[1], cloud[2]
    gaps, repeated = np.empty(len(x), f32), np.empty(len(x), np.bool_)
    far = np.int32(FARTHEST_KEY)
    for i in range(len(x)):
        px, py, pz = x[i], y[i], z[i]
        gap, first = far, far
        for j in range(len(x)):
            dx, dy, dz = x[j] - px, y[j] - py, z[j] - pz
            bits = f32(dx * dx + dy * dy + dz * dz).view(np.int32)
            gap = min(gap, bits if bits > 0 else far)
            first = min(first, far if bits > 0 else np.int32(j))
        gaps[i], repeated[i] = np.sqrt(np.int32(gap).view(f32)), first < i
    return gaps, repeated


@kernel
def _density(cloud: Array, radius: np.float32) -> Array:
    x, y, z = cloud[0], cloud[1], cloud[2]
    density = np.empty(len(x), f32)
    falloff = f32(1) / (radius * radius)
    for i in range(len(x)):
        px, py, pz = x[i], y[i], z[i]
        total = f32(0)
        for j in range(len(x)):
            dx, dy, dz = x[j] - px, y[j] - py, z[j] - pz
            share = max(f32(1) - (dx * dx + dy * dy + dz * dz) * falloff, f32(0))
            total += share * share
        density[i] = total
    return density
