"""The stage that proves exact copies, and finds those that registration left out."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np

from m40clean.datasets.base import CHANGED, FetchContent, StoredContent
from m40clean.errors import BadInput, BrokenShape
from m40clean.groups import connected
from m40clean.pipeline.cache import Cache
from m40clean.pipeline.catalogue import Catalogue
from m40clean.pipeline.equality import GEOMETRY, compare_objects
from m40clean.pipeline.judge import IDENTICAL, SAME, SAMPLES, SURFACE, Match, identical
from m40clean.shapes import Array, hash_parts
from m40clean.work import task_size

EQUALITIES = np.dtype(
    [
        ("a", "<u8"),  # the keys of two whole objects, the lower first
        ("b", "<u8"),
        ("difference", "S240"),  # UTF-8; empty for exact copies
        ("residual", "<f4"),  # NaN unless the geometry is equal
        ("transform", "<f8", (4, 4)),
    ]
)
# Rounding of at most 0.4% of the thickness leaves a copy within these limits of its original.
_MAX_DISTANCE, _MAX_LOG_SCALE = 0.02, 0.004
_EXTENT_TOLERANCE, _FLAT_EXTENT = 1e-3, 1e-3
# Any weights serve that make equal sums of different extents unlikely.
_EXTENT_WEIGHTS = np.array([0.2718, 0.5772, 1.0])
_NEIGHBOR_OFFSETS = (1, 2)
_TASK_OBJECTS, _TASK_PAIRS = 64, 16

type PositionPair = tuple[int, int]


class _Object(NamedTuple):
    """What a worker needs to fetch a whole object."""

    position: int
    name: str
    checksum: str
    fetch_content: FetchContent

    def fetch(self) -> StoredContent:
        try:
            stored = self.fetch_content()
            if stored.shape.checksum == self.checksum:
                return stored
        except BrokenShape:
            pass
        raise BadInput(f"{self.name}: {CHANGED}")


class _Identity(NamedTuple):
    key: int
    attachments: int
    """A hash of all that lies outside the shape's own bytes."""


class CopyProver:
    """Compares objects by their positions in a catalogue, each pair of contents only once."""

    def __init__(
        self, catalogue: Catalogue, locate_content: Callable[[int], FetchContent], cache: Cache
    ) -> None:
        self._catalogue, self._locate_content, self._cache = catalogue, locate_content, cache
        self._shapes = catalogue.shape_numbers.tolist()
        self._identities: dict[int, _Identity] = {}
        keys = zip(cache.rows["a"].tolist(), cache.rows["b"].tolist(), strict=True)
        self._row_indices = {pair: index for index, pair in enumerate(keys)}
        features = catalogue.features
        self._is_mesh, self._extents = features["is_mesh"], features["extents"]
        self._point_counts = features["point_count"]

    def prove(self, matches: dict[PositionPair, Match]) -> dict[PositionPair, Match]:
        """Return `matches` with `exact` and `difference` set."""
        candidates = {pair: m for pair, m in matches.items() if self._could_be_exact(pair, m)}
        return matches | self._compare(dict(candidates))

    def find_missing_copies(
        self, matches: dict[PositionPair, Match], labels: Sequence[str], ranks: Sequence[int]
    ) -> dict[PositionPair, Match]:
        """Pair every exact copy with the keeper among its copies, however large their group.

        Args:
            matches: The proved matches, the lower position first.
            labels: Each position's label. Copies of one label get a keeper of their own.
            ranks: Each position's index in the order of keepers.

        Returns:
            The matches that `matches` lacks.
        """

        def find_clusters(known: dict[PositionPair, Match]) -> list[list[int]]:
            return connected(
                (a, b) for (a, b), m in known.items() if m.exact and labels[a] == labels[b]
            )

        def compare_new(pairs: Iterable[PositionPair]) -> dict[PositionPair, Match]:
            ordered = ((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1])
            return self._compare(dict.fromkeys(pair for pair in ordered if pair not in matches))

        representatives = {p: cluster[0] for cluster in find_clusters(matches) for p in cluster}
        found = compare_new(
            (a, b)
            for a, b in self._list_neighbors(labels, ranks)
            if representatives.get(a, a) != representatives.get(b, b)
        )
        clusters = find_clusters(matches | found)
        keepers = [min(cluster, key=ranks.__getitem__) for cluster in clusters]
        stars = zip(keepers, clusters, strict=True)
        return found | compare_new((keeper, p) for keeper, cluster in stars for p in cluster)

    def prune_cache(self) -> None:
        keys = np.array(sorted(identity.key for identity in self._identities.values()), np.uint64)
        self._cache.keep(keys, "a", "b")

    def _could_be_exact(self, pair: PositionPair, match: Match) -> bool:
        if match.evidence in (IDENTICAL, SAMPLES):
            shapes = np.array([[self._shapes[position] for position in pair]])
            return match.evidence == IDENTICAL or bool(self._have_equal_extents(shapes)[0])
        is_rigid = match.evidence == SURFACE and abs(np.log(match.scale)) < _MAX_LOG_SCALE
        return bool(is_rigid and match.max_distance < _MAX_DISTANCE)

    def _have_equal_extents(self, shapes: Array) -> Array:
        """For `(k, 2)` shape numbers, return whether they could be congruent."""
        first, second = shapes.T
        extents = self._extents[first] + _FLAT_EXTENT * self._extents[first, 2:]
        errors = np.abs(self._extents[first] - self._extents[second])
        is_close = (errors <= _EXTENT_TOLERANCE * extents).all(axis=1)
        return is_close & (self._point_counts[first] == self._point_counts[second])

    def _list_neighbors(self, labels: Sequence[str], ranks: Sequence[int]) -> list[PositionPair]:
        """Sort the objects by rigid invariants, so that copies become neighbors."""
        extents, copies = self._extents, self._catalogue.copies
        sort_keys = np.log(extents + _FLAT_EXTENT * extents[:, 2:]) @ _EXTENT_WEIGHTS
        order = np.lexsort((sort_keys, self._point_counts))
        links = [(shape, shape) for shape, positions in enumerate(copies) if len(positions) > 1]
        for offset in _NEIGHBOR_OFFSETS:
            shapes = np.stack([order[:-offset], order[offset:]], axis=1)
            links += map(tuple, shapes[self._have_equal_extents(shapes)].tolist())
        runs = [[p for shape in run for p in copies[shape]] for run in connected(links)]
        self._identify(position for run in runs for position in run)

        def get_sort_key(position: int) -> tuple[str, int, float, int, int]:
            key, attachments = self._identities[position]
            # Reordering a cloud reorders its per-point arrays, which are attachments too.
            shape = self._shapes[position]
            attachments = attachments if self._is_mesh[shape] else 0
            return labels[position], attachments, sort_keys[shape], key, ranks[position]

        neighbors = []
        for run in runs:
            run.sort(key=get_sort_key)
            neighbors += [*pairwise(run), *zip(run, run[2:], strict=False)]
        return [(a, b) for a, b in neighbors if labels[a] == labels[b]]

    def _compare(self, pairs: dict[PositionPair, Match | None]) -> dict[PositionPair, Match]:
        """Update each pair's match; a pair without one gets one if its geometry is equal."""
        self._identify(position for pair in pairs for position in pair)
        keys = {pair: [self._identities[p].key for p in pair] for pair in pairs}
        tasks = {}
        for pair, match in pairs.items():
            if keys[pair][0] > keys[pair][1]:
                oriented, match = pair[::-1], match and match.reversed()
            else:
                oriented = pair
            key_pair = min(keys[pair]), max(keys[pair])
            if key_pair[0] != key_pair[1] and key_pair not in self._row_indices:
                tasks[key_pair] = oriented, match.transform if match else None
        self._fill_cache(list(tasks.values()))
        unequal = [pair for pair in pairs if keys[pair][0] != keys[pair][1]]
        indices = [self._row_indices[min(keys[pair]), max(keys[pair])] for pair in unequal]
        rows = dict(zip(unequal, self._cache.rows[np.array(indices, np.int64)], strict=True))
        results = {
            pair: self._build_match(pair, match, rows.get(pair), keys[pair][0] > keys[pair][1])
            for pair, match in pairs.items()
        }
        return {pair: match for pair, match in results.items() if match}

    def _build_match(
        self, pair: PositionPair, match: Match | None, row: Array | None, is_reversed: bool
    ) -> Match | None:
        first, second = (self._shapes[position] for position in pair)
        difference = "" if row is None else bytes(row["difference"]).decode(errors="ignore")
        is_normalized = self._catalogue.features["normalised"]
        if first == second:
            match = match or identical(is_normalized[first])
        elif row is not None and np.isfinite(residual := float(row["residual"])):
            evidence = SURFACE if self._is_mesh[first] else SAMPLES
            sizes_known = not (is_normalized[first] and is_normalized[second])
            match = (match or Match(SAME, evidence, sizes_known=sizes_known))._replace(
                relation=SAME,
                distance=residual,
                max_distance=residual,
                transform=np.linalg.inv(row["transform"]) if is_reversed else row["transform"],
            )
        elif difference == GEOMETRY:
            return match
        return match and match._replace(exact=not difference, difference=difference)

    def _identify(self, positions: Iterable[int]) -> None:
        missing = sorted(set(positions) - self._identities.keys())
        size = task_size(len(missing), self._catalogue.engine, _TASK_OBJECTS)
        tasks = (list(map(self._describe, batch)) for batch in batched(missing, size))
        for identities in self._catalogue.engine.run(_identify_objects, tasks) if missing else ():
            self._identities |= identities

    def _fill_cache(self, pairs: list[tuple[PositionPair, Array | None]]) -> None:
        if not pairs:
            return
        pairs.sort(key=lambda pair: pair[0])
        tasks = (
            [(self._describe(a), self._describe(b), transform) for (a, b), transform in batch]
            for batch in batched(pairs, task_size(len(pairs), self._catalogue.engine, _TASK_PAIRS))
        )
        done_count = 0
        with self._cache:
            for rows in self._catalogue.engine.run(_compare_pairs, tasks):
                keys = zip(rows["a"].tolist(), rows["b"].tolist(), strict=True)
                first_index = len(self._cache.rows)
                self._row_indices |= {pair: i for i, pair in enumerate(keys, start=first_index)}
                self._cache.add(rows)
                done_count += len(rows)
                self._catalogue.workers.progress("Proving copies", done_count, len(pairs))

    def _describe(self, position: int) -> _Object:
        name, checksum = self._catalogue.names[position], self._catalogue.checksums[position]
        return _Object(position, name, checksum, self._locate_content(position))


def _identify_objects(objects: list[_Object]) -> dict[int, _Identity]:
    identities = {}
    for entry in objects:
        stored = entry.fetch()
        attachments = hash_parts(ascii(sorted(stored.attachments.items())).encode())
        identities[entry.position] = _Identity(stored.key, attachments)
    return identities


def _compare_pairs(pairs: list[tuple[_Object, _Object, Array | None]]) -> Array:
    """Return a row of `EQUALITIES` for each pair with its rough transform."""
    rows = np.zeros(len(pairs), EQUALITIES)
    for row, (first, second, rough_transform) in zip(rows, pairs, strict=True):
        stored = first.fetch(), second.fetch()
        equality = compare_objects(*stored, rough_transform)
        row["a"], row["b"] = stored[0].key, stored[1].key
        row["difference"] = ", ".join(equality.differences).encode(errors="backslashreplace")
        row["residual"] = np.nan if equality.transform is None else equality.residual
        row["transform"] = np.eye(4) if equality.transform is None else equality.transform
    return rows
