"""The first and second moments of a mesh's surface, or of all points of a cloud."""

import numpy as np

from m40clean.geometry.mesh import measure
from m40clean.shapes import Array, Shape


def compute_moments(shape: Shape) -> tuple[Array, Array]:
    """Return the `(3,)` centroid and `(3,)` principal standard deviations, in ascending order."""
    if shape.faces is None:
        coordinates = np.array(shape.points.T, np.float64, order="C")
        center = coordinates.mean(axis=1)
        coordinates -= center[:, None]
        covariance = coordinates @ coordinates.T / len(shape.points)
    else:
        mesh = measure(shape)
        center, covariance = mesh.to_source[:3, 3], mesh.covariance * mesh.to_source[0, 0] ** 2
    return center, np.sqrt(np.maximum(np.linalg.eigvalsh(covariance), 0))
