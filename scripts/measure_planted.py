"""Plant faults in 3% of real objects, and measure how well each check finds them.

The classes are split in two by alphabetical place. The checks were tuned on the first half;
`--half 1`, the default, measures on the other. Comparing with cleanlab needs it installed.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from benchmarks.measuring import cached_embeddings

import m40clean
from m40clean.datasets import open_path
from m40clean.datasets.base import Item
from m40clean.evaluation.metrics import ranking_report
from m40clean.geometry.closest import find_largest_distances, tree_of
from m40clean.geometry.mesh import measure, sample
from m40clean.jobs.audit import Audit
from m40clean.manifest import Edit
from m40clean.shapes import Array, Shape, rotation
from m40clean.synthetic import random_rotation

SHARE = 0.03
X, Y, Z = np.eye(3)


class Bench:
    def __init__(self, source: Path, half: int, seed: int, scratch: Path) -> None:
        dataset = open_path(source)
        chosen = [
            at
            for at, item in enumerate(dataset.items)
            if dataset.classes.index(item.label) % 2 == half
        ]
        self.items = [dataset.items[at] for at in chosen]
        self.shapes = [dataset.read(at) for at in chosen]
        self.classes = sorted({item.label for item in self.items})
        self.up, self.random, self.run = (
            dataset.up,
            np.random.default_rng(seed),
            scratch / source.name,
        )
        print(f"{source.name}: {len(chosen):,} objects of {', '.join(self.classes)}")

    def victims(self) -> list[int]:
        return self.random.choice(
            len(self.items), round(SHARE * len(self.items)), replace=False
        ).tolist()

    def audit(
        self, check: str, shapes: dict[int, Shape], items: list[Item] | None = None, **settings: str
    ) -> Audit:
        ids, labels, splits = zip(*(items or self.items), strict=True)
        source = m40clean.Arrays(
            [shapes.get(at, s) for at, s in enumerate(self.shapes)], labels, splits, ids
        )
        return m40clean.audit(source, self.run, checks=check, up=self.up, **settings)

    def ranked(self, check: str, what: str, spoil: Callable[[Array], Array]) -> None:
        spoilt = {at: Shape(unit_sphere(spoil(self.shapes[at].points))) for at in self.victims()}
        result, planted = self.audit(check, spoilt), {self.items[at].id for at in spoilt}
        print(
            f"  {check}, {what}: {quality(result.scores[check], planted)}, {flags(result, check, planted)}"
        )


def unit_sphere(points: Array) -> Array:
    points = points - points.mean(axis=0)
    return (points / np.linalg.norm(points, axis=1).max()).astype(np.float32)


def quality(scores: dict[str, float], planted: set[str]) -> str:
    return f"average precision {ranking_report(scores, planted, lambda _: '')['average_precision']:.3f}"


def flags(result: Audit, check: str, planted: set[str]) -> str:
    flagged = {finding.id for finding in result.found(check)}
    others = len(flagged - planted) / (len(result.scores[check]) - len(planted))
    return f"{len(flagged & planted)} of {len(planted)} flagged, and {others:.1%} of the rest"


def clouds(bench: Bench) -> None:
    random = bench.random

    def scene(points: Array, gaps: tuple[float, float]) -> Array:
        count = len(points)
        for _ in range(random.choice([1, 1, 2])):
            other = bench.shapes[random.integers(len(bench.shapes))].points * random.uniform(
                0.6, 1.2
            )
            way = rotation(Y, random.choice([0, 90, random.uniform(0, 360)])) @ X
            shift = way * ((points @ way).max() - (other @ way).min() + random.uniform(*gaps))
            points = np.vstack(
                [points, other + shift + Y * (points[:, 1].min() - other[:, 1].min())]
            )
        return random.permutation(points)[:count]

    def strays(points: Array) -> Array:
        far = random_rotation(random) @ X * random.uniform(2.5, 8) + random.normal(
            0, 0.1, (random.integers(1, 30), 3)
        )
        return np.vstack([far, points[len(far) :]])

    def spike(points: Array) -> Array:
        line = np.outer(random.uniform(0, random.uniform(3, 6), 30), random_rotation(random) @ X)
        return np.vstack([points[0] + line, points[30:]])

    def collapsed(points: Array) -> Array:
        kept = int(len(points) * random.uniform(0.1, 0.6))
        return np.vstack(
            [
                points[:kept],
                points[random.integers(random.choice([1, kept]), size=len(points) - kept)],
            ]
        )

    def blob(points: Array) -> Array:
        return random.normal(size=points.shape) * random.uniform(0.4, 1, 3)

    bench.ranked("scenes", "0.1 to 0.6 radii apart", lambda points: scene(points, (0.1, 0.6)))
    bench.ranked("scenes", "0 to 0.1 radii apart", lambda points: scene(points, (0, 0.1)))
    for spoil in (strays, spike, collapsed):
        bench.ranked("corrupt", spoil.__name__, spoil)
    bench.ranked("outliers", "blobs", blob)
    bench.ranked(
        "outliers",
        "stretched 3 times",
        lambda points: points * (1 + 2 * np.eye(3)[random.integers(3)]),
    )
    label_flips(bench)


def label_flips(bench: Bench) -> None:
    items, flipped = list(bench.items), bench.victims()
    for at in flipped:
        others = [name for name in bench.classes if name != items[at].label]
        items[at] = items[at]._replace(label=str(bench.random.choice(others)))
    planted, rankings = {items[at].id for at in flipped}, {}
    for embedder in ("none", "pointnext-s"):
        result = bench.audit("labels", {}, items, embedder=embedder)
        rankings[f"embedder {embedder}"] = result.scores["labels"]
        print(f"  labels, embedder {embedder}: {flags(result, 'labels', planted)}")
    try:
        rankings["cleanlab"] = cleanlab_scores(bench, items)
    except ImportError:
        print("  cleanlab is not installed")
    for method, scores in rankings.items():
        for split in ("train", "test"):
            own = {item.id: scores[item.id] for item in items if item.split == split}
            print(f"  labels, {method}, {split}: {quality(own, planted & own.keys())}")


def cleanlab_scores(bench: Bench, items: list[Item]) -> dict[str, float]:
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict
    from sklearn.preprocessing import StandardScaler

    vectors = cached_embeddings(bench.run, [item.id for item in items])
    labels = np.array([bench.classes.index(item.label) for item in items])
    inputs = StandardScaler().fit_transform(vectors.astype(np.float32))
    model = LogisticRegression(C=0.01, max_iter=300)
    probabilities = cross_val_predict(model, inputs, labels, cv=5, method="predict_proba")
    return dict(
        zip(
            (item.id for item in items),
            -get_label_quality_scores(labels, probabilities),
            strict=True,
        )
    )


def shows(shape: Shape, turn: Array) -> bool:
    """Whether a turn moves a tenth of a mesh's surface by more than a tenth of its radius."""
    mesh = measure(shape)
    return find_largest_distances(tree_of(mesh), sample(mesh, 1000) @ turn.T, 101, 0.1)[0] > 0.1


def meshes(bench: Bench, rounds: int = 5) -> None:
    random, up = bench.random, np.eye(3)["xyz".index(bench.up)]
    kinds: dict[str, Callable[[], Array]] = {
        "quarter turns": lambda: rotation(up, random.choice([90, 270])),
        "half turns": lambda: rotation(up, 180),
        "other headings": lambda: rotation(up, random.uniform(25, 65) + 90 * random.integers(4)),
        "on their side": lambda: rotation(
            random.permutation([X, np.cross(up, X)])[0], random.choice([90, 180, 270])
        ),
        "any turn": lambda: random_rotation(random),
    }
    for kind, turn in kinds.items():
        counts = np.zeros(5)
        for _ in range(rounds):
            turns = {at: turn() for at in bench.victims()}
            turned = {
                at: Shape(bench.shapes[at].points @ t.T, bench.shapes[at].faces)
                for at, t in turns.items()
            }
            found = {f.id: f.value for f in bench.audit("alignment", turned).found("alignment")}
            for at, planted in turns.items():
                value = found.pop(bench.items[at].id, None)
                if shows(bench.shapes[at], planted):
                    left = value and Edit("", "rotate", value).linear() @ planted
                    right = value is not None and (
                        np.trace(left) > 2.9 or not shows(bench.shapes[at], left)
                    )
                    counts[:3] += 1, value is not None, right
            counts[3:] += len(found), len(bench.items) - len(turns)
        print(
            f"  alignment, {kind}: of {counts[0]:.0f} that show, {counts[1] / counts[0]:.1%} flagged and "
            f"{counts[2] / counts[0]:.1%} put right; {counts[3] / counts[4]:.1%} of the rest flagged"
        )
    for factor in (10, 25.4, 1 / 10, 1 / 25.4):
        hits = named = total = 0
        for _ in range(rounds):
            scaled = {
                at: Shape(bench.shapes[at].points * factor, bench.shapes[at].faces)
                for at in bench.victims()
            }
            found = {f.id: float(f.value) for f in bench.audit("scale", scaled).found("scale")}
            values = [found[bench.items[at].id] for at in scaled if bench.items[at].id in found]
            hits, total = hits + len(values), total + len(scaled)
            named += sum(abs(value * factor - 1) < 0.01 for value in values)
        print(
            f"  scale, x{factor:.3g}: of {total}, {hits / total:.1%} flagged and {named / total:.1%} named"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sources", type=Path, nargs="+", help="HDF5 clouds, or aligned meshes in their own units"
    )
    parser.add_argument("--half", type=int, choices=(0, 1), default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs' caches")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for path in arguments.sources:
            bench = Bench(path, arguments.half, arguments.seed, arguments.keep or Path(folder))
            (clouds if bench.shapes[0].faces is None else meshes)(bench)
