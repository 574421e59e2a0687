"""A shape as its distance field on concentric spheres, in spherical harmonics.

After Kazhdan, Funkhouser and Rusinkiewicz (2003). A rotation of the shape only mixes the
coefficients within each degree, so shapes can be compared in every pose at little cost.
"""

from functools import cache

import numpy as np

from m40clean.ops.cpu import nearest_neighbours
from m40clean.ops.jit import Array, f32

RADII = np.array([0.4, 0.7, 1.0, 1.3, 1.7, 2.2])
DEGREES = range(9)
_STEPS = 5
FIELD_SHAPE = (len(RADII), 6 * _STEPS**2)
_SOFTENING = 0.1  # Distances below the point spacing are mostly sampling noise.


def cube_directions(steps: int) -> Array:
    """`(6 * steps**2, 3)` unit vectors, evenly spread; the first half lie on the positive faces.

    The set has the symmetry of a cube, so it is the same whichever way principal axes point.
    """
    slopes = np.tan((np.arange(steps) + 0.5) / steps * np.pi / 2 - np.pi / 4)
    face = np.array([(1.0, u, v) for u in slopes for v in slopes])
    faces = np.concatenate([np.roll(face, shift, axis=1) for shift in range(3)])
    faces /= np.linalg.norm(faces, axis=1, keepdims=True)
    return np.concatenate([faces, -faces])


_DIRECTIONS = cube_directions(_STEPS)
_NODES = np.ascontiguousarray((RADII[:, None, None] * _DIRECTIONS).reshape(-1, 3).T, f32)


def distance_field(cloud: Array) -> Array:
    """`FIELD_SHAPE` float32 distances to a centred `(3, n)` cloud of radius 1."""
    return np.hypot(nearest_neighbours(cloud, _NODES, 1)[1].reshape(FIELD_SHAPE), f32(_SOFTENING))


def band(degree: int) -> slice:
    """Where a degree's coefficients are."""
    return slice(degree**2, (degree + 1) ** 2)


@cache
def analysis() -> Array:
    """`(directions, coefficients)`: from a sphere's samples to its weighted coefficients."""
    weights = np.concatenate([np.full(2 * d + 1, np.sqrt(max(d, 0.25))) for d in DEGREES])
    return np.linalg.pinv(_harmonics(_DIRECTIONS)).T * weights


def rotation_blocks(rotations: Array) -> list[Array]:
    """Per degree `(k, m, m)`: a row of coefficients times this is that of the turned shape."""
    here = _harmonics(_DIRECTIONS)
    # The turned shape has at each direction what the shape had where that came from.
    there = _harmonics(_DIRECTIONS @ rotations)
    return [
        (np.linalg.pinv(here[:, band(d)]) @ there[..., band(d)]).mT.astype(f32) for d in DEGREES
    ]


def _harmonics(directions: Array) -> Array:
    """`(..., coefficients)` real spherical harmonics, each with a mean square of 1."""
    x, y, z = np.moveaxis(directions, -1, 0)
    values = np.empty((len(DEGREES) ** 2, *z.shape))
    for order in DEGREES:
        wave = (x + 1j * y) ** order * np.sqrt(2 if order else 1)
        start = np.sqrt(np.prod([(2 * k + 1) / (2 * k) for k in range(1, order + 1)]))
        before, legendre, factor = np.zeros_like(z), np.full_like(z, start), np.inf
        for degree in DEGREES[order:]:
            if degree > order:
                previous, factor = factor, np.sqrt((4 * degree**2 - 1) / (degree**2 - order**2))
                before, legendre = legendre, factor * (z * legendre - before / previous)
            values[degree**2 + degree - order] = legendre * wave.imag
            values[degree**2 + degree + order] = legendre * wave.real
    return np.moveaxis(values, 0, -1)
