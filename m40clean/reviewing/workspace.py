"""A run together with its shapes: what all the people in one app share."""

import atexit
import base64
from bisect import bisect_left
from contextlib import ExitStack
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from m40clean import run_folder
from m40clean.datasets import open_source
from m40clean.datasets.base import Dataset
from m40clean.errors import BadInput, BrokenShape
from m40clean.geometry.closest import closest_offsets, tree_of
from m40clean.geometry.mesh import corners_in_use, measure, points_of
from m40clean.geometry.patches import Surface
from m40clean.geometry.two_sample import patch_distances
from m40clean.pictures import BLUE, picture
from m40clean.pipeline.catalogue import stored_features
from m40clean.pipeline.features import extract
from m40clean.pipeline.rows import Rows
from m40clean.pipeline.search import Searcher
from m40clean.reviewing.run import Run
from m40clean.shapes import Array, Shape, transform_points, y_up

_MOST_FACES, _MOST_POINTS, _OVERLAY_POINTS = 200_000, 30_000, 6000
_FAR = 0.03


class Workspace:
    def __init__(self, run: Run, dataset: Dataset) -> None:
        self.run, self._dataset = run, dataset
        self.shape = lru_cache(32)(self._shape)
        self.thumbnail = lru_cache(4096)(self._thumbnail)

    def layer(self, object_id: str, frame_of: str | None = None) -> dict[str, Any]:
        """A shape for the browser: y up, radius 1, and in the pose of `frame_of` if registered."""
        shape = self.shape(object_id)
        if shape.faces is not None and len(shape.faces) <= _MOST_FACES:
            faces = {"faces": _encoded(shape.faces, "<u4")}
            return {
                "points": _encoded(self._placed(shape.points, object_id, frame_of), "<f4"),
                **faces,
            }
        points = _thinned(shape, _MOST_POINTS)
        return {"points": _encoded(self._placed(points, object_id, frame_of), "<f4")}

    def overlay(self, keeper: str, other: str) -> dict[str, Any]:
        """Both shapes' points, with a heat from 0 on the other's surface to 255 clearly off."""
        transform = self.run.transform(other, keeper)
        if transform is None:
            return {}
        points, heat = [], []
        for source, target, onto in (
            (other, keeper, transform),
            (keeper, other, np.linalg.inv(transform)),
        ):
            own = _thinned(self.shape(source), _OVERLAY_POINTS)
            heat.append(_heat(transform_points(own, onto), self.shape(target)))
            points.append(self._placed(own, source, keeper))
        return {
            "points": _encoded(np.vstack(points), "<f4"),
            "heat": _encoded(np.concatenate(heat), "u1"),
        }

    def neighbours(self, object_id: str, count: int) -> list[tuple[str, float]]:
        """The most similar objects in any pose, with the distance between the descriptors."""
        ids, descriptors = self._descriptors
        place = bisect_left(ids, object_id)
        if ids[place : place + 1] != [object_id]:
            return []
        gaps, rows = Searcher().nearest(descriptors[place : place + 1], descriptors, count + 1)
        nearest = zip(rows[0].tolist(), gaps[0].tolist(), strict=True)
        return [(ids[row], gap) for row, gap in nearest if row != place][:count]

    @cached_property
    def _descriptors(self) -> tuple[list[str], Rows]:
        """The sorted ids that the cache knows, and their descriptors."""
        folder = run_folder.cache_folder(self.run.folder, self.run.record)
        cache, keys = stored_features(folder, run_folder.read_cache_keys(self.run.folder))
        ids = sorted(keys)
        return ids, cache.of(np.array([keys[i] for i in ids], np.uint64)).field("descriptor")

    def _shape(self, object_id: str) -> Shape:
        if object_id not in self._dataset.positions:
            raise BrokenShape("is no longer in the source; audit again")
        stored = self._dataset.fetch(self._dataset.positions[object_id])
        return stored.unchanged(self.run.checksums[object_id])

    def _thumbnail(self, object_id: str, size: int = 130) -> str:
        try:
            return picture(self.shape(object_id), self.run.up, size, BLUE)
        except BrokenShape:
            return ""

    def _placed(self, points: Array, object_id: str, frame_of: str | None) -> Array:
        transform = self.run.transform(object_id, frame_of) if frame_of else None
        if frame_of and transform is not None:
            points, object_id = transform_points(points, transform), frame_of
        shape = self.shape(object_id)
        extent = (
            shape.points if shape.faces is None else shape.points[corners_in_use(shape)]
        ).astype(float)
        centre = (extent.min(axis=0) + extent.max(axis=0)) / 2
        radius = np.linalg.norm(extent - centre, axis=1).max()
        return y_up((points - centre) / (radius or 1), self.run.up)


def open_workspace(folder: str, source: str) -> Workspace:
    """The same workspace each time, until a new audit has finished in the folder."""
    run_folder.read_record(Path(folder))
    return _opened(folder, source, Path(folder, run_folder.RECORD).stat().st_mtime_ns)


@lru_cache(1)
def _opened(folder: str, source: str, audited_at: int) -> Workspace:
    run, stack = Run(Path(folder)), ExitStack()
    atexit.register(stack.close)
    dataset = stack.enter_context(
        open_source(source or run_folder.source_of(run.folder, run.record))
    )
    if not run.items.keys() & dataset.positions.keys():
        raise BadInput(
            f"{source or dataset.path}: holds none of the objects of the audit in {folder}"
        )
    return Workspace(run, dataset)


def _heat(points: Array, target: Shape) -> Array:
    if target.faces is None:
        features, patches, *_ = extract(target, 0)
        surface = Surface(patches, *features["noise"][0].tolist())
        local = transform_points(points, np.linalg.inv(features["to_source"][0]))
        # Sampling alone puts points this far off a cloud.
        distances = (
            patch_distances(np.ascontiguousarray(local.T, np.float32), surface)
            - 0.8 * surface.worst
        )
    else:
        mesh = measure(target)
        distances = closest_offsets(
            tree_of(mesh), transform_points(points, np.linalg.inv(mesh.to_source)), _FAR
        )[:, 3]
    return np.clip(distances / _FAR, 0, 1) * 255


def _thinned(shape: Shape, count: int) -> Array:
    points = points_of(shape, count)
    return points[:: -(-len(points) // count)]


def _encoded(array: Array, dtype: str) -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()
