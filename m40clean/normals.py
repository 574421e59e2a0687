"""Recognize normals among the columns and arrays of a file, since only they rotate with a shape."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

_X_COMPONENT = re.compile(r"(n_?|.*norm(?:al)?s?[_.:]?)(x|0)")
_ARRAY_NAME = re.compile(r"(?i)normals?(?![a-z])|^(?:norms?|nrms?|v?n)$")
_LENGTH_TOLERANCE, _MIN_UNIT_SHARE = 0.02, 0.9
# Pure colors are unit vectors too. They are few, and their points do not lie in one plane.
_MAX_PURE_COLORS, _MIN_PLANE_POINTS, _MAX_PLANE_THICKNESS = 8, 4, 0.05


def find_normal_names(names: Collection[str]) -> list[list[str]]:
    """Return each triple of lower-case column names such as `nx ny nz` or `normal_x ...`."""
    matches = filter(None, map(_X_COMPONENT.fullmatch, names))
    triples = ([m[1] + axis for axis in ("xyz" if m[2] == "x" else "012")] for m in matches)
    return [triple for triple in triples if all(name in names for name in triple)]


def is_normal_array(name: str, array: NDArray[Any]) -> bool:
    """Return whether an array such as `normals` or `face_normal` holds 3D normals."""
    holds_vectors = 3 in array.shape and array.dtype.kind in "fi"
    return holds_vectors and bool(_ARRAY_NAME.search(name.rpartition("/")[2]))


def find_normal_columns(table: NDArray[Any]) -> list[int]:
    """Return the three columns of normals in an `(n, c)` table that starts with x, y, z, or []."""
    candidates = [
        list(range(start, start + 3))
        for start in range(3, table.shape[1] - 2)
        if _are_unit_vectors(table[:, start : start + 3])
    ]
    # A triple that overlaps the normals can have unit length as well, but less exactly.
    candidates.sort(
        key=lambda columns: (columns[0] % 3 != 0, _measure_length_error(table, columns))
    )
    signed = (columns for columns in candidates if (table[:, columns] < 0).any())
    planar = (c for c in candidates if not _are_pure_colors(table[:, :3], table[:, c]))
    return next(signed, None) or next(planar, [])


def _compute_lengths(vectors: NDArray[Any]) -> NDArray[Any]:
    """Return the lengths of the `(n, 3)` vectors that are not missing, as NaN or as zero."""
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(vectors.astype(np.float64), axis=1)
    return lengths[lengths > 0]


def _are_unit_vectors(vectors: NDArray[Any]) -> bool:
    is_unit = np.abs(_compute_lengths(vectors) - 1) < _LENGTH_TOLERANCE
    return bool(is_unit.sum() > max(_MIN_UNIT_SHARE * len(is_unit), len(vectors) / 10))


def _measure_length_error(table: NDArray[Any], columns: list[int]) -> float:
    return float(np.abs(_compute_lengths(table[:, columns]) - 1).mean())


def _are_pure_colors(points: NDArray[Any], vectors: NDArray[Any]) -> bool:
    directions = np.unique(vectors[np.isfinite(vectors).all(axis=1)], axis=0)
    if len(directions) > _MAX_PURE_COLORS:
        return False
    max_thickness = _MAX_PLANE_THICKNESS * np.ptp(points, axis=0).max()
    heights = (points[(vectors == direction).all(axis=1)] @ direction for direction in directions)
    return any(len(h) >= _MIN_PLANE_POINTS and np.ptp(h) > max_thickness for h in heights)
