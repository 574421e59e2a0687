"""The work of the registration stage, which any engine can run: from pairs to measurements."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from m40clean.datasets.base import CHANGED, Fetch
from m40clean.errors import BadInput, BrokenShape
from m40clean.geometry.exact import Registration, Solid, best_pose, copy_pose, solid_of
from m40clean.geometry.icp import Cells, cells_of
from m40clean.geometry.mesh import measure, points_of
from m40clean.geometry.patches import Surface
from m40clean.geometry.registration import register
from m40clean.geometry.two_sample import imbalance, sample_difference
from m40clean.ops.cpu import MAX_POINTS
from m40clean.pipeline.candidates import same_moments
from m40clean.pipeline.reader import spooled_surface
from m40clean.pipeline.spool import Spool
from m40clean.settings import MOST_MISMATCH
from m40clean.shapes import Array, Shape, transform_points

if TYPE_CHECKING:
    from m40clean.geometry.dense import DenseCloud

# Index 0 is the best proper pose and 1 the best mirrored one. No threshold is applied yet.
MEASUREMENTS = np.dtype(
    [
        ("a", "<u8"),
        ("b", "<u8"),
        ("distance", "<f4", 2),  # infinite where the shapes clearly differ
        ("max_distance", "<f4", 2),  # NaN for sparse clouds, which cannot show it
        ("mismatch", "<f4", 2),  # NaN between meshes
        ("imbalance", "<f4"),  # of the proper pose, between clouds that are alike
        ("transform", "<f8", (2, 3, 4)),  # from a's source coordinates to b's
    ]
)
_SOLIDS, _DENSE_CLOUDS = 64, 8
# More points show nothing that is 1% of the radius in size.
_MAX_DENSE_POINTS = 2_000_000
# Below this greatest distance, no other pose or mirror could be noticeably better.
_NEGLIGIBLE_DISTANCE = 0.02


@dataclass(frozen=True)
class Handle:
    """Where to find one shape."""

    key: int
    checksum: str = field(compare=False)
    name: str = field(compare=False)
    place: tuple[int, ...] = field(compare=False)
    """Of its surface in the spool."""
    fetch: Fetch = field(compare=False)
    """For meshes and dense clouds, which are too large to spool."""


class _Loaded(NamedTuple):
    handle: Handle
    features: Array
    surface: Surface


class _Fit(NamedTuple):
    transform: Array
    """`(4, 4)`, in source coordinates."""
    distance: float
    max_distance: float = np.nan
    mismatch: float = np.nan
    imbalance: float = np.nan


class Registrar:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    def __call__(self, task: tuple[list[Handle], Array]) -> Array:
        """A row of `MEASUREMENTS` for each of `(k, 2)` pairs of places among the handles."""
        handles, pairs = task
        shapes = [_Loaded(h, *spooled_surface(self._spool, h.place)) for h in handles]
        rows = np.zeros(len(pairs), MEASUREMENTS)
        rows["a"], rows["b"] = np.array([handle.key for handle in handles], np.uint64)[pairs].T
        rows["distance"] = np.inf
        for b, run in groupby(enumerate(pairs.tolist()), lambda entry: entry[1][1]):
            cells = cells_of(shapes[b].surface)
            for at, (a, _) in run:
                self._compare(shapes[a], shapes[b], cells, rows[at])
        return rows

    def _compare(self, a: _Loaded, b: _Loaded, cells: Cells, row: Array) -> None:
        rival = None
        for side, mirror in enumerate((False, True)):
            if not (fit := self._fit(a, b, cells, mirror, rival)):
                continue
            is_dense = max(a.features["point_count"], b.features["point_count"]) > MAX_POINTS
            if is_dense and fit.mismatch <= MOST_MISMATCH:
                fit = self._refit_at_full_density(a, b, cells, mirror, fit)
            row["distance"][side], row["mismatch"][side] = fit.distance, fit.mismatch
            row["max_distance"][side], row["transform"][side] = fit.max_distance, fit.transform[:3]
            if not mirror:
                row["imbalance"] = fit.imbalance
                # Against a cloud, a mirror may win by its mismatch alone.
                gain = 0.0 if np.isnan(fit.mismatch) else _NEGLIGIBLE_DISTANCE
                rival = Registration(fit.transform, fit.distance + gain, fit.max_distance)
            if (
                fit.distance < 1e-3
                and fit.max_distance < _NEGLIGIBLE_DISTANCE
                and not fit.mismatch > 1
            ):
                break

    def _fit(
        self, a: _Loaded, b: _Loaded, cells: Cells, mirror: bool, rival: Registration | None
    ) -> _Fit | None:
        (_, first, moving), (_, second, fixed), inverse = a, b, np.linalg.inv
        any_mesh = bool(first["is_mesh"] or second["is_mesh"])
        if any_mesh and same_moments(first, second):
            solid_a, solid_b = self._solid(a.handle), self._solid(b.handle)
            if copy := copy_pose(solid_a, solid_b, mirror):
                return _Fit(solid_b.to_source @ copy.pose @ inverse(solid_a.to_source), *copy[1:])
        poses = _register(a, b, cells, mirror, any_mesh)
        if not len(poses):
            return None
        from_a, from_b = first["to_source"], second["to_source"]
        if not any_mesh:
            pose = poses[0]
            mismatch, distance = sample_difference(
                (moving, fixed, pose), (fixed, moving, inverse(pose))
            )
            fit = _Fit(from_b @ pose @ inverse(from_a), distance, mismatch=mismatch)
            if not mirror and mismatch < 1.2:
                return fit._replace(imbalance=imbalance(moving, fixed, pose))
            return fit

        solid_a, solid_b = self._solid(a.handle), self._solid(b.handle)
        starts = inverse(solid_b.to_source) @ from_b @ poses @ (inverse(from_a) @ solid_a.to_source)
        found = best_pose(solid_a, solid_b, starts, rival)
        if found is None:
            return None
        fit = _Fit(solid_b.to_source @ found.pose @ inverse(solid_a.to_source), *found[1:])
        if first["is_mesh"] and second["is_mesh"]:
            return fit
        # The cloud lies on the mesh; only its sampling can tell whether it also covers it.
        pose = inverse(from_b) @ fit.transform @ from_a
        onto_cloud = (moving, fixed, pose) if first["is_mesh"] else (fixed, moving, inverse(pose))
        return fit._replace(mismatch=sample_difference(onto_cloud).mismatch)

    def _refit_at_full_density(
        self, a: _Loaded, b: _Loaded, cells: Cells, mirror: bool, fit: _Fit
    ) -> _Fit:
        from m40clean.geometry.dense import compare_dense_clouds  # SciPy is slow to import.

        from_a, from_b = a.features["to_source"], b.features["to_source"]
        count = int(max(a.features["point_count"], b.features["point_count"]))
        moving, fixed = (
            self._dense_cloud(shape.handle, count if shape.features["is_mesh"] else 0)
            for shape in (a, b)
        )

        def list_poses() -> Iterator[Array]:
            yield np.linalg.inv(from_b) @ fit.transform @ from_a
            yield from _register(a, b, cells, mirror, keeps_alternatives=True)

        dense = compare_dense_clouds(moving, fixed, list_poses(), _NEGLIGIBLE_DISTANCE)
        # Against a mesh, the exact distance of the cloud's points holds too.
        has_mesh = a.features["is_mesh"] or b.features["is_mesh"]
        distance = max(dense.distance, fit.distance) if has_mesh else dense.distance
        return fit._replace(
            transform=from_b @ dense.pose @ np.linalg.inv(from_a),
            distance=distance,
            max_distance=max(dense.max_distance, distance),
        )

    @cached_property
    def _solid(self) -> Callable[[Handle], Solid]:
        return lru_cache(_SOLIDS)(self._new_solid)

    @cached_property
    def _dense_cloud(self) -> Callable[[Handle, int], "DenseCloud"]:
        return lru_cache(_DENSE_CLOUDS)(self._build_dense_cloud)

    def _new_solid(self, handle: Handle) -> Solid:
        features, surface = spooled_surface(self._spool, handle.place)
        if features["is_mesh"]:
            return solid_of(measure(_read_shape(handle)))
        # The leading points favour corners; a percentile needs a fair sample in every prefix.
        points = surface.patches[:3].T.astype(np.float64)[::-1].copy()
        return Solid(points, None, None, features["to_source"])

    def _build_dense_cloud(self, handle: Handle, sample_count: int) -> "DenseCloud":
        """Return a cloud's points, or `sample_count` samples of a mesh, in the canonical frame."""
        from m40clean.geometry.dense import DenseCloud

        to_source = spooled_surface(self._spool, handle.place)[0]["to_source"]
        points = points_of(_read_shape(handle), min(sample_count, _MAX_DENSE_POINTS))
        canonical_points = transform_points(points.astype(np.float64), np.linalg.inv(to_source))
        return DenseCloud(canonical_points, _MAX_DENSE_POINTS)


def _register(
    a: _Loaded, b: _Loaded, cells: Cells, mirror: bool, keeps_alternatives: bool
) -> Array:
    spreads = (a.features["spreads"] + b.features["spreads"]) / 2
    return register(a.surface, b.surface, cells, spreads, mirror, keeps_alternatives)


def _read_shape(handle: Handle) -> Shape:
    try:
        return handle.fetch().unchanged(handle.checksum)
    except BrokenShape:
        raise BadInput(f"{handle.name}: {CHANGED}") from None
