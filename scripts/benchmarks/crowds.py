"""Inputs that would make some stage quadratic, beside an ordinary one of the same size."""

import json
from pathlib import Path

import h5py
import numpy as np
import trimesh

from benchmarks.measuring import Bench, Cost, command
from m40clean.shapes import Shape
from m40clean.synthetic import off_text, random_rotation


def run(bench: Bench) -> None:
    def audit(source: Path) -> Cost:
        cost = command(
            "audit", source, "--out", (out := bench.fresh("crowd")), "--embedder", "none"
        )
        record = json.loads((out / "run.json").read_text())
        print(f"  {record['computed']['registrations']:,} registrations; {record['seconds']}")
        return cost

    baseline, against = audit(bench.clouds(bench.large)), f"{bench.large:,} clouds in 40 classes"
    bench.row("one class", audit(bench.clouds(bench.large, 1)), baseline, against)
    bench.row("1,000 classes", audit(bench.clouds(bench.large, 1000)), baseline, against)
    copies, random = bench.large * 100 // 123, np.random.default_rng(bench.seed)
    cube, meshes, clouds = trimesh.creation.box(), bench.fresh("cubes"), bench.folder / "cubes.h5"
    meshes.mkdir()
    for number in range(copies):
        points = cube.vertices @ random_rotation(random) * random.uniform(1, 2)
        (meshes / f"{number}.off").write_text(
            off_text(Shape(np.array(points), np.array(cube.faces)))
        )
    bench.row(f"{copies:,} cubes, each in its own pose", audit(meshes), baseline, against)
    copies //= 4
    with h5py.File(clouds, "w") as file:
        samples = trimesh.sample.sample_surface(cube, copies * 1024, seed=bench.seed)[0]
        file["data"] = samples.reshape(copies, -1, 3).astype(np.float32)
    bench.row(f"{copies:,} samplings of one cube", audit(clouds), baseline, against)
