"""A description of an upright shape that ignores its heading, and that no label has shaped."""

import numpy as np

from m40clean.ops.cpu import nearest_neighbours
from m40clean.shapes import Array

_LEVELS = 10
_NODES = (np.indices((5, 7, 5)).reshape(3, -1) / [[4], [6], [4]]).astype(np.float32)
LAYERS_SHAPE = (3, 5, 12)
PROFILE_BLOCKS = (60, 60, 90, 30, 30, 175, 3)
"""The sizes of its parts, each of which measures one kind of thing."""


def profile(points: Array, normals: Array) -> Array:
    """A float32 vector, for `(3, n)` centred points of radius 1, y up, and normals."""
    x, y, z = points
    # The heading is taken from the walls where there are any, else from the plan's long axis.
    walls = ((normals[0] + 1j * normals[2]) ** 4).mean()
    plan = x + 1j * z
    angle = np.angle(walls) / 4 if abs(walls) > 0.1 else np.angle((plan**2).mean()) / 2
    plan, facing = plan * np.exp(-1j * angle), (normals[0] + 1j * normals[2]) * np.exp(-1j * angle)
    if np.ptp(plan.imag) > np.ptp(plan.real):
        plan, facing = plan * 1j, facing * 1j
    axes = np.stack([plan.real, y, plan.imag])
    low, sides = axes.min(axis=1, keepdims=True), np.ptp(axes, axis=1, keepdims=True) + 1e-3
    unit = (axes - low) / sides
    # Of front and back, the back is the taller; of left and right, the heavier comes first.
    length = unit[0] if unit[0].mean() < 0.5 else 1 - unit[0]
    depth = unit[2] if ((unit[2] - 0.5) * unit[1] ** 2).mean() > 0 else 1 - unit[2]
    height, out = unit[1], np.hypot(length - 0.5, depth - 0.5) * np.sqrt(2)
    lean = np.abs([facing.real, normals[1], facing.imag])
    direction = (
        np.where(
            lean.max(axis=0) > 0.97, lean.argmax(axis=0), 3 + (lean[1] > 0.3) + (lean[1] > 0.8)
        )
        / 6
        + 0.01
    )

    def shares(*columns: tuple[Array, int]) -> Array:
        cells = np.zeros(len(x), np.int64)
        for values, count in columns:
            cells = cells * count + np.minimum((values * count).astype(np.int64), count - 1)
        return np.sqrt(np.bincount(cells, minlength=np.prod([c for _, c in columns])) / len(x))

    box = np.array([length, height, depth], np.float32)
    gaps = nearest_neighbours(box * sides.astype(np.float32), _NODES * sides.astype(np.float32), 1)[
        1
    ]
    aside = np.abs(length - 0.5) * 2
    blocks = [
        shares((height, _LEVELS), (direction, 6)),
        shares((height, _LEVELS), (out, 6)),
        shares((aside, 3), (height, 6), (depth, 5)),
        shares((depth, 5), (direction, 6)),
        shares((aside, 5), (direction, 6)),
        np.sqrt(gaps[:, 0]),
        np.log(sides[:, 0] + 0.1),
    ]
    return np.concatenate(blocks, dtype=np.float32)


def layers(points: Array, normals: Array) -> Array:
    """`LAYERS_SHAPE`: how a shape would be built up if each axis were up, for `(3, n)` points.

    Per layer: its level surfaces, its other surfaces, how far out these lie, and the proportions.
    """
    sides = np.ptp(points, axis=1) + 1e-3
    unit, count = (points - points.min(axis=1, keepdims=True)) / sides[:, None], LAYERS_SHAPE[2]
    result = np.empty(LAYERS_SHAPE, np.float32)
    for axis, others in enumerate(([1, 2], [0, 2], [0, 1])):
        layer, level = (unit[axis] * count).astype(np.int64), np.abs(normals[axis]) > 0.95
        held, flat = np.bincount(layer, minlength=count), np.bincount(layer, level, count)
        out = np.bincount(layer, np.abs(unit[others] - 0.5).max(axis=0), count) / (held + 1)
        proportions = np.log(sides[axis] / np.sort(sides[others]))
        result[axis, :3] = np.sqrt(flat / len(layer)), np.sqrt((held - flat) / len(layer)), out
        result[axis, 3:] = 0.06 * np.clip(proportions, -2, 2)[:, None]
    return result
