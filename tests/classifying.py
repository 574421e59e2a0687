"""Small labelled datasets for the classifiers' tests."""

from pathlib import Path

import h5py
import numpy as np
from helpers import meshes, scan, unit_sphere, write_release

from m40clean.shapes import y_up
from m40clean.synthetic import KINDS

CLASSES = list(KINDS)
TINY = {"points": 32, "image_size": 16, "epochs": 2, "precision": "float32", "device": "cpu"}


def furniture_objects(count, seed, points=96):
    """Rows of (id, class, cloud), y up and all facing one way."""
    return [
        (
            f"{CLASSES[n % 4]}_{seed}{n:03}",
            CLASSES[n % 4],
            unit_sphere(y_up(scan(m, points, n), "z")),
        )
        for n, m in enumerate(meshes(count, seed))
    ]


def write_furniture(folder, train=40, test=12, move=lambda label, cloud: cloud):
    shards = {"train0": furniture_objects(train, 1), "test0": furniture_objects(test, 2)}
    moved = {name: [(i, c, move(c, x)) for i, c, x in rows] for name, rows in shards.items()}
    return write_release(Path(folder), moved, CLASSES)


def write_scans(folder):
    """ScanObjectNN's files, with two made-up clouds of each class in each."""
    random = np.random.default_rng(0)
    for split in ("main_split", "main_split_nobg"):
        Path(folder, split).mkdir(parents=True)
        for part in ("training", "test"):
            name = f"{part}_objectdataset_augmentedrot_scale75.h5"
            with h5py.File(Path(folder, split, name), "w") as file:
                file["data"] = random.normal(3, 1, (30, 64, 3)).astype(np.float32)
                file["label"] = np.arange(30) % 15
    return Path(folder)
