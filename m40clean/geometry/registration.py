"""Find the similarity that lays one canonical cloud on another, in any pose."""

import itertools
from functools import cache

import numpy as np

from m40clean.geometry.harmonics import cube_directions
from m40clean.geometry.icp import Cells, advance, match_patches
from m40clean.geometry.patches import SLIDE, Surface
from m40clean.ops.jit import Array, f32, kernel
from m40clean.shapes import rotation

# Principal axes whose variances (which sum to 1) are closer than this may be any in their plane.
_AMBIGUOUS = 0.08
_SWEEP_DEGREES = 18

# Every start runs the first round; each later round gives more points to fewer poses. A pose
# stays while its cost is at most `margin` above the best, and the pair is given up once the best
# exceeds `limit`. Both are multiples of what two samplings of one surface would cost.
_ROUNDS = np.array(
    [
        # points, steps, slide, reach, keep, margin, limit
        (16, 0, 1.0, 0.1, 128, 1.6, 4.0),
        (48, 3, 0.3, 0.1, 32, 0.8, 1.65),
        (128, 2, 0.1, 0.04, 16, 0.4, 1.4),
        (512, 3, 0.1, 0.03, 4, 0.08, 1.2),
        (2048, 4, SLIDE, 0.008, 1, 0.0, 1.3),
    ]
)
# Between meshes, the samples may miss the detail that tells two poses apart, so more are kept
# for the exact surfaces to choose from; and pairs that are merely near must get through.
_MESH_ROUNDS = np.array(
    [
        (16, 0, 1.0, 0.1, 128, 1.6, 4.0),
        (48, 3, 0.3, 0.1, 32, 0.8, 1.65),
        (128, 2, 0.1, 0.04, 24, 0.4, 1.5),
        (512, 3, 0.05, 0.015, 24, 0.25, 1.5),
    ]
)
_SLACK = 0.005  # Lets dense clouds keep the pairs that are within 1%, though they can tell.


def register(
    moving: Surface, fixed: Surface, cells: Cells, spreads: Array, mirror: bool, mesh: bool
) -> Array:
    """`(k, 4, 4)` poses of `moving` on `fixed`, best first; none if they clearly differ.

    `cells` are those of `fixed`, and `spreads` `(3,)` the clouds' standard deviations along
    their principal axes. With `mesh`, an exact surface will judge the poses; else there is one.
    """
    first, second, third = (spreads**2).tolist()
    poses = _starts(
        first - second < _AMBIGUOUS, second - third < _AMBIGUOUS, first - third < _AMBIGUOUS, mirror
    ).copy()
    spacing, usual = fixed.spacing + _SLACK, fixed.usual + _SLACK
    rounds = _MESH_ROUNDS if mesh else _ROUNDS
    return poses[: _search(moving.patches, cells, poses, spacing, usual, rounds)]


@cache
def _starts(
    major_ambiguous: bool, minor_ambiguous: bool, all_ambiguous: bool, mirror: bool
) -> Array:
    """`(k, 4, 4)` poses that cover what the principal axes leave open."""
    signs = [s for s in itertools.product((1.0, -1.0), repeat=3) if (np.prod(s) < 0) == mirror]
    x_axis, _, z_axis = np.eye(3)
    angles = range(_SWEEP_DEGREES, 180, _SWEEP_DEGREES)
    turns = [np.eye(3)]
    if major_ambiguous:
        turns += [rotation(z_axis, angle) for angle in angles]
    if all_ambiguous:
        # A half turn about the bisector takes the z axis to each direction of a hemisphere.
        bisectors = cube_directions(3)[:27] + z_axis
        tilts = [rotation(axis / np.linalg.norm(axis), 180) for axis in bisectors]
        turns += [tilt @ turn for tilt in tilts for turn in turns]
    if minor_ambiguous:
        turns += [rotation(x_axis, angle) for angle in angles]
    poses = np.tile(np.eye(4), (len(turns) * len(signs), 1, 1))
    poses[:, :3, :3] = [turn * sign for turn in turns for sign in signs]
    return poses


@kernel
def _search(
    moving: Array, cells: Cells, poses: Array, spacing: float, usual: float, rounds: Array
) -> int:
    """Run the rounds on `poses` `(k, 4, 4)`; return how many are left, which stand first."""
    alive = len(poses)
    costs = np.empty(alive)
    for stage in range(len(rounds)):
        points, steps, slide, reach, keep, margin, limit = rounds[stage]
        matches = np.empty((9, min(int(points), moving.shape[1])), f32)
        for k in range(alive):
            for _ in range(max(int(steps), 1)):
                costs[k] = match_patches(moving, cells, poses[k], slide, matches)
                if steps:
                    advance(poses[k], matches, reach, 0.1 * slide)
        expected = usual + (spacing - usual) * (slide**0.5 - SLIDE**0.5) / (1 - SLIDE**0.5)
        kept = 0
        while kept < min(keep, alive):
            best = kept
            for k in range(kept, alive):
                best = k if costs[k] < costs[best] else best
            if kept == 0 and costs[best] > limit * expected:
                return 0
            if kept and costs[best] > costs[0] + margin * expected:
                break
            _swap(poses, costs, kept, best)
            kept += 1
            for k in range(alive - 1, kept - 1, -1):
                if _squared_difference(poses[k], poses[kept - 1]) < 0.02:
                    alive -= 1
                    _swap(poses, costs, k, alive)
        alive = kept
    return alive


@kernel
def _swap(poses: Array, costs: Array, a: int, b: int) -> None:
    costs[a], costs[b] = costs[b], costs[a]
    for i in range(3):
        for j in range(4):
            poses[a, i, j], poses[b, i, j] = poses[b, i, j], poses[a, i, j]


@kernel
def _squared_difference(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(3):
        for j in range(4):
            total += (a[i, j] - b[i, j]) ** 2
    return total
