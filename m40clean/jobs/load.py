"""A cleaned split as a PyTorch dataset, without writing anything."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from m40clean.datasets import Source
from m40clean.datasets.base import Dataset, Row, split_named
from m40clean.datasets.preprocessing import (
    DEFAULT_MESH_POINTS,
    Preparation,
    convert_row,
    prepare_clouds,
    up_axis,
)
from m40clean.errors import BadInput
from m40clean.geometry.mesh import points_of
from m40clean.geometry.subsampling import select_points
from m40clean.jobs.build import planned
from m40clean.shapes import Array, Shape, in_unit_sphere
from m40clean.tables import FilePath
from m40clean.work import no_progress

# Clouds stay float64 if float32 would move a point by more than this share of its cloud's size.
_MAX_FLOAT32_ERROR = 1e-5


class Clouds(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Item `i` is an `(n, 3)` cloud and the number of its class, or -1 without one."""

    def __init__(
        self, clouds: list[Array], labels: list[int], ids: list[str], classes: list[str]
    ) -> None:
        self._clouds, self.labels, self.ids, self.classes = clouds, labels, ids, classes

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        # A copy, so that augmenting in place does not change the next epoch.
        return torch.tensor(self._clouds[index]), self.labels[index]


def load(
    source: Source | None = None,
    version: str | None = "v4",
    split: str | None = "test",
    manifests: FilePath | Sequence[FilePath] = (),
    points: int | None = None,
    *,
    normalize: bool = False,
    up: str | None = None,
) -> Clouds:
    """Load the objects that `build` would write, in its order.

    Args:
        source: The dataset; without it, ModelNet40 is downloaded.
        version: A version of ModelNet40. Pass None for any other data.
        split: None for every object.
        manifests: The files of edits, in order.
        points: N, the size of every cloud. A larger one gives its first N points if it is in
            random or farthest-point order, and else N farthest points; a smaller one repeats its
            points. By default a cloud keeps all, and a mesh gives 2,048.
        normalize: Whether to give the clouds as `score`, `train` and the bundled weights take
            them: y up and in the unit sphere. Otherwise they keep the source's coordinates.
        up: The source's up axis, for `normalize`; by default the layout's.

    Returns:
        A dataset of (N, 3) clouds and class numbers. The clouds are float32, unless that would
        lose detail, as of map coordinates; then all are float64.
    """
    if points is not None and points < 1:
        raise BadInput(f"the number of points must be at least 1, not {points}")
    with planned(source, version, manifests, no_progress) as (dataset, plan):
        wanted = split and (split_named(split) or split)
        rows = [row for row in plan.rows if wanted in (None, dataset.items[row.position].split)]
        if not rows:
            raise BadInput(f"{dataset.path}: has no objects in a split '{split}'")
        if normalize:
            config = Preparation(points, spare=False, centred=False, up=up_axis(dataset, up))
            clouds = [c.points for c in prepare_clouds(dataset, rows, config, "", no_progress)]
        else:
            clouds = _read_source_clouds(dataset, rows, points)
        return Clouds(
            [np.resize(c, (points, 3)) if points and len(c) < points else c for c in clouds],
            [dataset.class_numbers.get(row.label, -1) for row in rows],
            [dataset.items[row.position].id for row in rows],
            dataset.classes,
        )


def _read_source_clouds(dataset: Dataset, rows: list[Row], count: int | None) -> list[Array]:
    def convert(shape: Shape, checksum: str) -> Array:
        points = points_of(shape, count or DEFAULT_MESH_POINTS)
        if count and len(points) > count:
            points = points[select_points(in_unit_sphere(points).T, count, count, True)]
        return points.astype(np.float32 if _fits_float32(points) else np.float64)

    clouds = [convert_row(dataset, row, convert) for row in rows]
    dtype = np.result_type(*{cloud.dtype for cloud in clouds})
    return [cloud.astype(dtype, copy=False) for cloud in clouds]


def _fits_float32(points: Array) -> bool:
    if np.can_cast(points.dtype, np.float32):
        return True
    points = points.astype(np.float64)
    with np.errstate(over="ignore"):
        error = np.abs(points.astype(np.float32) - points).max()
    return bool(error <= _MAX_FLOAT32_ERROR * np.ptp(points, axis=0).max())
