"""Measure the duplicate search against a pair truth, and its pairs again with Open3D.

DATA holds `modelnet40_ply_hdf5_2048`, `ModelNet10` and `airplanes`; see docs/accuracy.md.
Needs the open3d extra.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import open3d
import trimesh

import m40clean
from m40clean.datasets import open_path
from m40clean.jobs.audit import Audit
from m40clean.ops.cpu import farthest_points
from m40clean.settings import MAX_DISTANCE_FACTOR, Settings
from m40clean.shapes import Array
from m40clean.synthetic import random_rotation
from m40clean.tables import read_table, write_table

PAIRS = "duplicates,leakage"


def show(what: str, file: Path, truth: Path | None = None, **options: Any) -> None:
    figures = m40clean.evaluate(file, truth, **options)["scores"]["duplicates"]
    rates = ", ".join(f"{name} {figures[name]:.3f}" for name in ("precision", "recall", "f1"))
    print(
        f"  {what}: {rates} ({figures['hits']} hits, {figures['claims']} claims, {figures['positives']} true)"
    )


def subset(result: Audit, name: str, keep: Any) -> Path:
    path = result.folder / f"{name}.csv"
    write_table(
        path,
        ["a", "b", "relation"],
        [(p.a.id, p.b.id, p.match.relation) for p in result.pairs if keep(p.match)],
    )
    return path


def surface_points(mesh: trimesh.Trimesh, count: int, random: np.random.Generator) -> Array:
    return np.array(trimesh.sample.sample_surface(mesh, count, seed=int(random.integers(2**31)))[0])


def measure_distances(
    a: trimesh.Trimesh, b: trimesh.Trimesh, transform: Array
) -> tuple[float, float]:
    """Return the 99th percentile and the greatest distance, by trimesh's samples and Open3D."""
    percentiles, maxima, a = [], [], a.copy().apply_transform(transform)
    for source, target in ((a, b), (b, a)):
        points = surface_points(source, 50_000, np.random.default_rng(0))
        centre, radius = points.mean(axis=0), np.sqrt(points.var(axis=0).sum())
        scene = open3d.t.geometry.RaycastingScene()
        scene.add_triangles(
            np.float32((target.vertices - centre) / radius), np.uint32(target.faces)
        )
        corners = source.vertices[np.unique(source.faces[source.area_faces > 0])]
        queries = np.float32((np.vstack([points, corners]) - centre) / radius)
        distances = scene.compute_distance(queries).numpy()
        percentiles.append(np.percentile(distances[: len(points)], 99))
        maxima.append(distances.max())
    return float(max(percentiles)), float(max(maxima))


def write_bounded_truth(truth: Path, out: Path) -> Path:
    """Write the truth with `same` as m40clean defines it: `max_distance` is bounded too."""
    rows = (row for _, row in read_table(truth, ["a", "b"]).records())
    limit = MAX_DISTANCE_FACTOR * Settings.same_distance
    pairs = [
        (r["a"], r["b"], r["relation"] if float(r["max_distance"] or 0) < limit else "near")
        for r in rows
    ]
    write_table(out, ["a", "b", "relation"], pairs)
    shutil.copyfile(truth.with_suffix(".ids.txt"), out.with_suffix(".ids.txt"))
    return out


def planted(meshes: dict[str, trimesh.Trimesh], scratch: Path, random: np.random.Generator) -> None:
    def posed(points: Array) -> Array:
        points = (
            points
            @ random_rotation(random)
            * [random.choice([1, -1]), 1, 1]
            * 10 ** random.uniform(-2, 2)
        )
        return points + random.normal(size=3) * np.ptp(points)

    def noisy(points: Array, mesh: trimesh.Trimesh) -> Array:
        return points + random.normal(
            0, 0.002 * np.sqrt(surface_points(mesh, 999, random).var(axis=0).sum()), points.shape
        )

    def strays(points: Array) -> Array:
        return np.vstack(
            [points, points.mean(axis=0) + random.uniform(-1, 1, (5, 3)) * np.ptp(points)]
        )

    def remeshed(mesh: trimesh.Trimesh) -> tuple[Array, Array]:
        finer = mesh.subdivide()
        order = random.permutation(len(finer.vertices))
        return posed(finer.vertices[order]), np.argsort(order)[random.permutation(finer.faces)]

    def longer(mesh: trimesh.Trimesh) -> trimesh.Trimesh:
        return trimesh.Trimesh(
            mesh.vertices * (1 + 0.15 * np.eye(3)[mesh.extents.argmax()]), mesh.faces, process=False
        )

    def cloud(mesh: trimesh.Trimesh, count: int = 1024) -> Array:
        return posed(surface_points(mesh, count, random))

    ways = {
        "mesh, any pose, size and mirror": lambda m: (m, (posed(m.vertices), m.faces)),
        "mesh, retriangulated and reordered": lambda m: (m, remeshed(m)),
        "mesh, noise of 0.2%": lambda m: (m, (posed(noisy(m.vertices, m)), m.faces)),
        "mesh and 1,024 points": lambda m: (m, cloud(m)),
        "mesh and 5,000 points, noise, strays": lambda m: (
            m,
            posed(strays(noisy(surface_points(m, 5000, random), m))),
        ),
        "cloud, same points, noise, strays": lambda m: (
            p := surface_points(m, 1024, random),
            posed(strays(noisy(random.permutation(p), m))),
        ),
        "cloud, sampled anew": lambda m: (cloud(m), cloud(m)),
        "cloud, sampled anew at 4,000": lambda m: (cloud(m), cloud(m, 4000)),
        "STRETCHED mesh": lambda m: (m, (posed(longer(m).vertices), m.faces)),
        "STRETCHED cloud": lambda m: (cloud(m), cloud(longer(m))),
    }
    chosen = [
        meshes[name]
        for name in random.choice(
            [n for n, m in meshes.items() if len(m.faces) < 30_000], 300, replace=False
        )
    ]
    ids = [f"{number:03}{suffix}" for number in range(len(chosen)) for suffix in ("", "copy")]
    for way, make in ways.items():
        source = m40clean.Arrays([shape for mesh in chosen for shape in make(mesh)], ids=ids)
        result = m40clean.audit(source, scratch / "planted", checks="duplicates", embedder="none")
        found = sum(p.match.relation == "same" and p.b.id == f"{p.a.id}copy" for p in result.pairs)
        print(f"  {way}: {found} of {len(chosen)} same")


def main(data: Path, truth: Path, scratch: Path) -> None:
    random, tree = np.random.default_rng(7), open_path(data / "ModelNet10")
    meshes = {
        item.id: trimesh.load_mesh(file, process=False)
        for item, file in zip(tree.items, tree.files, strict=True)
    }
    print("Meshes")
    result = m40clean.audit(tree, scratch / "meshes", checks=PAIRS, embedder="none")
    truth = write_bounded_truth(truth, scratch / "truth.csv")
    distances = np.array(
        [
            measure_distances(meshes[a.id], meshes[b.id], match.transform)
            for a, b, match in result.pairs
            if match.relation == "same"
        ]
    )
    print(
        f"  Open3D confirms {(distances < [0.01, 0.05]).all(axis=1).sum()} of {len(distances)} same pairs"
    )
    print(
        f"  pairs with two labels: {sum(p.label_conflict and p.match.relation == 'same' for p in result.pairs)}"
    )
    runs = {"meshes": result}
    for name, count in (("1,024 random points", 1024), ("2,048 farthest points", 2048)):
        clouds = []
        for mesh in meshes.values():
            points, picks = surface_points(mesh, 10_000, random), np.arange(count, dtype=np.int32)
            points -= points.mean(axis=0)
            if count == 2048:
                farthest_points(np.ascontiguousarray(points.T, np.float32), picks)
            clouds.append(points[picks] / np.linalg.norm(points[picks], axis=1).max())
        runs[name] = m40clean.audit(
            m40clean.Arrays(clouds, ids=list(meshes)), scratch / str(count), checks=PAIRS, up="z"
        )
    for name, run in runs.items():
        show(name, run.folder, truth)

    print("The whole 1,024-point copy")
    whole = data / "modelnet40_ply_hdf5_2048"
    result = m40clean.audit(whole, scratch / "whole", checks=f"{PAIRS},flat")
    show("pairs", result.folder, truth)
    same_drops = m40clean.export(result.folder, drop="same").file
    print(f"  objects that each level drops: {result.record['drops']}")
    show("released duplicates", result.folder)
    print(f"  flat: {Counter(finding.split for finding in result.found('flat'))}")
    left = set(m40clean.load(whole, "v4", None, same_drops).ids)
    in_v4 = set(m40clean.load(whole, "v4", None).ids)
    print(
        f"  of {len(result.groups)} groups, none is left of {sum(not left & {i.id for i in g} for g in result.groups)} after v4 and --drop same, and of {sum(not in_v4 & {i.id for i in g} for g in result.groups)} after v4 alone"
    )
    show(
        "the paper's rule",
        m40clean.audit(whole, scratch / "whole", checks=PAIRS, method="paper").folder,
        truth,
    )

    print("Airplanes")
    result = m40clean.audit(data / "airplanes", scratch / "airplanes", checks=PAIRS)
    show("released duplicates", result.folder)
    upright = subset(
        result,
        "upright",
        lambda m: m.relation == "same" and np.trace(m.transform[:3, :3]) / m.scale > 2.99,
    )
    show("only same pairs in one pose", upright, audit=result.folder)
    print("Planted copies")
    planted(meshes, scratch, random)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("truth", type=Path, help="surface_pairs.csv")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, arguments.truth, arguments.keep or Path(folder))
