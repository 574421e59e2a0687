"""From a dataset's shapes to clouds of one size: the input of `load`, `score` and `train`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from m40clean.datasets.base import Dataset, Row
from m40clean.errors import BadInput, BrokenShape
from m40clean.geometry.mesh import points_of
from m40clean.geometry.subsampling import select_points
from m40clean.shapes import Array, Shape, checksum_of, in_unit_sphere, y_up
from m40clean.work import Progress, Workers

DEFAULT_MESH_POINTS = 2048
_MESH_SAMPLES = 8192
# Releases in these layouts are used by their leading points, wherever those cover the shape.
_ORDERED_LAYOUTS = ("HDF5", "normal_resampled")
# A stored cloud that reaches further than this is not in the unit sphere.
_MAX_NORMALIZED_COORDINATE = 2


class Preparation(NamedTuple):
    points: int | None
    """None keeps all points of a cloud, and `DEFAULT_MESH_POINTS` of a mesh."""
    spare: bool
    """Whether to keep up to twice as many points, to draw from."""
    centred: bool
    up: str


class PreparedCloud(NamedTuple):
    checksum: str
    points: Array
    """`(n, 3)` float32, y up, in the unit sphere. A short cloud is not padded."""
    is_as_stored: bool


def up_axis(dataset: Dataset, up: str | None) -> str:
    if up not in (None, "y", "z"):
        raise BadInput(f"the up axis '{up}' is not one of y, z")
    return up or dataset.up


def convert_row[Result](
    dataset: Dataset, row: Row, convert: Callable[[Shape, str], Result]
) -> Result:
    """Call `convert` with a row's edited shape and its checksum; a broken one is `BadInput`."""
    try:
        stored = dataset.fetch(row.position)
        if row.linear is None:
            return convert(stored.decode(), stored.checksum)
        checksum = checksum_of(stored.checksum.encode(), row.linear)
        return convert(stored.decode().moved(row.linear), checksum)
    except BrokenShape as error:
        raise BadInput(
            f"{dataset.path}: '{dataset.items[row.position].id}' {error}; "
            "an audit lists all such objects, and a manifest can drop them"
        ) from None


def prepare_clouds(
    dataset: Dataset, rows: Sequence[Row], config: Preparation, stage: str, progress: Progress
) -> list[PreparedCloud]:
    """Bring `rows` into the frame of the networks.

    If most of them fill the unit sphere, they stay as stored. Otherwise each is centered and
    scaled to fill it.
    """

    sample_count = max(_MESH_SAMPLES, config.points or 0)

    def prepare(row: Row, is_as_stored: bool | None = None) -> PreparedCloud:
        def convert(shape: Shape, checksum: str) -> PreparedCloud:
            points = y_up(points_of(shape, sample_count).astype(np.float64), config.up)
            normalized = in_unit_sphere(points).T
            count = config.points or (len(points) if shape.faces is None else DEFAULT_MESH_POINTS)
            max_count = min(count * (2 if config.spare else 1), len(points))
            allows_prefix = dataset.layout in _ORDERED_LAYOUTS
            indices = select_points(normalized, count, max_count, allows_prefix)
            keeps_frame = is_as_stored
            if keeps_frame is None:
                keeps_frame = shape.normalised and not config.centred
            is_inside = np.abs(points[indices]).max() < _MAX_NORMALIZED_COORDINATE
            cloud = (points if keeps_frame and is_inside else normalized)[indices]
            return PreparedCloud(checksum, cloud.astype(np.float32), keeps_frame)

        return convert_row(dataset, row, convert)

    workers = Workers(None, progress)
    clouds = list(workers.map(stage, prepare, rows, batch=32))
    # A scan's radius may be 1 by chance, so it is the majority that shows a normalised release.
    majority = 2 * sum(cloud.is_as_stored for cloud in clouds) > len(clouds)
    # Reading the others again spares holding every cloud in both forms.
    indices = [index for index, cloud in enumerate(clouds) if cloud.is_as_stored != majority]
    others = workers.map(stage, lambda index: prepare(rows[index], majority), indices, batch=32)
    for index, cloud in zip(indices, others, strict=True):
        clouds[index] = cloud
    return clouds
