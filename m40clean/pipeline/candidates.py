"""Proposing the pairs that are worth a registration."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from m40clean.pipeline.rows import Rows
from m40clean.pipeline.search import Searcher
from m40clean.shapes import Array

NEIGHBOURS = 16
_EMBEDDING_NEIGHBOURS = 4
_EMBEDDING_COSINE = 0.01
_MOMENT_NEIGHBOURS = 4
_MOMENT_DISTANCE = 3e-4
_PAPER_BUDGET = 1_000_000

# How far apart two descriptors may be, in point spacings, by the neighbour's rank (0 is the
# shape itself, the last all others). Sparse parts make some copies differ by several.
_GATES = np.array([4.0, 4.0, 3.0, 2.5, 1.4])
_GATE_FLOOR = 0.02
_LIKELY = 3


class Proposal(NamedTuple):
    likely: Array
    """`(k, 2)` pairs of a query and another shape, the lower number first."""
    distant: Array
    """The same for further neighbours, which are seldom twins unless a nearer one is alike."""
    crowds: Array
    """`(c, 1 + count)`: a query and its neighbours, nearest first, where all of them passed."""


class Proposer:
    def __init__(self, features: Rows, embeddings: Rows | None, searcher: Searcher) -> None:
        self._features, self._embeddings, self._searcher = features, embeddings, searcher
        self._descriptors, self._spacings = features.field("descriptor"), features["noise"][:, 0]

    def propose(self, queries: Array, among: Array, count: int = NEIGHBOURS) -> Proposal:
        likely, distant = [np.empty((0, 2), np.int64)], [np.empty((0, 2), np.int64)]
        crowds = [np.empty((0, 1 + count), np.int64)]
        for a, b, distances in self._neighbours(self._descriptors, queries, among, count):
            ranks, pairs = np.cumsum(a != b, axis=1), np.stack([a, b], axis=-1)
            close = self._passes(a, b, distances, _GATES.take(ranks, mode="clip"))
            likely.append(pairs[close & (ranks <= _LIKELY)])
            distant.append(pairs[close & (ranks > _LIKELY)])
            if count + 1 == b.shape[1] < len(among):
                others = np.argsort(a == b, axis=1, kind="stable")[:, :count]
                crowd = np.hstack([a[:, :1], np.take_along_axis(b, others, 1)])
                crowds.append(crowd[close.all(axis=1)])
        likely += [*self._by_embedding(queries, among), *self._by_moments(queries, among)]
        return Proposal(ordered(np.vstack(likely)), ordered(np.vstack(distant)), np.vstack(crowds))

    def _by_embedding(self, queries: Array, among: Array) -> Iterator[Array]:
        if self._embeddings is None:
            return
        for a, b, distances in self._neighbours(
            self._embeddings, queries, among, _EMBEDDING_NEIGHBOURS
        ):
            close = (cosine_distance(distances) < _EMBEDDING_COSINE) & (a != b)
            a, b = a[close], b[close]
            gaps = np.linalg.norm(self._descriptors[a].astype("f4") - self._descriptors[b], axis=1)
            yield np.stack([a, b], axis=1)[self._passes(a, b, gaps, _GATES[0])]

    def _by_moments(self, queries: Array, among: Array) -> Iterator[Array]:
        """Exact moments pick a mesh's copies out of a family whose samples all look alike."""
        is_mesh, moments = self._features["is_mesh"], self._features.field("moments")
        meshes = (queries[is_mesh[queries]], among[is_mesh[among]])
        for a, b, distances in self._neighbours(moments, *meshes, _MOMENT_NEIGHBOURS):
            yield np.stack([a, b], axis=-1)[distances < _MOMENT_DISTANCE]

    def _neighbours(
        self, vectors: Rows, asking: Array, pool: Array, count: int
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Batches of queries, their neighbours and the distances, each `(b, count + 1)`."""
        batches = self._searcher.batches(vectors.subset(asking), vectors.subset(pool), count + 1)
        for part, distances, rows in batches:
            yield np.broadcast_to(asking[part, None], rows.shape), pool[rows], distances

    def _passes(self, a: Array, b: Array, distances: Array, gate: float | Array) -> Array:
        return distances < _GATE_FLOOR + gate * np.maximum(self._spacings[a], self._spacings[b])


def same_moments(a: Array, b: Array) -> bool:
    """Whether two rows of features could be exact copies of one mesh."""
    meshes = a["is_mesh"] and b["is_mesh"]
    return bool(meshes and np.linalg.norm(a["moments"][:2] - b["moments"][:2]) < _MOMENT_DISTANCE)


def within_cosine(embeddings: Rows, limit: float, searcher: Searcher) -> Array:
    """The paper's rule: pairs `(k, 2)` whose embeddings are closer than `limit`.

    Crowded shapes search further only while that stays within a budget that is linear in the
    number of shapes. Past it, they are paired with their nearest only.
    """
    queries, count, found = np.arange(len(embeddings)), NEIGHBOURS, [np.empty((0, 2), np.int64)]
    while 0 < len(queries) * count <= max(NEIGHBOURS * len(embeddings), _PAPER_BUDGET):
        distances, rows = searcher.nearest(embeddings.subset(queries), embeddings, count)
        close = cosine_distance(distances) < limit
        found.append(np.stack([queries[close.nonzero()[0]], rows[close]], axis=1))
        queries, count = queries[close[:, -1] & (rows.shape[1] == count)], count * 8
    return ordered(np.concatenate(found))


def cosine_distance(euclidean: Array) -> Array:
    """Of unit vectors that are this far apart."""
    return euclidean**2 / 2


def ordered(pairs: Array) -> Array:
    """The distinct `(k, 2)` pairs of distinct shapes, the lower number first, sorted."""
    codes = np.unique(pair_codes(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1)))
    return np.stack([codes >> 32, codes & 0xFFFFFFFF], axis=1)


def pair_codes(pairs: Array) -> Array:
    """One number for each of `(k, 2)` pairs; a negative one if either end is."""
    return pairs[:, 0].astype(np.int64) << 32 | pairs[:, 1]
