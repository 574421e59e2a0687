"""Sets of pairs in which a group stands for all its pairs, without listing them."""

from collections import Counter
from collections.abc import Callable, Iterable

type Link = tuple[str, str]
"""Two ids, the smaller first."""


class Links:
    """Either listed `pairs`, or every pair inside each of the disjoint `groups`."""

    def __init__(self, pairs: Iterable[Link] = (), groups: Iterable[Iterable[str]] = ()) -> None:
        self.pairs, self.groups = set(pairs), [sorted(group) for group in groups]
        self._group_of = {i: number for number, group in enumerate(self.groups) for i in group}

    def __contains__(self, pair: Link) -> bool:
        first, second = map(self._group_of.get, pair)
        return pair in self.pairs or (first is not None and first == second)

    def __and__(self, other: "Links") -> "Links":
        if self.pairs or other.pairs:
            return Links(p for p in self.pairs | other.pairs if p in self and p in other)
        overlaps: dict[tuple[int, int], list[str]] = {}
        for i in self._group_of.keys() & other._group_of.keys():
            overlaps.setdefault((self._group_of[i], other._group_of[i]), []).append(i)
        return Links(groups=overlaps.values())

    def among(self, counts: Callable[[str], bool]) -> "Links":
        pairs = (pair for pair in self.pairs if all(map(counts, pair)))
        return Links(pairs, (filter(counts, group) for group in self.groups))

    def ids(self) -> set[str]:
        return set().union(*self.pairs, *self.groups)

    def per_class(self, class_of: Callable[[str], str]) -> Counter[str]:
        """The number of pairs, each under the class of its smaller id."""
        numbers = Counter(class_of(a) for a, _ in self.pairs)
        for group in self.groups:
            for place, i in enumerate(group[:-1], start=1):
                numbers[class_of(i)] += len(group) - place
        return numbers
