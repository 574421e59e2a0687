"""A shape as a source stores it, and the motions that an edit can give it."""

import hashlib
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from m40clean.errors import BrokenShape
from m40clean.normals import find_normal_columns

type Array = NDArray[Any]

_LARGEST = 1e60  # Keeps the fourth power of a coordinate within float64.


@dataclass(frozen=True)
class Shape:
    """A point cloud, or a triangle mesh if it has faces."""

    points: Array
    """`(n, 3)` finite coordinates in the source's own frame and units."""
    faces: Array | None = None
    """`(m, 3)` indices into `points`."""

    def __post_init__(self) -> None:
        if (
            self.points.ndim != 2
            or self.points.shape[1] != 3
            or self.points.dtype.kind not in "fiu"
        ):
            raise BrokenShape(f"holds a {self.points.shape} {self.points.dtype} array, not points")
        if not len(self.points):
            raise BrokenShape("holds no points")
        largest = max(float(self.points.max()), -float(self.points.min()))
        if not np.isfinite(largest):
            broken = int((~np.isfinite(self.points)).any(axis=1).sum())
            raise BrokenShape(f"has non-finite coordinates in {broken} of its points")
        if largest > _LARGEST or 0 < largest < 1 / _LARGEST:
            raise BrokenShape(f"its coordinates reach {largest:.0e}, outside the limits of 1e±60")
        if self.faces is None:
            return
        if self.faces.ndim != 2 or self.faces.shape[1] != 3 or self.faces.dtype.kind not in "iu":
            raise BrokenShape(f"its faces are a {self.faces.shape} {self.faces.dtype} array")
        if not len(self.faces):
            raise BrokenShape("has no face with three corners")
        if self.faces.min() < 0 or self.faces.max() >= len(self.points):
            raise BrokenShape(f"a face names a vertex outside the {len(self.points)} that it has")

    def moved(self, linear: Array) -> "Shape":
        """After an edit's `(3, 3)` turn and scale."""
        return Shape(Motion.of(self, linear).points(self.points), self.faces)

    @property
    def normalised(self) -> bool:
        """Whether this is a cloud that was fitted to the unit sphere, so that its size is gone."""
        if self.faces is not None:
            return False
        squares = np.einsum("ij,ij->i", self.points, self.points, dtype=np.float64)
        # A subset of a normalised cloud may have lost the point that touched the sphere.
        return bool(
            0.95**2 < squares.max() < 1.01**2 and np.abs(self.points.mean(axis=0)).max() < 0.5
        )


class Motion(NamedTuple):
    """A turn and a uniform scale about a pivot."""

    linear: Array
    """`(3, 3)`."""
    pivot: Array
    """`(3,)`."""
    normal_columns: tuple[int, ...] = ()
    """Where a layout prescribes that a table of points holds its normals."""

    @classmethod
    def of(cls, shape: Shape, linear: Array) -> "Motion":
        """About the origin for a normalised cloud, else about the centre of the shape's box."""
        if shape.normalised:
            return cls(linear, np.zeros(3))
        points = shape.points.astype(np.float64)
        return cls(linear, (points.min(axis=0) + points.max(axis=0)) / 2)

    def points(self, points: Array) -> Array:
        return (points - self.pivot) @ self.linear.T + self.pivot

    def normals(self, normals: Array) -> Array:
        # Adding zero clears the sign of a zero, which would differ between processors.
        with np.errstate(invalid="ignore"):
            rotated = normals @ (self.linear / np.linalg.norm(self.linear[0])).T + 0.0
        rotated = np.round(rotated) if normals.dtype.kind == "i" else rotated
        return np.where(np.isfinite(normals).all(axis=-1, keepdims=True), rotated, normals)

    def rotate_normal_array(self, normals: Array) -> Array:
        """Rotate `(..., 3)` or channels-first `(3, n)` normals, and keep their dtype."""
        axis = -1 if normals.shape[-1] == 3 else normals.shape.index(3)
        rotated = self.normals(np.moveaxis(normals, axis, -1))
        return np.moveaxis(rotated, -1, axis).astype(normals.dtype)

    def locate_normals(self, table: Array) -> list[int]:
        """Return the three columns of normals in `(n, 3 or more)` rows of x, y, z, or []."""
        is_prescribed = self.normal_columns and table.shape[1] > max(self.normal_columns)
        return list(self.normal_columns) if is_prescribed else find_normal_columns(table)

    def columns(self, table: Array) -> Array:
        """Move `(n, 3 or more)` rows of x, y, z, and rotate any normals among the other columns."""
        moved = table.astype(table.dtype if table.dtype.kind == "f" else np.float64)
        moved[:, :3] = self.points(table[:, :3])
        if normal_columns := self.locate_normals(table):
            moved[:, normal_columns] = self.normals(table[:, normal_columns])
        return moved


def transform_points(points: Array, transform: Array) -> Array:
    """Apply a `(4, 4)` affine transform to `(..., 3)` points."""
    return points @ transform[:3, :3].T + transform[:3, 3]


def checksum_of(*parts: bytes | Array) -> str:
    """The first 64 bits of the SHA-256 of a shape's stored bytes."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else part.tobytes())
    return f"sha256:{digest.hexdigest()[:16]}"


def hash_parts(*parts: bytes | Array) -> int:
    """The same 64 bits as `checksum_of`, as a number."""
    return int(checksum_of(*parts).partition(":")[2], 16)


def hash_array(array: Array) -> str:
    """A checksum of an array's shape, type and values, variable-length ones included."""
    description = repr((array.shape, array.dtype.str)).encode()
    if not array.dtype.hasobject:
        return checksum_of(description, array)
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return checksum_of(description, repr(array.tolist()).encode())


def rotation(axis: Array, degrees: float) -> Array:
    """The `(3, 3)` right-handed rotation about a unit axis. Quarter turns are exact."""
    cross = np.cross(np.eye(3), axis)
    sine, cosine = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    if degrees % 90 == 0:
        sine, cosine = np.round(sine), np.round(cosine)
    return np.eye(3) + sine * cross + (1 - cosine) * cross @ cross


def y_up(points: Array, up: str) -> Array:
    """Turn `(n, 3)` points so that the axis `up` becomes y."""
    return points if up == "y" else points[:, [0, 2, 1]] * np.array([-1, 1, 1], points.dtype)


def in_unit_sphere(points: Array) -> Array:
    """`(3, n)` float32 for `(n, 3)` points, centred on their mean."""
    cloud = np.array(points.T, np.float64, order="C")
    cloud -= cloud.mean(axis=1, keepdims=True)
    if not cloud.any():
        raise BrokenShape("has all its points in one place")
    cloud /= np.abs(cloud).max()
    return (cloud / np.sqrt((cloud**2).sum(axis=0).max())).astype(np.float32)
