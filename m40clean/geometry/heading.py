"""Which shapes are a quarter turn off the heading that a set of others share.

Version v4 is defined by this file, so its results must never change. It has no randomness and
works on counts of points in cells, which makes it the same on every machine.
"""

from collections.abc import Sequence

import numpy as np

from m40clean.shapes import Array, rotation

_CELLS = 16
_NEAREST = 3
_BETTER_PERCENT = 80
_PARTITIONS = [
    (1, 1, 32),
    (32, 1, 1),
    (1, 1, 8),
    (8, 1, 1),
    (2, 1, 2),
    (1, 4, 8),
    (8, 4, 1),
    (4, 4, 4),
]
FRONT_SIZE = int(np.prod(_PARTITIONS, axis=1).sum())
_RIDGE = 2.0
_UP = np.array([0.0, 1.0, 0.0])


def quarter_turns(shapes: Sequence[Array], references: Sequence[Array]) -> list[int]:
    """For each `(n, 3)` cloud, y up, the right-handed turn that it needs: 0, 90 or 270 degrees.

    A shape is turned if that brings it clearly closer to its nearest references. Which way is
    learnt from how the references' fronts differ from their backs.
    """
    known = np.array([_distance_field(points).ravel() for points in references], np.float64)
    fronts = np.array([front_less_back(points) for points in references])
    gram = fronts @ fronts.T + _RIDGE * np.eye(len(fronts))
    facing = fronts.T @ np.linalg.solve(gram, np.ones(len(fronts)))
    norms = (known**2).sum(axis=1)
    turns = []
    for points in shapes:
        field = _distance_field(points)
        turned = np.array([np.rot90(field, q, axes=(2, 0)).ravel() for q in range(4)], np.float64)
        # Sums of products of such small whole numbers are exact in float64, in any order.
        squares = (turned**2).sum(axis=1)[:, None] + norms - 2 * turned @ known.T
        costs = np.sort(squares, axis=1)[:, :_NEAREST].sum(axis=1)
        if 100 * costs[1::2].min() < _BETTER_PERCENT * costs[::2].min():
            forwards = front_less_back(points @ rotation(_UP, 90).T) @ facing
            turns.append(90 if round(forwards, 9) >= 0 else 270)
        else:
            turns.append(0)
    return turns


def _cells(points: Array, counts: Array, stretch: bool) -> Array:
    """`(n, 3)` cells of a grid over the shape's box, or over the cube around it."""
    points = np.ascontiguousarray(points.T, np.float64)
    low, high = points.min(axis=1), points.max(axis=1)
    size = np.maximum((high - low) if stretch else (high - low).max(), 1e-300)
    cells = np.floor(((points.T - (low + high) / 2) / size + 0.5) * counts)
    return np.clip(cells.astype(np.int64), 0, counts - 1)


def _distance_field(points: Array) -> Array:
    """`(cells, cells, cells)` city-block steps to the nearest cell with a point."""
    steps = np.full((_CELLS,) * 3, 3 * _CELLS, np.int8)
    steps[tuple(_cells(points, np.full(3, _CELLS), stretch=False).T)] = 0
    apart = np.abs(np.arange(_CELLS)[:, None] - np.arange(_CELLS)).astype(np.int8)
    for _ in range(3):
        # An axis at a time; each pass moves its axis to the back.
        steps = np.moveaxis((steps[None] + apart[:, :, None, None]).min(axis=1), 0, 2).copy()
    return steps


def front_less_back(points: Array) -> Array:
    """A unit vector of point counts, less those after a half turn."""
    finest = _cells(points, np.full(3, 32), stretch=True)
    parts = []
    for partition in _PARTITIONS:
        cells = np.ravel_multi_index(tuple((finest * partition // 32).T), partition)
        counts = np.bincount(cells, minlength=np.prod(partition)).reshape(partition)
        parts.append((counts - counts[::-1, :, ::-1]).ravel())
    vector = np.concatenate(parts)
    return vector / max(float(np.linalg.norm(vector)), 1)
