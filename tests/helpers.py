"""Made-up data, and ways to look at results without the code under test."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import trimesh

from m40clean.datasets.modelnet import census
from m40clean.run_folder import TABLES
from m40clean.shapes import Shape
from m40clean.synthetic import KINDS, furniture, off_text, random_rotation

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("M40CLEAN_TEST_DATA", ROOT.parent / "shared" / "data"))


def cli(*arguments):
    command = [sys.executable, "-m", "m40clean", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def audit_tables(run):
    return {name: Path(run, name).read_bytes() for name in TABLES}


def manifest(*lines, name="edits.csv"):
    Path(name).write_text("\n".join(["id,action,value,reason", *lines, ""]))
    return name


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def meshes(count, seed=0):
    random, kinds = np.random.default_rng(seed), list(KINDS)
    return [furniture(kinds[number % len(kinds)], random) for number in range(count)]


def as_trimesh(shape):
    return trimesh.Trimesh(shape.points, shape.faces, process=False)


def scan(shape, count, seed):
    return np.array(trimesh.sample.sample_surface(as_trimesh(shape), count, seed=seed)[0])


def unit_sphere(points):
    points = points - points.mean(axis=0)
    return (points / np.linalg.norm(points, axis=1).max()).astype(np.float32)


def similarity(seed, scale=1.0, mirror=False):
    random, matrix = np.random.default_rng(seed), np.eye(4)
    matrix[:3, :3] = random_rotation(random) * scale * [-1 if mirror else 1, 1, 1]
    matrix[:3, 3] = random.normal(0, 100 * scale, 3)
    return matrix


def moved(shape, matrix):
    if isinstance(shape, Shape):
        return Shape(moved(shape.points, matrix), shape.faces)
    return shape @ matrix[:3, :3].T + matrix[:3, 3]


def stretched(shape, factor=1.15):
    longest = np.eye(3)[np.ptp(shape.points, axis=0).argmax()]
    return Shape(shape.points * (1 + (factor - 1) * longest), shape.faces)


def chromium(playwright):
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs Chromium on the PATH")
    return playwright.chromium.launch(
        executable_path=path, args=["--disable-background-networking"]
    )


def write_tree(root, shapes):
    for name, shape in shapes.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(shape if isinstance(shape, str) else off_text(shape))
    return Path(root)


def stand(random, count):
    """A wide cloud with a closed back, y up."""
    points = random.uniform(-1, 1, (count, 3))
    points[: count // 2, 2] = -1
    return unit_sphere(points * [1, random.uniform(0.3, 0.6), random.uniform(0.2, 0.4)])


def write_release(folder, shards, classes):
    """`shards` maps a name such as `train0` to rows of (id, class, cloud)."""
    folder.mkdir(parents=True)
    (folder / "shape_names.txt").write_text("\n".join(classes) + "\n")
    for name, objects in shards.items():
        data = np.array([cloud for _, _, cloud in objects], np.float32)
        with h5py.File(folder / f"ply_data_{name}.h5", "w") as file:
            file.create_dataset("data", data=data, compression="gzip")
            file["label"] = np.array([[classes.index(c)] for _, c, _ in objects], np.uint8)
            file["normal"] = data / np.linalg.norm(data, axis=2, keepdims=True)
            file["faceId"] = (np.abs(np.nan_to_num(data[..., 0])) * 999).astype(np.int32)
        entries = [f"{label}/{object_id}.ply" for object_id, label, _ in objects]
        (folder / f"ply_data_{name[:-1]}_{name[-1]}_id2file.json").write_text(json.dumps(entries))
        with (folder / f"{name[:-1]}_files.txt").open("a") as listing:
            listing.write(f"data/modelnet40_ply_hdf5_2048/ply_data_{name}.h5\n")
    return folder


# The made-up test stands that are a quarter turn off, with the turn that puts them right.
TURNED = {"tv_stand_0270": 90, "tv_stand_0300": 270, "tv_stand_0367": 90}


def modelnet_clouds(count=128):
    random = np.random.RandomState(0)
    for item in sorted(census()[0]):
        cloud = stand(random, count)
        for _ in range(TURNED.get(item.id, 0) // 90):
            cloud = cloud[:, [2, 1, 0]] * np.float32([-1, 1, 1])
        yield item, cloud


def write_modelnet(folder):
    objects = [(item, cloud) for item, cloud in modelnet_clouds() if item.id not in census()[1]]
    order = np.random.RandomState(1).permutation(len(objects))
    shards = {}
    for split in ("train", "test"):
        own = [objects[at] for at in order if objects[at][0].split == split]
        for start in range(0, len(own), 2048):
            part = own[start : start + 2048]
            shards[f"{split}{start // 2048}"] = [(i.id, i.label, cloud) for i, cloud in part]
    return write_release(folder, shards, sorted({item.label for item, _ in objects}))


def read_release(folder, split):
    """Every key of a split, and its `entry` names, read as a training script would."""
    parts = []
    for line in (Path(folder) / f"{split}_files.txt").read_text().split():
        name = Path(line).name
        with h5py.File(Path(folder) / name, "r") as file:
            parts.append({key: file[key][:] for key in file})
        listing = Path(folder) / f"{name[:-4]}_{name[-4]}_id2file.json"
        parts[-1]["entry"] = np.array(json.loads(listing.read_text()), object)
    table = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    return table | {"id": [Path(entry).stem for entry in table["entry"]]}
