"""What the checks of scenes, outliers, damage, labels, pose and size keep of one shape."""

import numpy as np

from m40clean.geometry.harmonics import FIELD_SHAPE, distance_field
from m40clean.geometry.heading import FRONT_SIZE, front_less_back
from m40clean.geometry.mesh import corners_in_use
from m40clean.geometry.parts import overreach, widest_gap
from m40clean.geometry.profile import LAYERS_SHAPE, PROFILE_BLOCKS, layers, profile
from m40clean.pipeline.features import Extract
from m40clean.shapes import Array, Shape, y_up

FIELD_UNIT = 1 / 100
FRONT_UNIT = 1 / 127

TRAITS = np.dtype(
    [
        ("key", "<u8"),
        ("profile", "<f2", sum(PROFILE_BLOCKS)),
        ("layers", "<f2", LAYERS_SHAPE),
        ("field", "u1", FIELD_SHAPE),  # in FIELD_UNIT; y up, and turned as in the source
        ("front", "i1", (2, FRONT_SIZE)),  # in FRONT_UNIT; as it stands, and after a quarter turn
        ("gap", "<f4"),  # between sizeable parts seen from above, in radii
        ("air_gap", "<f4"),  # the same in space
        ("parts", "u1"),
        ("reach", "<f4"),  # of the furthest point, in radii of the bulk
        ("empty", "<f4"),  # the widest empty stretch on the way there
        ("repeated", "<f4"),  # the share of a cloud's points that lie on another
        ("box", "<f8", 3),  # the sides of the box of all its points, in the source's units
        ("radii", "<f8", 2),  # its largest distance from the origin, and from the box's centre
    ]
)


def traits_of(shape: Shape, extracted: Extract, up: str) -> Array:
    """A `(1,)` row of `TRAITS`."""
    features, row = extracted.features[0], np.zeros(1, TRAITS)
    to_source = features["to_source"]
    radius = np.abs(to_source[:3, :3]).max()
    axes = to_source[:3, :3] / radius
    upright = y_up((axes / np.linalg.norm(axes[0])).T, up).T.astype(np.float32)
    points, normals = upright @ extracted.patches[:3], upright @ extracted.patches[3:]
    row["key"], row["profile"] = features["key"], profile(points, normals)
    row["layers"] = layers(points, normals)
    row["field"] = np.minimum(distance_field(points) / FIELD_UNIT + 0.5, 255)
    quarter_turned = points[::-1] * np.array([[1], [1], [-1]], np.float32)
    row["front"] = np.round([front_less_back(p.T) / FRONT_UNIT for p in (points, quarter_turned)])
    row["gap"], parts = widest_gap(points * np.array([[1], [0], [1]], np.float32))
    row["air_gap"], air_parts = widest_gap(points)
    row["parts"] = parts if row["gap"] > row["air_gap"] / 2 else air_parts

    if shape.faces is None:
        samples, extremes = extracted.points, shape.points
        distinct = len(np.unique(extracted.points.astype(np.float64) @ [1, np.pi, np.e]))
        row["repeated"] = 1 - distinct / len(extracted.points)
    else:
        # A spike has next to no area, so it shows in the corners and not in the samples.
        extremes = shape.points[corners_in_use(shape)]
        samples = extracted.points * extracted.to_source[0, 0] + extracted.to_source[:3, 3]
    samples, extremes = (np.array(p.T, np.float64, order="C") for p in (samples, extremes))
    row["reach"], row["empty"] = overreach(samples, extremes)
    row["box"] = np.ptp(extremes, axis=1)
    middle = extremes.min(axis=1, keepdims=True) + row["box"].T / 2
    row["radii"] = [np.linalg.norm(extremes - centre, axis=0).max() for centre in (0, middle)]
    return row
