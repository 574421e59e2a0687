"""Having pairs of shapes registered, each only once."""

from collections.abc import Iterator

import numpy as np

from m40clean.groups import breadth_first
from m40clean.pipeline.cache import Cache
from m40clean.pipeline.candidates import pair_codes
from m40clean.pipeline.catalogue import Catalogue
from m40clean.pipeline.judge import Match, fits, judge
from m40clean.pipeline.registrar import Handle, Registrar
from m40clean.pipeline.rows import places_in, slices
from m40clean.settings import MOST_MISMATCH, Settings
from m40clean.shapes import Array
from m40clean.work import task_size

_TASK_PAIRS = 96

type Matches = dict[tuple[int, int], Match]


class Verifier:
    def __init__(self, catalogue: Catalogue, cache: Cache, settings: Settings) -> None:
        self._catalogue, self._cache, self._settings = catalogue, cache, settings
        self._registrar = Registrar(catalogue.spool)
        self._codes, self._rows = np.empty(0, np.int64), np.empty(0, np.int64)
        """The sorted codes of the cache's pairs, and the row of each."""
        self.has_lookalike = np.zeros(len(catalogue), bool)
        """For each shape, whether one of its pairs so far could match at the loosest settings."""
        self.registered = 0
        """How many pairs were not in the cache."""

    def matches(self, pairs: Array) -> Matches:
        """The matches among `(k, 2)` distinct pairs of shapes, the lower number first."""
        self._register(pairs[self._rows_of(pairs) < 0])
        measured = self._cache.rows.subset(self._rows_of(pairs))
        matches: Matches = {}
        for part in slices(len(pairs), 1 << 16):
            rows = measured[part]
            self.has_lookalike[pairs[part][fits(rows, MOST_MISMATCH).any(axis=1)]] = True
            matches |= judge(pairs[part], rows, self._catalogue.features, self._settings)
        return matches

    def _rows_of(self, pairs: Array) -> Array:
        """Each pair's row in the cache, or -1."""
        added = self._cache.rows.subset(slice(len(self._codes), None))
        if len(added):
            ends = [places_in(self._catalogue.keys, added[end]) for end in "ab"]
            codes = np.concatenate([self._codes, pair_codes(np.stack(ends, axis=1))])
            rows = np.concatenate([self._rows, np.arange(len(self._rows), len(codes))])
            order = np.argsort(codes, kind="stable")
            self._codes, self._rows = codes[order], rows[order]
        return np.append(self._rows, -1)[places_in(self._codes, pair_codes(pairs))]

    def _register(self, pairs: Array) -> None:
        if not len(pairs):
            return
        catalogue, done = self._catalogue, 0
        catalogue.restore(np.unique(pairs))
        with self._cache:
            for rows in catalogue.engine.run(self._registrar, self._tasks(pairs)):
                self._cache.add(rows)
                done += len(rows)
                catalogue.workers.progress("Registering", done, len(pairs))
        self.registered += done

    def _tasks(self, pairs: Array) -> Iterator[tuple[list[Handle], Array]]:
        # Neighbours stay together, so that a shape is loaded few times and a mesh decoded once.
        visited = np.concatenate([np.array(group) for group in breadth_first(pairs)])
        rank = np.empty(len(self._catalogue), np.int32)
        rank[visited] = np.arange(len(visited))
        order = np.argsort(rank[pairs[:, 1]], kind="stable")
        for part in slices(len(pairs), task_size(len(pairs), self._catalogue.engine, _TASK_PAIRS)):
            numbers, places = np.unique(pairs[order[part]], return_inverse=True)
            yield self._catalogue.handles(numbers), places.reshape(-1, 2)
