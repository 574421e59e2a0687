"""Do two registered clouds differ by more than two samplings of one surface would?"""

from typing import NamedTuple

import numpy as np

from m40clean.geometry.harmonics import cube_directions
from m40clean.geometry.icp import apply_pose
from m40clean.geometry.patches import MIN_SURFACE_POINTS, SLIDE, Surface, nearest_patch, tail
from m40clean.ops.cpu import packed_distance
from m40clean.ops.jit import Array, f32, kernel

# Differences well below 1% of the radius do not count, however dense the clouds are.
_TOLERANCE = 0.003
_OUTLINE_TOLERANCE = 0.005
_OUTLINE_CHANCE = 6
_HALF_SPHERE = np.vstack([np.eye(3), cube_directions(2)[:12]])
_DIRECTIONS = np.ascontiguousarray(np.vstack([_HALF_SPHERE, -_HALF_SPHERE]).T, f32)
# The excess that about 97 in 100 independent samplings of one surface stay under. Two even
# samplings vary half as much as random ones, and sparser ones somewhat more.
_NOISE, _NOISE_POINTS = 0.26, 1000


class Difference(NamedTuple):
    mismatch: float
    """About 0 for two samplings of one surface, and rarely over 1. Past 2, a lower bound."""
    distance: float
    """The 99th percentile of the distance to the other's patches, in the worse direction."""


def sample_difference(*directions: tuple[Surface, Surface, Array]) -> Difference:
    """Compare clouds. Each direction is a source, a target, and the `(4, 4)` pose onto that.

    Three things count, each against what the clouds' own left-out points lead one to expect:
    the mean distance (a shifted wall), its tail (an extra handle), and the number of points
    that overhang the other's outline (a longer sheet).
    """
    pair = directions[0][:2]
    noise = _NOISE * (1 - min(surface.evenness for surface in pair) / 2)
    points = min(surface.patches.shape[1] for surface in pair)
    if MIN_SURFACE_POINTS <= points < _NOISE_POINTS:
        noise *= (_NOISE_POINTS / points) ** 0.3
    means, tails, overhangs, percentiles = [], [], [], []
    for source, target, onto in directions:
        distances, overhang = _measure(source.patches, target.patches, onto, _DIRECTIONS)
        distances.sort()
        means.append((distances.mean() + _TOLERANCE) / (target.usual + _TOLERANCE))
        tails.append((tail(distances) + 2 * _TOLERANCE) / (target.worst + 2 * _TOLERANCE))
        overhangs.append(overhang * min(target.patches.shape[1] / len(distances), 1))
        percentiles.append(distances[len(distances) * 99 // 100])
        if means[-1] * tails[-1] ** 0.6 > np.exp(2 * noise):
            break
    excess = np.log(max(means)) + 0.6 * np.log(max(tails))
    excess += 0.015 * max(max(overhangs) - _OUTLINE_CHANCE, 0)
    return Difference(float(excess / noise), float(max(percentiles)))


def patch_distances(points: Array, target: Surface) -> Array:
    """`(n,)` distances from `(3, n)` float32 points to a cloud's patches."""
    return _measure(points, target.patches, np.eye(4), _DIRECTIONS)[0]


def imbalance(moving: Surface, fixed: Surface, pose: Array) -> float:
    """How unlike the clouds' weight is spread: about 1 for two random samplings of one surface.

    It is the chi-square of their first and second moments, per degree of freedom. A doubled wall
    or another scanner raises it, and leaves the surface as it is.
    """
    means, variance = [], 1e-12 * np.eye(9)
    for points in (pose[:3, :3] @ moving.patches[:3] + pose[:3, 3:], fixed.patches[:3]):
        moments = np.vstack([points, points**2, points * points[[1, 2, 0]]], dtype=np.float64)
        means.append(moments.mean(axis=1))
        variance += np.cov(moments) / points.shape[1]
    gap = means[0] - means[1]
    return float(gap @ np.linalg.solve(variance, gap) / 9)


@kernel
def _measure(source: Array, target: Array, pose: Array, directions: Array) -> tuple[Array, int]:
    """The distances `(n,)` to the target's patches, and the most points beyond any of its sides."""
    u, v, w = directions[0], directions[1], directions[2]
    # The second furthest point marks a side, since the furthest may be a stray.
    furthest, side = np.full(len(u), -1e9, f32), np.full(len(u), -1e9, f32)
    for j in range(target.shape[1]):
        px, py, pz = target[0, j], target[1, j], target[2, j]
        for k in range(len(u)):
            height = u[k] * px + v[k] * py + w[k] * pz
            side[k] = max(side[k], min(height, furthest[k]))
            furthest[k] = max(furthest[k], height)
    distances = np.empty(source.shape[1], f32)
    beyond = np.full(len(u), 0, f32)
    for i in range(len(distances)):
        x, y, z = apply_pose(pose, source[0, i], source[1, i], source[2, i])
        distances[i] = packed_distance(nearest_patch(target, x, y, z, SLIDE))
        for k in range(len(u)):
            height = u[k] * f32(x) + v[k] * f32(y) + w[k] * f32(z)
            beyond[k] += f32(height > side[k] + f32(_OUTLINE_TOLERANCE))
    most = 0
    for k in range(len(u)):
        most = max(most, int(beyond[k]))
    return distances, most
