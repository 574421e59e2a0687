"""Gaps between the parts of a cloud, and parts that lie far out."""

import numpy as np

from m40clean.ops.cpu import FARTHEST_KEY, INDEX_MASK, pack, packed_distance
from m40clean.ops.jit import Array, f32, kernel

_PART_SHARE = 0.08
_BULK_PERCENT = 94


def widest_gap(cloud: Array) -> tuple[float, int]:
    """The widest gap that cuts a `(3, n)` cloud into several sizeable parts, and their number."""
    steps = _spanning_steps(np.ascontiguousarray(cloud, f32))
    # In the order in which a spanning tree reaches them, the points of a part are contiguous.
    size = max(int(_PART_SHARE * len(steps)), 2)
    if len(steps) < 3 * size:
        return 0.0, 1
    inside = np.lib.stride_tricks.sliding_window_view(steps[1:], size - 1).max(axis=1)
    # `inside[i]` is the gap at which `size` points from i on hang together. A step parts two such
    # runs if it is wider than the tightest one before it and the tightest one after it.
    before = np.minimum.accumulate(inside)[:-size]
    after = np.minimum.accumulate(inside[::-1])[::-1][size:]
    cuts = steps[size : size + len(before)]
    gap = float(cuts[cuts > np.maximum(before, after)].max(initial=0))
    lengths = np.diff(np.flatnonzero(steps >= gap / 2), prepend=0, append=len(steps))
    return gap, max(int((lengths >= size).sum()), 2) if gap else 1


def overreach(samples: Array, extremes: Array) -> tuple[float, float]:
    """How far `(3, m)` extremes reach, in radii of the bulk of `(3, n)` fair samples.

    Also the widest empty stretch on the way out, in the same unit.
    """
    count = samples.shape[1]
    centre = np.partition(samples, count // 2)[:, count // 2, None]
    radii = np.sort(np.linalg.norm(samples - centre, axis=0))
    outer = radii[count * _BULK_PERCENT // 100 :]
    furthest = max(np.linalg.norm(extremes - centre, axis=0).max(), outer[-1])
    bulk = max(outer[0], 1e-9 * furthest)
    return float(furthest / bulk), float(np.diff(outer, append=furthest).max() / bulk)


@kernel
def _spanning_steps(cloud: Array) -> Array:
    """Prim's algorithm: the length of the edge that brings in each next point."""
    x, y, z = cloud[0], cloud[1], cloud[2]
    keys, steps = np.full(len(x), FARTHEST_KEY, np.int32), np.full(len(x), 0, f32)
    reached = np.full(len(x), 0, np.int32)
    last = 0
    for step in range(1, len(x)):
        px, py, pz, reached[last] = x[last], y[last], z[last], FARTHEST_KEY
        nearest = np.int32(FARTHEST_KEY)
        for j in range(len(x)):
            dx, dy, dz = x[j] - px, y[j] - py, z[j] - pz
            keys[j] = max(min(keys[j], pack(dx * dx + dy * dy + dz * dz, j)), reached[j])
            nearest = min(nearest, keys[j])
        last, steps[step] = int(nearest & INDEX_MASK), packed_distance(nearest)
    return steps
