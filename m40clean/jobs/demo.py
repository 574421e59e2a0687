"""Make a small dataset with planted faults, and audit it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from m40clean import run_folder
from m40clean.geometry.mesh import points_of
from m40clean.jobs.audit import Audit, audit
from m40clean.outputs import guard_files, new_folder
from m40clean.shapes import Array, Shape, rotation
from m40clean.synthetic import KINDS, from_boxes, furniture, joined, off_text, random_rotation
from m40clean.tables import FilePath
from m40clean.work import Progress, no_progress


class Planted(NamedTuple):
    id: str
    what: str
    check: str
    """The check that should flag it; empty for a decoy, which none should."""


@dataclass(frozen=True)
class Demo:
    data: Path
    audit: Audit
    planted: list[Planted]

    def flagged_by(self, object_id: str) -> list[str]:
        return [finding.check for finding in self.audit.findings if finding.id == object_id]


def demo(out: FilePath = "runs/demo", progress: Progress = no_progress) -> Demo:
    """Write the dataset to a folder beside `out`, and audit it into `out`."""
    run = Path(out)
    data = run.resolve().with_name(f"{run.resolve().name}_data")
    files, planted = _dataset()
    run_folder.guard(run)
    guard_files(data, files)
    with new_folder(data) as folder:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    return Demo(data, audit(data, run, progress=progress), planted)


def _dataset() -> tuple[dict[str, str], list[Planted]]:
    random = np.random.default_rng(0)
    files = {
        f"{kind}/{'train' if number < 30 else 'test'}/{number:02}.off": off_text(
            furniture(kind, random)
        )
        for kind in KINDS
        for number in range(40)
    }
    planted = []

    def plant(name: str, check: str, what: str, shape: Shape | str) -> None:
        files[name] = shape if isinstance(shape, str) else off_text(shape)
        planted.append(Planted(name, what, check))

    def copy(kind: str, linear: Array) -> Shape:
        """Add a training object, and return a changed copy of it."""
        original = furniture(kind, random)
        files[f"{kind}/train/{len(files)}.off"] = off_text(original)
        return _mapped(original, linear)

    def fresh(kind: str, linear: Array) -> Shape:
        return _mapped(furniture(kind, random), linear)

    same, (x_axis, _, z_axis) = np.eye(3), np.eye(3)
    plant(
        "chair/train/turned.off",
        "duplicates",
        "a copy in another pose",
        copy("chair", random_rotation(random)),
    )
    plant(
        "desk/train/larger.off",
        "duplicates",
        "a copy, half as large again",
        copy("desk", 1.5 * same),
    )
    plant(
        "chair/train/mirrored.off",
        "duplicates",
        "a mirror image",
        copy("chair", np.diag([-1, 1, 1])),
    )
    scan = points_of(copy("sofa", same), 4000) + random.normal(0, 0.05, (4000, 3))
    rows = "".join(f"{x:.3f} {y:.3f} {z:.3f}\n" for x, y, z in scan.tolist())
    plant("sofa/train/scan.xyz", "duplicates", "a noisy scan of a mesh", rows)
    plant(
        "sofa/train/wider.off",
        "",
        "a decoy: 15% wider, so no copy",
        copy("sofa", np.diag([1.15, 1, 1])),
    )
    plant(
        "shelf/test/leaked.off", "leakage", "a training object in the test set", copy("shelf", same)
    )
    plant("chair/test/cutout.off", "flat", "a flat cut-out", fresh("chair", np.diag([1e-3, 1, 1])))
    desk, chair = fresh("desk", same), fresh("chair", same)
    plant(
        "desk/train/office.off",
        "scenes",
        "a desk with a chair beside it",
        joined(desk, Shape(chair.points + 130 * x_axis, chair.faces)),
    )
    steps = from_boxes([(25 * n, 0, 18 * n, 25, 70, 4) for n in range(9)])
    plant("sofa/train/stairs.off", "outliers", "stairs, which belong to no class", steps)
    spiked = fresh("shelf", same)
    spiked = joined(
        spiked, Shape(np.array([[0, 0, 90], [0, 0.01, 90], [-700, 0, 300]]), np.array([[0, 1, 2]]))
    )
    plant("shelf/train/spike.off", "corrupt", "a spike from a bad triangle", spiked)
    plant("desk/train/cut.off", "corrupt", "a truncated file", files["desk/train/08.off"][:900])
    plant("shelf/train/misfiled.off", "labels", "a desk among the shelves", fresh("desk", same))
    plant(
        "sofa/test/sideways.off",
        "alignment",
        "a quarter turn off",
        fresh("sofa", rotation(z_axis, 90)),
    )
    plant(
        "chair/train/fallen.off",
        "alignment",
        "lying on its back",
        fresh("chair", rotation(x_axis, 90)),
    )
    plant(
        "desk/test/millimetres.off",
        "scale",
        "in millimetres, not centimetres",
        fresh("desk", 10 * same),
    )
    return files, planted


def _mapped(shape: Shape, linear: Array) -> Shape:
    return Shape(shape.points @ linear.T, shape.faces)
