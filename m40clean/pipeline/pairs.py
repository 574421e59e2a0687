"""Finding all pairs and groups of duplicates among a dataset's objects."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from m40clean.datasets.base import Item
from m40clean.groups import connected
from m40clean.keepers import KeeperKey, ShapeSize
from m40clean.pipeline.candidates import NEIGHBOURS, Proposer, ordered, within_cosine
from m40clean.pipeline.catalogue import Catalogue
from m40clean.pipeline.copies import CopyProver, PositionPair
from m40clean.pipeline.judge import EMBEDDING, SAME, Match, identical
from m40clean.pipeline.rows import Rows, slices
from m40clean.pipeline.search import Searcher
from m40clean.pipeline.verify import Matches, Verifier
from m40clean.settings import Settings
from m40clean.shapes import Array

ALL_PAIRS_UP_TO = 50
"""In a larger group, members are paired with a few leaders only, so the work stays linear."""
ALL_NEIGHBOURS_UP_TO = 20_000
"""The more shapes, the more pass by chance. Past this many, only a shape with a lookalike among
its likely pairs meets its distant neighbours too, so the work for each stays level."""
# The neighbours that a crowded shape meets first: the far ones join what the near ones leave apart.
_SCOUTS = (1, NEIGHBOURS // 2, NEIGHBOURS)


class Pair(NamedTuple):
    a: Item
    b: Item
    """`a` has the smaller id."""
    match: Match

    @property
    def label_conflict(self) -> bool:
        return bool(self.a.label and self.b.label and self.a.label != self.b.label)


type Twins = dict[Item, dict[Item, Match]]


def get_shape_sizes(items: Sequence[Item], catalogue: Catalogue) -> dict[str, ShapeSize]:
    """Return the size of each usable object, by id."""
    counts = (catalogue.features[name].tolist() for name in ("face_count", "point_count"))
    sizes = zip(map(ShapeSize, *counts), catalogue.copies, strict=True)
    return {items[position].id: size for size, positions in sizes for position in positions}


def find_pairs(
    items: Sequence[Item],
    catalogue: Catalogue,
    embeddings: Rows | None,
    verifier: Verifier,
    prover: CopyProver,
    keeper_key: KeeperKey,
    settings: Settings,
) -> list[Pair]:
    """The `same` and `near` pairs, sorted by id."""
    copies, ranks = catalogue.copies, [0] * len(items)
    for rank, position in enumerate(sorted(range(len(items)), key=lambda p: keeper_key(items[p]))):
        ranks[position] = rank

    def choose_leaders(positions: Iterable[int]) -> list[int]:
        """Return the first of each split. One is the keeper; the others show the leakage."""
        in_reverse = sorted(positions, key=ranks.__getitem__, reverse=True)
        return list({items[position].split: position for position in in_reverse}.values())

    def choose_leading_shapes(group: list[int]) -> list[int]:
        shapes = {position: shape for shape in group for position in copies[shape]}
        return [shapes[position] for position in choose_leaders(shapes)]

    searcher = Searcher(catalogue.workers, gpu=settings.device != "cpu")
    if settings.method == "paper":
        assert embeddings is not None
        close = within_cosine(embeddings, settings.cosine, searcher).tolist()
        matches = {(a, b): Match(SAME, EMBEDDING) for a, b in close}
    else:
        proposer = Proposer(catalogue.features, embeddings, searcher)
        matches = _verified(len(copies), proposer, verifier, choose_leading_shapes)
    normalised = catalogue.features["normalised"]
    matches |= {(n, n): identical(normalised[n]) for n, c in enumerate(copies) if len(c) > 1}

    leading = {s for group in _same_groups(matches) for s in choose_leading_shapes(group)}
    leaders = cache(lambda shape: choose_leaders(copies[shape]))
    object_matches: dict[PositionPair, Match] = {}
    for (a, b), match in matches.items():
        if max(len(copies[a]), len(copies[b])) <= ALL_PAIRS_UP_TO:
            objects = list(product(copies[a], copies[b]))
        else:
            heads_a, heads_b = leaders(a), leaders(b)
            all_a = match.relation == SAME and (a == b or b in leading)
            all_b = match.relation == SAME and a in leading
            objects = [
                *product(copies[a] if all_a else heads_a, heads_b),
                *product(heads_a, copies[b] if all_b else heads_b),
            ]
        for first, second in objects:
            if first < second:
                object_matches[first, second] = match
            elif first > second:
                object_matches[second, first] = match.reversed()
    if settings.method != "paper":
        object_matches = prover.prove(object_matches)
        object_matches |= prover.find_missing_copies(
            object_matches, [i.label for i in items], ranks
        )
    if embeddings is not None:
        _add_cosines(object_matches, embeddings.subset(catalogue.shape_numbers))
    pairs = (
        Pair(items[a], items[b], match)
        if items[a].id < items[b].id
        else Pair(items[b], items[a], match.reversed())
        for (a, b), match in object_matches.items()
    )
    return sorted(pairs, key=lambda pair: (pair.a.id, pair.b.id))


def groups_of(pairs: Sequence[Pair], keeper_key: KeeperKey) -> list[list[Item]]:
    """The groups that `same` pairs join, each with its keeper first. `near` joins nothing."""
    groups = connected((pair.a, pair.b) for pair in pairs if pair.match.relation == SAME)
    return sorted(sorted(group, key=keeper_key) for group in groups)


def twins_of(pairs: Iterable[Pair]) -> Twins:
    """For each object, the match from each of its partners onto it."""
    twins: Twins = {}
    for a, b, match in pairs:
        twins.setdefault(a, {})[b], twins.setdefault(b, {})[a] = match.reversed(), match
    return twins


def _verified(
    shape_count: int,
    proposer: Proposer,
    verifier: Verifier,
    choose_leading_shapes: Callable[[list[int]], list[int]],
) -> Matches:
    matches: Matches = {}
    # For each shape, the first of its group so far, and the group's size.
    firsts, sizes = np.arange(shape_count), np.ones(shape_count, int)

    def verify(pairs: Array) -> None:
        matches.update(verifier.matches(pairs))
        for group in _same_groups(matches):
            firsts[group], sizes[group] = min(group), len(group)

    def outside_large_groups(pairs: Array) -> Array:
        a, b = pairs.T
        return pairs[(firsts[a] != firsts[b]) | (sizes[a] <= ALL_PAIRS_UP_TO)]

    # Many copies crowd everything else out of each other's neighbours. So one shape stands in
    # for each group, and those whose neighbours have merged search again.
    queries = among = np.arange(shape_count)
    while len(queries):
        (likely, distant, crowds), sizes_before = proposer.propose(queries, among), sizes.copy()
        # A few links each show most of a large group, and spare it all its other pairs.
        verify(ordered(np.vstack([crowds[:, [0, rank]] for rank in _SCOUTS])))
        if shape_count <= ALL_NEIGHBOURS_UP_TO:
            likely, distant = ordered(np.vstack([likely, distant])), distant[:0]
        verify(outside_large_groups(likely))
        verify(outside_large_groups(distant[verifier.has_lookalike[distant].any(axis=1)]))
        among = np.unique(firsts)
        queries = np.unique(firsts[crowds[(sizes > sizes_before)[crowds].any(axis=1), 0]])

    # A drop needs its object to be the same as the keeper itself, not just linked to it.
    within: list[tuple[int, int]] = []
    for group in _same_groups(matches):
        if len(group) <= ALL_PAIRS_UP_TO:
            within += combinations(group, 2)
        else:
            within += product(choose_leading_shapes(group), group)
    verify(ordered(np.array(within, np.int64).reshape(-1, 2)))
    return matches


def _add_cosines(matches: Matches, embeddings: Rows) -> None:
    pairs = list(matches)
    for part in slices(len(pairs)):
        a, b = (embeddings[ends] for ends in np.array(pairs[part]).T)
        for pair, dot in zip(pairs[part], np.vecdot(a, b).tolist(), strict=True):
            matches[pair] = matches[pair]._replace(cosine=max(1 - dot, 0.0))


def _same_groups(matches: Matches) -> list[list[int]]:
    return connected(pair for pair, match in matches.items() if match.relation == SAME)
