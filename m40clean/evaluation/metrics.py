"""Precision, recall and average precision, overall and per class."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

TOP = 100


@dataclass
class Tally:
    """The hits, claims and positives of each class."""

    hits: Counter[str] = field(default_factory=Counter)
    claims: Counter[str] = field(default_factory=Counter)
    positives: Counter[str] = field(default_factory=Counter)

    def report(self) -> dict[str, Any]:
        counts = (self.hits, self.claims, self.positives)
        names = sorted(set().union(*counts) - {""})
        return {
            **_rates(*(count.total() for count in counts)),
            "per_class": {name: _rates(*(count[name] for count in counts)) for name in names},
        }


def _rates(hits: int, claims: int, positives: int) -> dict[str, Any]:
    return {
        "precision": hits / claims if claims else None,
        "recall": hits / positives if positives else None,
        "f1": 2 * hits / (claims + positives) if claims + positives else None,
        "hits": hits,
        "claims": claims,
        "positives": positives,
    }


def ranking_report(
    scores: dict[str, float], positives: set[str], class_of: Callable[[str], str]
) -> dict[str, Any]:
    def of_class(ids: Iterable[str], name: str) -> set[str]:
        return {i for i in ids if class_of(i) == name}

    return {
        **_ranking(scores, positives),
        "per_class": {
            name: _ranking(
                {i: scores[i] for i in of_class(scores, name)}, of_class(positives, name)
            )
            for name in sorted(set(map(class_of, positives)))
        },
    }


def _ranking(scores: dict[str, float], positives: set[str]) -> dict[str, Any]:
    """Ties count against the method, and a positive that is not ranked is never found."""
    ranked = sorted(scores, key=lambda i: (-scores[i], i in positives))
    seen = found = 0
    area = 0.0
    for _, tie in groupby(ranked, scores.get):
        marks = [i in positives for i in tie]
        seen, found = seen + len(marks), found + sum(marks)
        area += sum(marks) * found / seen
    return {
        "average_precision": area / len(positives) if positives else None,
        f"in_top_{TOP}": len(positives.intersection(ranked[:TOP])),
        "ranked": len(ranked),
        "positives": len(positives),
    }
