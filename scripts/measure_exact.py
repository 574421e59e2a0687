"""Measure the automatic drops on a directory of meshes, and on copies and changes planted in it.

Each planted file is written by trimesh. Every automatic drop among the meshes themselves is
checked again, by its bytes or by the distance of each vertex to the other's nearest.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial import KDTree

import m40clean
from m40clean.datasets import open_path
from m40clean.datasets.tree import shape_files
from m40clean.jobs.audit import Audit
from m40clean.synthetic import random_rotation

type Edit = Callable[[trimesh.Trimesh, np.random.Generator], trimesh.Trimesh]

SUFFIXES = (".stl", ".ply", ".obj", ".off", ".glb")
MAX_FACES = 50_000


def move(mesh: trimesh.Trimesh, random: np.random.Generator) -> trimesh.Trimesh:
    vertices = mesh.vertices @ random_rotation(random) + random.normal(size=3) * mesh.scale
    return trimesh.Trimesh(vertices, mesh.faces, process=False)


def reorder(mesh: trimesh.Trimesh, random: np.random.Generator) -> trimesh.Trimesh:
    order = random.permutation(len(mesh.vertices))
    faces = np.argsort(order)[np.roll(random.permutation(mesh.faces), 1, axis=1)]
    return trimesh.Trimesh(mesh.vertices[order], faces, process=False)


def stretch(mesh: trimesh.Trimesh, random: np.random.Generator) -> trimesh.Trimesh:
    factors = 1 + 3e-4 * np.eye(3)[mesh.extents.argmax()]
    return trimesh.Trimesh(mesh.vertices * factors, mesh.faces, process=False)


def pull_vertex(mesh: trimesh.Trimesh, random: np.random.Generator) -> trimesh.Trimesh:
    """Move a vertex of the convex hull outward, so that it leaves the surface."""
    direction, vertices = random_rotation(random)[0], np.array(mesh.vertices)
    vertices[(vertices @ direction).argmax()] += 1e-4 * mesh.scale * direction
    return trimesh.Trimesh(vertices, mesh.faces, process=False)


PLANTS: dict[str, tuple[Edit, ...]] = {
    "copy, saved again": (),
    "copy, moved": (move,),
    "copy, moved and reordered": (reorder, move),
    "copy, subdivided, moved and reordered": (lambda mesh, _: mesh.subdivide(), reorder, move),
    "change, 0.03% longer": (stretch, reorder, move),
    "change, one vertex by 0.01% of the diagonal": (pull_vertex, reorder, move),
}


def audit(source: Path, scratch: Path) -> Audit:
    return m40clean.audit(source, scratch / "run", checks="duplicates", embedder="none")


def load_mesh(path: Path) -> trimesh.Trimesh:
    mesh = trimesh.load_mesh(path, process=path.suffix.lower() == ".stl")
    return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)


def measure_source(source: Path, files: dict[str, Path], scratch: Path) -> None:
    result = audit(source, scratch)
    matches = {(pair.a.id, pair.b.id): pair.match for pair in result.pairs}
    print(f"{len(files):,} meshes; objects that each level drops: {result.record['drops']}")
    for edit in result.edits:
        a, b = sorted((edit.id, edit.value))
        if files[a].read_bytes() == files[b].read_bytes():
            proof = "equal bytes"
        else:
            first = load_mesh(files[a]).apply_transform(matches[a, b].transform).vertices
            second = load_mesh(files[b]).vertices
            distance = max(
                KDTree(p).query(q)[0].max() for p, q in ((first, second), (second, first))
            )
            proof = f"vertices within {distance / np.ptp(second, axis=0).max():.1e} of the size"
        print(f"  {edit.id} for {edit.value}: {proof}")


def measure_plants(files: list[Path], scratch: Path, random: np.random.Generator) -> None:
    """Each mesh and its planted version form a class, so no other mesh can be their keeper."""
    for name, edits in PLANTS.items():
        shutil.rmtree(scratch / "planted", ignore_errors=True)
        for index, file in enumerate(files):
            directory, mesh = scratch / "planted" / f"part{index}", load_mesh(file)
            directory.mkdir(parents=True)
            shutil.copyfile(file, directory / f"original{file.suffix}")
            for edit in edits:
                mesh = edit(mesh, random)
            mesh.export(directory / f"planted{SUFFIXES[index % len(SUFFIXES)]}")
        result = audit(scratch / "planted", scratch)
        print(f"  {name}: {len(result.edits)} of {len(files)} dropped", flush=True)


def main(source: Path, count: int, seed: int, scratch: Path) -> None:
    paths = [source / path for path in shape_files(source)[0]]
    files = dict(zip((item.id for item in open_path(source).items), paths, strict=True))
    measure_source(source, files, scratch)
    random = np.random.default_rng(seed)
    shuffled = (paths[index] for index in random.permutation(len(paths)))
    usable = (path for path in shuffled if 0 < len(load_mesh(path).faces) <= MAX_FACES)
    measure_plants(list(islice(usable, count)), scratch, random)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a directory of meshes")
    parser.add_argument("--count", type=int, default=300, help="meshes to plant copies of")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(**vars(parser.parse_args()), scratch=Path(scratch_directory))
