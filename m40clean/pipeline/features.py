"""What an audit keeps of one shape."""

from typing import NamedTuple

import numpy as np

from m40clean.errors import BrokenShape
from m40clean.geometry.canonical import canonical, thinned
from m40clean.geometry.descriptor import DESCRIPTOR_SIZE, describe
from m40clean.geometry.mesh import measure, sample
from m40clean.geometry.moments import compute_moments
from m40clean.geometry.patches import surface_of
from m40clean.ops.cpu import farthest_points
from m40clean.shapes import Array, Shape, in_unit_sphere, y_up

MESH_SAMPLES = 1024
NETWORK_POINTS = 1024

FEATURES = np.dtype(
    [
        ("key", "<u8"),  # of the shape's bytes and their decoder
        ("is_mesh", "?"),
        ("normalised", "?"),
        ("face_count", "<u4"),
        ("point_count", "<u4"),  # of a cloud; 0 for a mesh
        ("extents", "<f8", 3),  # exact principal standard deviations, ascending, in source units
        ("points", "<u2"),  # how many its patches have
        ("descriptor", "<f2", DESCRIPTOR_SIZE),
        ("moments", "<f4", 3),  # of a mesh, exact and free of pose and size
        ("spreads", "<f4", 3),
        ("box", "<f8", 3),  # the sides of its box, in the source's frame and units
        ("noise", "<f4", 4),  # the other fields of its Surface
        ("to_source", "<f8", (4, 4)),
    ]
)


class Extract(NamedTuple):
    features: Array
    """`(1,)` of `FEATURES`."""
    patches: Array
    """`(6, n)`, in the canonical frame."""
    points: Array
    """`(n, 3)` fair samples, strays and repeats included, turned as in the source."""
    to_source: Array
    """`(4, 4)` shift and scale from those to the source's coordinates."""


def extract(shape: Shape, key: int) -> Extract:
    row = np.zeros(1, FEATURES)
    if shape.faces is None:
        points, to_source = thinned(shape.points), np.eye(4)
        if (points == points[0]).all():
            raise BrokenShape("has all its points in one place")
        row["point_count"], row["extents"] = len(shape.points), compute_moments(shape)[1]
    else:
        mesh = measure(shape)
        points, to_source = sample(mesh, MESH_SAMPLES), mesh.to_source
        spreads = np.sqrt(np.maximum(np.linalg.eigvalsh(mesh.covariance), 0))
        row["moments"] = [*spreads[:2], np.log(mesh.areas[-1]) / 10]
        row["face_count"], row["extents"] = len(shape.faces), spreads * to_source[0, 0]
    frame = canonical(points)
    surface = surface_of(frame.points)
    row["key"], row["is_mesh"], row["normalised"] = key, shape.faces is not None, shape.normalised
    row["points"], row["descriptor"] = frame.points.shape[1], describe(frame.points)
    row["spreads"], row["noise"] = frame.spreads, surface[1:]
    row["box"] = np.ptp(np.array(points.T, np.float64, order="C"), axis=1) * to_source[0, 0]
    row["to_source"] = to_source @ frame.to_source
    return Extract(row, surface.patches, points, to_source)


def network_input(points: Array, up: str) -> Array:
    """`(NETWORK_POINTS, 3)` float32 points, y up, in the unit sphere, as the weights expect."""
    cloud = in_unit_sphere(y_up(points.astype(np.float64), up))
    picks = np.arange(NETWORK_POINTS, dtype=np.int32) % len(points)
    if len(points) > NETWORK_POINTS:
        # On a cloud that is stored in farthest-point order, these are simply the first.
        farthest_points(cloud, picks)
    return cloud.take(picks, axis=1).T
