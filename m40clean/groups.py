"""Connected groups of things that are linked in pairs."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from m40clean.shapes import Array


def connected[Member: Hashable](links: Iterable[tuple[Member, Member]]) -> list[list[Member]]:
    numbers: dict[Member, int] = {}
    ends = [numbers.setdefault(member, len(numbers)) for link in links for member in link]
    members, pairs = list(numbers), np.array(ends, np.int64).reshape(-1, 2)
    return [[members[number] for number in group] for group in breadth_first(pairs)]


def breadth_first(pairs: Array) -> Iterator[list[int]]:
    """The groups that `(k, 2)` numbers form, each listed so that neighbours stand together."""
    ends = pairs.ravel()
    neighbours, counts = ends[np.argsort(ends, kind="stable") ^ 1], np.bincount(ends)
    bounds, seen = [0, *np.cumsum(counts).tolist()], (counts == 0).tolist()
    for start in range(len(seen)):
        if seen[start]:
            continue
        seen[start], group = True, [start]
        for member in group:
            for other in neighbours[bounds[member] : bounds[member + 1]].tolist():
                if not seen[other]:
                    seen[other] = True
                    group.append(other)
        yield group
