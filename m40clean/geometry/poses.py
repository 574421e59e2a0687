"""The turns that might bring a shape into the pose of others. Y is up."""

import itertools
import threading
from functools import cache

import numpy as np

from m40clean.geometry.harmonics import DEGREES, band, cube_directions, rotation_blocks
from m40clean.ops.jit import Array
from m40clean.shapes import rotation

X, Y, Z = np.eye(3)
SIDES = np.array([Y, X, Z, -Y, -X, -Z])
YAW, TIPPED, FREE, CONTROL = 4, 5, 6, 7
"""After the four quarter turns about y, `candidate_poses` has the best other turn about y, the
best that puts another side down, the best of all, and one fixed tilt that suits no shape."""
_BUILDING = threading.Lock()  # Else every thread would build the grids at once.


class _Turns:
    def __init__(self, rotations: list[Array]) -> None:
        self.rotations = np.array(rotations)
        self._blocks = rotation_blocks(self.rotations)
        self._flat = np.hstack([block.reshape(len(rotations), -1) for block in self._blocks])

    def apply(self, shapes: Array, choices: Array) -> tuple[Array, Array]:
        """Give each of `(n, spheres, coefficients)` shapes its chosen turn; also the turns."""
        parts = [shapes[..., band(d)] @ self._blocks[d][choices] for d in DEGREES]
        return np.concatenate(parts, axis=2), self.rotations[choices]

    def best(
        self, shapes: Array, targets: Array, allowed: Array | bool = True
    ) -> tuple[Array, Array]:
        """Like `apply`, with the turn that brings each shape closest to its target."""
        products = [shapes[..., band(d)].mT @ targets[..., band(d)] for d in DEGREES]
        agreement = np.hstack([p.reshape(len(shapes), -1) for p in products]) @ self._flat.T
        return self.apply(shapes, np.where(allowed, agreement, -np.inf).argmax(axis=1))


def candidate_poses(shapes: Array, targets: Array, tops: Array) -> tuple[Array, Array]:
    """Eight poses of each shape: `(n, 8, spheres, coefficients)`, and the `(n, 8, 3, 3)` turns.

    `tops` `(n,)` are the `SIDES` that tipping is to bring up.
    """
    with _BUILDING:
        quarters, yaws, tipped, coarse, fine, control = _grids()
    poses = [quarters.apply(shapes, np.full(len(shapes), quarter)) for quarter in range(4)]
    puts_top_up = SIDES[tops] @ tipped.rotations[:, 1].T > 0.5
    poses += [yaws.best(shapes, targets), tipped.best(shapes, targets, puts_top_up)]
    free, turn = coarse.best(shapes, targets)
    for _ in range(2):
        free, step = fine.best(free, targets)
        turn = step @ turn
    poses += [(free, turn), control.apply(shapes, np.zeros(len(shapes), int))]
    coefficients, turns = zip(*poses, strict=True)
    return np.stack(coefficients, axis=1), np.stack(turns, axis=1)


def angle_of(turn: Array) -> Array:
    """The degrees of `(..., 3, 3)` rotations."""
    return np.degrees(np.arccos(np.clip((np.trace(turn, axis1=-2, axis2=-1) - 1) / 2, -1, 1)))


def axis_turns(turn: Array, up: str) -> str:
    """A rotation as a manifest writes it, in a frame where `up` is up: `y:90`, or `x:90 y:30`."""
    names, signs = ("xyz", (1, 1, 1)) if up == "y" else ("xzy", (-1, 1, 1))
    # As turns about x, then z, then y; of the two ways to do that, the one with fewer.
    options: list[list[str]] = []
    for flip in (1, -1):
        level = flip * np.hypot(turn[1, 1], turn[1, 2])
        about_z = np.arctan2(turn[1, 0], level)
        about_x = np.arctan2(-flip * turn[1, 2], flip * turn[1, 1]) if abs(level) > 1e-6 else 0.0
        rest = turn @ (rotation(Z, np.degrees(about_z)) @ rotation(X, np.degrees(about_x))).T
        angles = {0: about_x, 2: about_z, 1: np.arctan2(rest[0, 2], rest[0, 0])}
        steps = {
            names[axis]: round(signs[axis] * np.degrees(a)) % 360 for axis, a in angles.items()
        }
        options.append([f"{name}:{degrees}" for name, degrees in steps.items() if degrees])
    return " ".join(options[len(options[1]) < len(options[0])])


@cache
def _grids() -> tuple[_Turns, ...]:
    @cache
    def about_y(step: int) -> list[Array]:
        return [rotation(Y, degrees) for degrees in range(0, 360, step)]

    sides = [rotation(X, 90), rotation(X, 180), rotation(X, 270), rotation(Z, 90), rotation(Z, 270)]
    # A half turn about the bisector takes each direction to y.
    bisectors = [axis if axis.any() else X for axis in cube_directions(3) + Y]
    tilts = [rotation(axis / np.linalg.norm(axis), 180) for axis in bisectors]
    small = itertools.product(*([rotation(a, d) for d in range(-8, 9, 4)] for a in (X, Y, Z)))
    return (
        _Turns(about_y(90)),
        _Turns([turn for turn in about_y(3) if abs(turn[0, 0] * turn[0, 2]) > 0.1]),
        _Turns([turn @ side for side in sides for turn in about_y(90)]),
        _Turns([turn @ tilt for tilt in tilts for turn in about_y(20)]),
        _Turns([a @ b @ c for a, b, c in small]),
        _Turns([rotation(X, 40) @ rotation(Z, 35)]),
    )
