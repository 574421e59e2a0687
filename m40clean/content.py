"""Everything that an object carries beside its geometry, in a form that no format shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from m40clean.normals import find_normal_columns, find_normal_names
from m40clean.shapes import Array, Shape

NORMALS, COLORS, TEXTURE_COORDINATES = "normals", "colors", "texture coordinates"
MATERIALS, PART_NAMES = "materials or textures", "part names"
_COLOR_NAMES = (
    ("red", "green", "blue"),
    ("r", "g", "b"),
    ("diffuse_red", "diffuse_green", "diffuse_blue"),
)

type Fields = dict[str, Array]
"""By name, `(n,)` or `(n, ...)` numbers: one row per point."""


@dataclass(frozen=True)
class Content:
    shape: Shape
    """A mesh with values per face or per corner has a point for each corner."""
    fields: Fields = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    """By name, checksums of what depends on neither the pose nor the order of the points."""
    uninterpreted: list[str] = field(default_factory=list)
    """Names of data that only a comparison of bytes can show to be equal."""
    min_rounding_error: float = 0.0
    """For a format whose points are computed from the stored ones."""


def group_named_columns(columns: Mapping[str, Array]) -> Fields:
    """Join `(n,)` columns with lower-case names into normals and colors; keep the others."""
    fields = dict(columns)
    for names in find_normal_names(fields)[:1]:
        fields[NORMALS] = np.column_stack([fields.pop(name) for name in names])
    for color_names in _COLOR_NAMES:
        if COLORS not in fields and set(color_names) <= fields.keys():
            channels = [fields.pop(name) for name in (*color_names, "alpha") if name in fields]
            fields[COLORS] = normalize_colors(np.column_stack(channels))
    return fields


def group_unnamed_columns(table: Array) -> Fields:
    """Return the fields of an `(n, 3 or more)` table that starts with x, y and z."""
    normal_columns = find_normal_columns(table)
    other_columns = [c for c in range(3, table.shape[1]) if c not in normal_columns]
    fields = {f"column {column + 1}": table[:, column] for column in other_columns}
    if normal_columns:
        fields[NORMALS] = table[:, normal_columns]
    return fields


def normalize_colors(colors: Array) -> Array:
    """Scale `(n, channels)` colors to [0, 1], and leave out an opaque alpha channel."""
    has_byte_range = colors.dtype.kind in "iu" or (colors > 1).any()
    scaled = colors / 255 if has_byte_range else colors.astype(np.float64)
    return scaled[:, :3] if scaled.shape[1] == 4 and (scaled[:, 3] == 1).all() else scaled
