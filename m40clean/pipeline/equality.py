"""Decide whether two whole objects are exact copies, and if not, what differs."""

from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from m40clean.content import COLORS, NORMALS, TEXTURE_COORDINATES, Content, Fields
from m40clean.datasets.base import StoredContent
from m40clean.errors import BrokenShape
from m40clean.shapes import Array, Shape, transform_points

GEOMETRY = "geometry"
# What saving in another format does to a value. Every other field must be equal.
_FIELD_TOLERANCES = {NORMALS: 3e-3, COLORS: 1e-5, TEXTURE_COORDINATES: 1e-5}
_NAN_CODE = 1e6
# The number of a symmetric shape's poses under which its fields are compared.
_MAX_POSES = 48


class Equality(NamedTuple):
    differences: tuple[str, ...]
    """The names of what differs or cannot be compared; empty for exact copies."""
    transform: Array | None = None
    """`(4, 4)` rigid motion from the first to the second, if their geometry is equal."""
    residual: float = 0.0
    """The greatest distance between corresponding vertices, in RMS radii."""


def compare_objects(
    first: StoredContent, second: StoredContent, rough_transform: Array | None = None
) -> Equality:
    """Compare two objects. `rough_transform` is a `(4, 4)` registration, if there is one."""
    if first.shape.key == second.shape.key:
        return Equality(_list_unequal(first.attachments, second.attachments), np.eye(4))
    try:
        return _compare_contents(first.decode(), second.decode(), rough_transform)
    except BrokenShape:
        return Equality(("data that cannot be read",))


def _compare_contents(first: Content, second: Content, rough_transform: Array | None) -> Equality:
    # SciPy is slow to import, and most small audits have no candidate.
    from m40clean.geometry.congruence import find_congruences

    if (first.shape.faces is None) != (second.shape.faces is None):
        return Equality((GEOMETRY,))
    errors = first.min_rounding_error, second.min_rounding_error
    congruences = find_congruences(first.shape, second.shape, errors, rough_transform)
    if (best := next(congruences, None)) is None:
        return Equality((GEOMETRY,))
    first_fields, second_fields = _get_informative_fields(first), _get_informative_fields(second)
    differences = [
        *_list_unequal(first.metadata, second.metadata),
        *sorted(first_fields.keys() ^ second_fields.keys()),
        *(f"{name} (not interpreted)" for name in first.uninterpreted + second.uninterpreted),
    ]
    values = {
        name: (first_fields[name], second_fields[name])
        for name in sorted(first_fields.keys() & second_fields.keys())
    }
    # Unequal sets of values show under any pose, and spare the search through all of them.
    differences += [n for n in values if n != NORMALS and not _have_equal_values(n, *values[n])]
    if not differences:
        varying = {
            name: pair
            for name, pair in values.items()
            if name == NORMALS or any((side != side[0]).any() for side in pair)
        }
        for congruence in islice(chain([best], congruences), _MAX_POSES):
            if not varying or _match_fields(first.shape, second.shape, varying, *congruence[:2]):
                return Equality((), congruence.transform, congruence.residual)
        differences = [
            name
            for name in varying
            if not _match_fields(first.shape, second.shape, {name: varying[name]}, *best[:2])
        ] or list(varying)
    return Equality(tuple(dict.fromkeys(differences)), best.transform, best.residual)


def _list_unequal(first: dict[str, str], second: dict[str, str]) -> tuple[str, ...]:
    return tuple(sorted({name for name, _ in first.items() ^ second.items()}))


def _get_informative_fields(content: Content) -> Fields:
    """Return `(n, k)` fields, without normals that an exporter computed from the faces."""
    from m40clean.geometry.mesh_normals import are_derived_normals

    fields = {name: values.reshape(len(values), -1) for name, values in content.fields.items()}
    if NORMALS in fields and content.shape.faces is not None:
        is_derived = fields[NORMALS].shape[1] == 3 and are_derived_normals(
            content.shape, fields[NORMALS]
        )
        return {name: v for name, v in fields.items() if not (name == NORMALS and is_derived)}
    return fields


def _encode_field(name: str, first: Array, second: Array) -> Array | None:
    """Return `(n + m, k)` coordinates that differ by under 1 only between equal values.

    None if the two fields differ in width.
    """
    if first.shape[1] != second.shape[1]:
        return None
    values = np.concatenate([first, second])
    if name in _FIELD_TOLERANCES:
        finite = np.nan_to_num(values.astype(float), nan=_NAN_CODE, posinf=2e6, neginf=-2e6)
        return finite / _FIELD_TOLERANCES[name]
    if values.dtype.kind == "f":
        # Text holds a float32 to nine digits. Adding zero removes the sign of a zero.
        is_float32 = first.dtype.kind == second.dtype.kind and np.float32 in (
            first.dtype,
            second.dtype,
        )
        with np.errstate(over="ignore", invalid="ignore"):
            values = (values.astype(np.float32) if is_float32 else values) + 0.0
        values[np.isnan(values)] = np.nan
    rows = np.ascontiguousarray(values).view(f"V{values[0].nbytes}").ravel()
    return 2.0 * np.unique(rows, return_inverse=True)[1][:, None]


def _have_equal_values(name: str, first: Array, second: Array) -> bool:
    codes = _encode_field(name, first, second)
    return codes is not None and _have_equal_rows(codes[: len(first)], codes[len(first) :])


def _match_fields(
    first: Shape,
    second: Shape,
    fields: dict[str, tuple[Array, Array]],
    transform: Array,
    tolerance: float,
) -> bool:
    """Return whether corresponding points, or the corners of corresponding faces, agree."""
    from m40clean.geometry.congruence import list_all_triangles

    points = np.vstack([transform_points(first.points.astype(float), transform), second.points])
    columns = [(points - points[0]) / (2 * tolerance)]
    for name, (first_values, second_values) in fields.items():
        if name == NORMALS and first_values.shape[1] == 3:
            with np.errstate(invalid="ignore"):
                first_values = first_values @ transform[:3, :3].T
        if (codes := _encode_field(name, first_values, second_values)) is None:
            return False
        columns.append(codes)
    first_rows, second_rows = np.split(np.hstack(columns), [len(first.points)])
    if first.faces is None:
        return _have_equal_rows(first_rows, second_rows)
    corners, second_indices = np.unique(second_rows, axis=0, return_inverse=True)
    first_faces = _find_equal_rows(first_rows, corners)[list_all_triangles(first)]
    second_faces = second_indices[list_all_triangles(second)]
    first_set, second_set = (np.unique(np.sort(f), axis=0) for f in (first_faces, second_faces))
    return np.array_equal(first_set, second_set)


def _have_equal_rows(first: Array, second: Array) -> bool:
    first, second = np.unique(first, axis=0), np.unique(second, axis=0)
    return all(
        (_find_equal_rows(a, b) < len(b)).all() for a, b in ((first, second), (second, first))
    )


def _find_equal_rows(queries: Array, rows: Array) -> Array:
    """Return the index of a row within 1 of each query in every column, or `len(rows)`."""
    from scipy.spatial import KDTree

    return KDTree(rows, balanced_tree=False).query(queries, p=np.inf, distance_upper_bound=1)[1]
