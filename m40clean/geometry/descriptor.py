"""A vector that is the same for a shape in any pose, to propose pairs for registration.

For each degree of the shape's harmonics, the inner products between the spheres survive every
rotation and mirror. Their matrix square root makes the Euclidean distance between two
descriptors behave like the distance between the aligned fields.
"""

from functools import cache

import numpy as np

from m40clean.geometry.harmonics import DEGREES, FIELD_SHAPE, RADII, analysis, band, distance_field
from m40clean.ops.jit import Array, f32

_ROWS, _COLUMNS = np.triu_indices(len(RADII))
_WEIGHTS = np.where(_ROWS == _COLUMNS, 1, np.sqrt(2))
DESCRIPTOR_SIZE = len(RADII) + DEGREES[-1] * len(_ROWS)


def describe(cloud: Array) -> Array:
    """`(DESCRIPTOR_SIZE,)` float32 for a canonical `(3, n)` cloud."""
    coefficients = distance_field(cloud) @ _by_degree()
    values, vectors = np.linalg.eigh(coefficients[1:] @ coefficients[1:].mT)
    roots = (vectors * np.sqrt(np.maximum(values, 0))[:, None]) @ vectors.mT
    triangles = roots[:, _ROWS, _COLUMNS] * _WEIGHTS
    return np.concatenate([coefficients[0, :, 0], triangles.ravel()], dtype=f32)


@cache
def _by_degree() -> Array:
    """`(degrees, directions, coefficients)`: the analysis, padded to one width."""
    padded = np.zeros((len(DEGREES), FIELD_SHAPE[1], 2 * DEGREES[-1] + 1))
    for degree in DEGREES:
        padded[degree, :, : 2 * degree + 1] = analysis()[:, band(degree)]
    return padded
