"""Large datasets of distinct shapes, made by deforming real ones, with planted copies."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import trimesh

from m40clean.datasets import open_path
from m40clean.shapes import Array, in_unit_sphere, y_up
from m40clean.synthetic import random_rotation

PLANTED = "planted.json"
COPY_SHARE = 0.04
POINTS = 1024
_SHARD = 2048


def write_deformed(data: Path, folder: Path, count: int, seed: int, classes: int = 0) -> Path:
    """Write `count` clouds as HDF5 shards, and the planted pairs by kind as `PLANTED`.

    `data` holds the unpacked ModelNet40 clouds and ModelNet10 meshes. With `classes`, there are
    that many: one for all, or each real class cut up by the proportions of its deformed shapes.
    """
    random = np.random.default_rng(seed)
    made = islice(_objects(data, random), count)
    folder.mkdir(parents=True)
    planted: dict[str, list[list[str]]] = {}
    waiting: dict[int, str] = {}
    order = random.permutation(count)
    # Through a file, so that copies land far from their originals and memory stays small.
    clouds = np.lib.format.open_memmap(folder / "all.npy", "w+", "f4", (count, POINTS, 3))
    labels = np.empty(count, np.int64)
    for place, (cloud, label, part, pair, kind) in zip(order.tolist(), made, strict=True):
        clouds[place] = in_unit_sphere(cloud).T
        labels[place] = (label + 40 * int(part * classes / 40)) % classes if classes else label
        if kind and (first := waiting.setdefault(pair, _id(place))) != _id(place):
            planted.setdefault(kind, []).append(sorted([first, _id(place)]))
    for start in range(0, count, _SHARD):
        with h5py.File(folder / _shard(start), "w") as file:
            file["data"], file["label"] = (a[start : start + _SHARD] for a in (clouds, labels))
    del clouds
    (folder / "all.npy").unlink()
    (folder / PLANTED).write_text(json.dumps(planted))
    return folder


def _shard(place: int) -> str:
    number = place // _SHARD
    return f"{'test' if number % 5 == 1 else 'train'}{number}.h5"


def _id(place: int) -> str:
    return f"{_shard(place)}:{place % _SHARD}"


def _objects(
    data: Path, random: np.random.Generator
) -> Iterator[tuple[Array, int, float, int, str]]:
    """Without end: a cloud, its class, a number below 1 for its proportions, and for the two of
    a planted pair their shared number and its kind."""
    clouds, meshes = (open_path(data / name) for name in ("modelnet40_ply_hdf5_2048", "ModelNet10"))
    real = np.stack([clouds.read(position).points for position in range(len(clouds.items))])
    for number in range(1 << 62):
        draw, dials = random.random(), random.uniform(-1, 1, (4, 3))
        part = (dials[0, 1] + 1) / 2
        if draw < COPY_SHARE / 2:
            position = int(random.integers(len(meshes.items)))
            shape, item = meshes.read(position), meshes.items[position]
            mesh = trimesh.Trimesh(shape.points, shape.faces, process=False)
            samples = trimesh.sample.sample_surface(mesh, 2 * POINTS, seed=number)[0]
            both = _deformed(in_unit_sphere(y_up(samples, meshes.up)).T, dials)
            kind, twins = "resampled", [both[:POINTS], both[POINTS:]]
        else:
            position = int(random.integers(len(real)))
            cloud, item = _deformed(real[position], dials), clouds.items[position]
            kind, twins = "", [cloud]
            if draw < COPY_SHARE:
                copy = random.permutation(cloud) + random.normal(0, 0.001, cloud.shape)
                kind, twins = "moved", [cloud, copy @ random_rotation(random).T]
        for twin in twins:
            yield twin, clouds.classes.index(item.label), part, number, kind


def _deformed(points: Array, dials: Array) -> Array:
    """Stretch by up to 35%, then taper, bend and shear each axis along the next one."""
    stretch, taper, bend, shear = dials
    along = np.roll(points, 1, axis=1)
    return points * np.exp(0.3 * stretch + 0.2 * taper * along) + along * (
        0.15 * bend * along + 0.1 * shear
    )
