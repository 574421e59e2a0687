"""Tell normals that follow from a mesh's faces from those that carry information of their own."""

from collections.abc import Iterator

import numpy as np

from m40clean.shapes import Array, Shape

# Exporters write normals with as few as four decimals, from coordinates that they round too.
_MAX_DEVIATION = 0.01
# Relative to the size of the mesh: rounding decides the direction of a thinner triangle.
_MIN_TRIANGLE_HEIGHT = 1e-4
# A shorter normal is a sum over opposite faces, whose direction is noise.
_MIN_RELATIVE_LENGTH = 0.01


def are_derived_normals(shape: Shape, normals: Array) -> bool:
    """Return whether each corner has its face's normal, or a usual mean of those at its vertex.

    Args:
        shape: A mesh.
        normals: (N, 3) normals at its points. A zero or NaN normal counts as missing.
    """
    assert shape.faces is not None
    points = shape.points.astype(np.float64)
    corners = (points - points[0])[shape.faces] / np.ptp(points, axis=0).max()
    edges = np.roll(corners, -1, axis=1) - corners
    area_vectors = np.cross(edges[:, 0], edges[:, 1])
    lengths = np.linalg.norm(edges, axis=2).max(axis=1)
    is_sliver = np.linalg.norm(area_vectors, axis=1) <= _MIN_TRIANGLE_HEIGHT * lengths
    finite_normals = np.nan_to_num(normals.astype(np.float64), posinf=0, neginf=0)
    normal_lengths = np.linalg.norm(finite_normals, axis=1)
    is_missing = normal_lengths <= _MIN_RELATIVE_LENGTH * np.median(normal_lengths)
    given = _normalize(finite_normals)[shape.faces]
    is_explained = is_sliver[:, None] | is_missing[shape.faces]
    for expected in _list_usual_normals(shape, edges, area_vectors):
        is_explained |= np.linalg.norm(given - expected, axis=2) < _MAX_DEVIATION
        if is_explained.all():
            return True
    return False


def _list_usual_normals(shape: Shape, edges: Array, area_vectors: Array) -> Iterator[Array]:
    """Yield `(m, 1 or 3, 3)` corner normals: flat, then weighted by angle, area and count."""
    assert shape.faces is not None
    face_normals, directions = _normalize(area_vectors)[:, None], _normalize(edges)
    yield face_normals
    angles = np.arccos(np.clip(-np.vecdot(directions, np.roll(directions, 1, axis=1)), -1, 1))
    welded_faces = np.unique(shape.points, axis=0, return_inverse=True)[1][shape.faces]
    for faces in (welded_faces, shape.faces):
        for terms in (angles[..., None] * face_normals, area_vectors[:, None], face_normals):
            sums = np.zeros((len(shape.points), 3))
            np.add.at(sums, faces, terms)
            yield _normalize(sums)[faces]


def _normalize(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-300)
