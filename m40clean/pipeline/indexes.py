"""FAISS's indexes, exact and approximate. This is the only module that touches FAISS."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from m40clean.pipeline.rows import Vectors, slices
from m40clean.shapes import Array
from m40clean.work import Workers

_BLOCK_BYTES = 96 << 20
_WIDTH = 64
_PROBES = 24
_TRAINING_PER_LIST = 40

type Search = Callable[[Array, int], Array]
"""From `(b, d)` queries and a count to `(b, count)` rows, with -1 where it found too few."""


def has_gpu_index() -> bool:
    return hasattr(faiss, "StandardGpuResources") and faiss.get_num_gpus() > 0


def candidates(
    queries: Vectors,
    vectors: Vectors,
    count: int,
    batch: int,
    exact: bool,
    gpu: bool,
    workers: Workers,
    then: Callable[[slice, Array], Any] = lambda part, rows: rows,
) -> Iterator[Any]:
    """For each batch of queries, what `then` makes of the `(b, count)` rows that are nearest."""
    gpu = gpu and exact and has_gpu_index()
    with _threads(1 if exact else workers.count):
        search = _exact(vectors, gpu) if exact else _approximate(vectors)

    def work(part: slice) -> Any:
        # The batches are spread over threads here, so their number changes no result.
        with _threads(1):
            return then(part, search(_floats(queries[part]), count))

    # FAISS's indexes may be searched by several threads at once, but not on a GPU.
    spread = map if gpu or workers.count == 1 or len(queries) <= batch else workers.run
    return spread(work, slices(len(queries), batch))


def _exact(vectors: Vectors, gpu: bool) -> Search:
    blocks = list(slices(len(vectors), _BLOCK_BYTES // (4 * vectors.shape[1])))
    resources = faiss.StandardGpuResources() if gpu else None

    def flat(block: slice) -> Any:
        index = faiss.IndexFlatL2(vectors.shape[1])
        index = faiss.index_cpu_to_gpu(resources, 0, index) if gpu else index
        index.add(_floats(vectors[block]))
        return index

    only = flat(blocks[0]) if len(blocks) == 1 else None

    def search(queries: Array, count: int) -> Array:
        best = faiss.ResultHeap(len(queries), count)
        for block in blocks:
            squares, rows = (only or flat(block)).search(queries, count)
            best.add_result(squares, np.where(rows < 0, -1, rows + block.start))
        best.finalize()
        return best.I

    return search


def _approximate(vectors: Vectors) -> Search:
    """Inverted lists of short codes: about `_WIDTH` bytes a vector, whatever its own width."""
    lists, width = int(np.sqrt(len(vectors))), vectors.shape[1]
    # Narrow vectors are exact moments, which a byte a number could not tell apart.
    recipe = f"PCA{_WIDTH},IVF{lists},SQ8" if width > _WIDTH else f"IVF{lists},Flat"
    index = faiss.index_factory(width, recipe)
    inverted = faiss.extract_index_ivf(index)
    inverted.nprobe, inverted.cp.min_points_per_centroid = _PROBES, 1
    # Countless copies share one list, and must not each scan all of it.
    inverted.max_codes = 4 * _PROBES * len(vectors) // lists
    sample = np.random.default_rng(0).permutation(len(vectors))[: _TRAINING_PER_LIST * lists]
    index.train(_floats(vectors[np.sort(sample)]))
    for part in slices(len(vectors), 1 << 14):
        index.add(_floats(vectors[part]))
    return lambda queries, count: index.search(queries, count)[1]


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """OpenMP keeps this setting for each calling thread."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(count)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


def _floats(vectors: Array) -> Array:
    return np.ascontiguousarray(vectors, np.float32)


if __name__ == "__main__":
    folder, (wanted, size, is_exact, threads) = Path(sys.argv[1]), map(int, sys.argv[2:])
    asked, pool = (np.load(folder / f"{name}.npy", "r") for name in ("queries", "vectors"))
    found = candidates(asked, pool, wanted, size, bool(is_exact), False, Workers(threads))
    np.save(folder / "rows.npy", np.concatenate(list(found)))
