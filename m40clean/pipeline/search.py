"""Nearest neighbours: exact while that is cheap, else approximate, but with exact distances."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from m40clean.pipeline.rows import Vectors, slices
from m40clean.shapes import Array
from m40clean.work import Workers

MAX_NEIGHBOURS = 2048
"""FAISS's limit on a GPU."""
EXACT_UP_TO = 20_000
"""Among more vectors than this, a search is approximate, unless it has few queries."""
_BATCH = 1024
_FEW_QUERIES = 2 * _BATCH
# On macOS, FAISS and PyTorch each bring an OpenMP runtime, and the two crash in one process.
_ISOLATE = sys.platform == "darwin"

type Batch = tuple[slice, Array, Array]


@dataclass(frozen=True)
class Searcher:
    workers: Workers = field(default_factory=partial(Workers, 1))
    gpu: bool = False
    """Whether an exact search runs on a GPU, if FAISS was built for it and finds one."""

    def nearest(self, queries: Vectors, vectors: Vectors, count: int) -> tuple[Array, Array]:
        """The Euclidean distances and the rows `(queries, count or fewer)`, nearest first."""
        shape = (len(queries), min(count, len(vectors), MAX_NEIGHBOURS))
        distances, rows = np.empty(shape, np.float32), np.empty(shape, np.int64)
        for part, *found in self.batches(queries, vectors, count):
            distances[part], rows[part] = found
        return distances, rows

    def batches(self, queries: Vectors, vectors: Vectors, count: int) -> Iterator[Batch]:
        """The same for one slice of the queries after the other."""
        count = min(count, len(vectors), MAX_NEIGHBOURS)
        if not count or not len(queries):
            return
        exact = len(vectors) <= EXACT_UP_TO or len(queries) <= _FEW_QUERIES
        # Short codes rank roughly, so more are fetched, and the vectors themselves decide.
        fetched = count if exact else min(2 * count + 4, len(vectors))
        vectors = vectors[:] if len(vectors) <= EXACT_UP_TO else vectors
        ranked = partial(_ranked, queries, vectors, count)
        found: Iterator[Batch]
        if _ISOLATE:
            rows = _in_subprocess(queries, vectors, fetched, exact, self.workers.count)
            found = (ranked(part, rows[part]) for part in slices(len(queries), _BATCH))
        else:
            from m40clean.pipeline.indexes import candidates

            found = candidates(
                queries, vectors, fetched, _BATCH, exact, self.gpu, self.workers, ranked
            )
        for batch in found:
            yield batch
            if not exact:
                self.workers.progress("Searching", batch[0].stop, len(queries))


def _ranked(queries: Vectors, vectors: Vectors, count: int, part: slice, rows: Array) -> Batch:
    """FAISS expands the square, which leaves small distances to rounding: measure them again."""
    asking, missing = queries[part].astype(np.float32), rows < 0
    rows = np.where(missing, 0, rows)
    pool, places = vectors, rows
    if not isinstance(vectors, np.ndarray):
        needed, places = np.unique(rows, return_inverse=True)
        pool = vectors[needed]
    distances = np.empty(rows.shape, np.float32)
    for rank in range(rows.shape[1]):
        offsets = pool[places[:, rank]] - asking
        distances[:, rank] = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
    distances[missing] = np.inf
    order = np.lexsort((rows, distances))[:, :count]
    return part, np.take_along_axis(distances, order, 1), np.take_along_axis(rows, order, 1)


def _in_subprocess(
    queries: Vectors, vectors: Vectors, count: int, exact: bool, threads: int
) -> Array:
    with tempfile.TemporaryDirectory(prefix="m40clean-") as folder:
        for name, table in (("queries", queries), ("vectors", vectors)):
            with Path(folder, f"{name}.npy").open("wb") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": table.shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(table[part].astype("<f4").tobytes() for part in slices(len(table)))
        numbers = map(str, (count, _BATCH, int(exact), threads))
        program = [sys.executable, "-P", "-m", "m40clean.pipeline.indexes"]
        subprocess.run([*program, folder, *numbers], check=True)
        return np.load(Path(folder, "rows.npy"))
