"""Choose a subset of a cloud that covers the whole object."""

import numpy as np

from m40clean.ops.cpu import farthest_points
from m40clean.ops.jit import Array, f32, kernel

_PROBE_COUNT = 256
# In a random order, later points are as far from a prefix as its own points are from each other.
# The mean of n such distances has a relative standard error of about 0.75 / sqrt(n).
_MAX_MEAN_RATIO, _MEAN_RATIO_NOISE = 1.1, 3.0
# A part that the prefix lacks is this much further than any of its own gaps. A few probes that
# far are stray points, or lie on a thin part.
_MAX_GAP_RATIO, _MAX_STRAY_PROBES = 2.0, 3


def select_points(points: Array, count: int, max_count: int, allows_prefix: bool) -> Array:
    """Return the indices of a subset whose first `count` points cover a cloud.

    Args:
        points: (N, 3) float32 coordinates of about unit size.
        count: The number of points that must cover it.
        max_count: The number of indices, at most N.
        allows_prefix: Whether to keep the stored order if that is random or farthest-point.

    Returns:
        (max_count,) int32 indices: a prefix, or farthest points.
    """
    indices = np.arange(max_count, dtype=np.int32)
    if len(points) > count:
        cloud = np.ascontiguousarray(points.T)
        if not (allows_prefix and _is_covered_by_prefix(cloud, count)):
            farthest_points(cloud, indices)
    return indices


def _is_covered_by_prefix(cloud: Array, count: int) -> bool:
    prefix = np.ascontiguousarray(cloud[:, :count])
    own_gaps, later_gaps = (
        _measure_gaps(prefix, cloud, np.linspace(first, last, probe_count).astype(np.int64))
        for first, last in ((0, count - 1), (count, cloud.shape[1] - 1))
        if (probe_count := min(last + 1 - first, _PROBE_COUNT))
    )
    noise = _MEAN_RATIO_NOISE / np.sqrt(min(len(own_gaps), len(later_gaps)))
    distant_count = (later_gaps > _MAX_GAP_RATIO * own_gaps.max()).sum()
    is_as_near = later_gaps.mean() <= (_MAX_MEAN_RATIO + noise) * own_gaps.mean()
    return bool(is_as_near and distant_count <= _MAX_STRAY_PROBES)


@kernel
def _measure_gaps(prefix: Array, cloud: Array, probes: Array) -> Array:
    """Return each probe's distance to the nearest other point of the `(3, n)` prefix."""
    gaps = np.empty(len(probes), f32)
    far = f32(16).view(np.int32)
    for index in range(len(probes)):
        probe, nearest = probes[index], far
        x, y, z = cloud[0, probe], cloud[1, probe], cloud[2, probe]
        for other in range(prefix.shape[1]):
            dx, dy, dz = prefix[0, other] - x, prefix[1, other] - y, prefix[2, other] - z
            bits = f32(dx * dx + dy * dy + dz * dz).view(np.int32)
            nearest = min(nearest, far if other == probe else bits)
        gaps[index] = np.sqrt(np.int32(nearest).view(f32))
    return gaps
