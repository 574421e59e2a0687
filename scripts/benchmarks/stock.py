"""The baseline for clouds: plain PyTorch, FAISS, and Open3D's ICP on the pairs under the paper's
cosine distance. Its first and last stages are timed on a sample and scaled up."""

from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
import open3d
import plain
import torch
from safetensors.torch import load_file

from benchmarks.measuring import cached_embeddings, python, seconds
from m40clean.datasets import open_path
from m40clean.pipeline.embeddings import BUNDLED

PAPER_COSINE = 0.01
_SAMPLE = 96


class Stock(NamedTuple):
    """Seconds."""

    imports: float
    embedding: float
    search: float
    registration: float
    query: float
    """To embed one more shape and register it with 16 neighbours."""

    @property
    def audit(self) -> float:
        return self.embedding + self.search + self.registration


def stock_pipeline(source: Path, run: Path) -> Stock:
    """The embeddings that it searches are taken from `run`, which has those of the same network."""
    dataset, random = open_path(source), np.random.default_rng(0)
    count, weights = len(dataset.items), load_file(BUNDLED["pointnext-s"])
    some = torch.from_numpy(np.stack([dataset.read(p).points[:1024] for p in range(_SAMPLE)]))

    def plain_seconds(batch: int) -> float:
        with torch.no_grad():
            return seconds(lambda: [plain.pointnext(weights, x) for x in some.split(batch)])

    each = min(map(plain_seconds, (8, 32))) / _SAMPLE
    vectors = cached_embeddings(run, [item.id for item in dataset.items])
    index, found = faiss.IndexFlatIP(vectors.shape[1]), []
    index.add(vectors)
    search = seconds(lambda: found.extend(index.range_search(vectors, 1 - PAPER_COSINE)))
    pairs = np.stack([np.repeat(np.arange(count), np.diff(found[0].astype(int))), found[2]], 1)
    pairs = pairs[pairs[:, 0] < pairs[:, 1]]

    def cloud(position: int) -> object:
        points = dataset.read(position).points.astype(float)
        return open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))

    chosen = [list(map(cloud, pair)) for pair in random.permutation(pairs)[: 4 * _SAMPLE].tolist()]
    icp = open3d.pipelines.registration.registration_icp
    per_pair = seconds(lambda: [icp(a, b, 0.1) for a, b in chosen]) / max(len(chosen), 1)
    imports = python("-c", "import torch, faiss, h5py, open3d").seconds
    stock = Stock(imports, each * count, search, per_pair * len(pairs), each + 16 * per_pair)
    print(
        f"  stock: imports {imports:.1f} s, embedding {stock.embedding:.0f} s, search {search:.1f} s,"
        f" ICP {stock.registration:.0f} s on {len(pairs):,} pairs"
    )
    return stock
