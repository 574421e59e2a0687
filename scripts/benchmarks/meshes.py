"""Trees of OFF meshes, beside trimesh on the same cores. Its hash finds few of the copies."""

import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import trimesh

import m40clean
from benchmarks.measuring import Bench, command, python, seconds
from benchmarks.startup import small_meshes
from m40clean.datasets import open_path
from m40clean.formats import read_shape
from m40clean.geometry.mesh import points_of
from m40clean.synthetic import off_text, random_rotation
from m40clean.work import Workers, available_cores

SAMPLES = 1024
MESH_FORMATS = {
    "obj": {"file_type": "obj"},
    "ply": {"file_type": "ply"},
    "text.ply": {"file_type": "ply", "encoding": "ascii"},
    "stl": {"file_type": "stl"},
    "text.stl": {"file_type": "stl_ascii"},
    "glb": {"file_type": "glb"},
}


def ours(path: Path) -> None:
    points_of(read_shape(path, path.read_bytes()), SAMPLES)


def theirs(path: Path) -> None:
    if path.suffix == ".xyz" or "cloud" in path.name:
        trimesh.load(path, process=False)
    else:
        trimesh.load_mesh(path, process=False).sample(SAMPLES)


def their_hash(path: Path) -> str:
    return trimesh.load_mesh(path).identifier_hash


def on_all_cores(function: Callable[[Path], object], files: list[Path]) -> float:
    """Trimesh holds the GIL, so it gets processes."""
    with ProcessPoolExecutor(available_cores()) as pool:
        return seconds(lambda: list(pool.map(function, files, chunksize=8)))


def converted(files: list[Path], folder: Path) -> dict[str, list[Path]]:
    copies: dict[str, list[Path]] = {}
    for number, file in enumerate(files):
        mesh = trimesh.load_mesh(file, process=False)
        cloud = trimesh.PointCloud(mesh.sample(10_000))
        exports = {name: mesh.export(**options) for name, options in MESH_FORMATS.items()}
        exports["gltf"] = mesh.scene().export(file_type="gltf", embed_buffers=True)["model.gltf"]
        exports["cloud.ply"] = cloud.export(file_type="ply")
        exports["xyz"] = cloud.export(file_type="xyz")
        for name, data in exports.items():
            copies.setdefault(name, []).append(path := folder / f"{number}.{name}")
            path.write_bytes(data.encode() if isinstance(data, str) else data)
    return copies


def run(bench: Bench) -> None:
    for source in (small_meshes(bench), moved_meshes(bench)):
        files = sorted(source.rglob("*.off"))
        size, out = f"{len(files):,} meshes", bench.fresh("built")
        bare = ["--checks", "duplicates", "--embedder", "none", "--out"]
        imports, hashing = python("-c", "import trimesh").seconds, on_all_cores(their_hash, files)
        against, folder = "trimesh's hash", bench.fresh("mesh-run")
        audit = command("audit", source, *bare, folder)
        bench.row(f"duplicates, no embedder, {size}, command", audit, imports + hashing, against)
        audit = seconds(
            partial(
                m40clean.audit, source, bench.fresh("bare"), checks="duplicates", embedder="none"
            )
        )
        bench.row(f"duplicates, no embedder, {size}, Python", audit, hashing, against)
        again = command("audit", source, *bare, folder)
        bench.row(f"the same again, {size}, command", again, imports + hashing, against)
        one = seconds(partial(their_hash, files[0]))
        query = partial(m40clean.query, folder, files[0])
        bench.both(f"query, {size}", ["query", folder, files[0]], query, one, against, "trimesh")
        bench.both(
            f"build, {size}",
            ["build", source, "--manifest", folder / "manifest.csv", "--out", out],
            partial(m40clean.build, source, None, folder / "manifest.csv", out),
            seconds(partial(shutil.copytree, source, bench.fresh("copy"))),
            "copying the files",
        )
    reading(bench, files)


def reading(bench: Bench, files: list[Path]) -> None:
    taken = seconds(lambda: list(Workers().map("", ours, files, batch=8)))
    bench.row("read and sample OFF", taken, on_all_cores(theirs, files), "trimesh")
    some = [files[n] for n in np.random.default_rng(bench.seed).permutation(len(files))[:60]]
    (folder := bench.fresh("formats")).mkdir()
    for kind, copies in converted(some, folder).items():
        times = [
            min(seconds(lambda f=read, c=copies: list(map(f, c))) for _ in range(2))
            for read in (ours, theirs)
        ]
        bench.row(f"read and sample {len(copies)} {kind}, one core", *times, "trimesh")


def moved_meshes(bench: Bench) -> Path:
    """ModelNet10, each mesh in a pose and a size of its own."""
    source, real = bench.folder / "large-meshes", open_path(bench.data / "ModelNet10")
    random = np.random.default_rng(bench.seed)
    for position, item in enumerate([] if source.exists() else real.items):
        shape = real.read(position).moved(random_rotation(random) * random.uniform(0.5, 2))
        path = source / item.label / item.split / f"{item.id}.off"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(off_text(shape))
    return source
