"""Shapes that do not belong to their class, or to any."""

from typing import NamedTuple

import numpy as np

from m40clean.checks.base import SMALLEST_CLASS, Evidence, Flag, Verdict, balancer, once
from m40clean.checks.opinions import opinions
from m40clean.manifest import DROP, RELABEL
from m40clean.pipeline.rows import Rows
from m40clean.pipeline.search import EXACT_UP_TO, Searcher
from m40clean.shapes import Array

FEWEST_OBJECTS = 20
_THRESHOLD = 1.8
_ODD_IN_ANY_POSE = 1.2
_SURPRISE = 0.16  # How much it adds that classifiers do not recognise the class either.


class Strangeness(NamedTuple):
    scores: Array
    """Over 1 for an outlier."""
    distances: Array
    """To the nearest class mates."""
    times: Array
    """Those, as multiples of what is usual."""
    in_any_pose: Array
    """The same multiple, by the descriptor that ignores pose."""


def run(evidence: Evidence) -> Verdict:
    if len(evidence.items) < FEWEST_OBJECTS:
        return Verdict(skipped=f"fewer than {FEWEST_OBJECTS} shapes do not show what is usual")
    scores, own, further, in_any_pose = strangeness(evidence)
    flagged, vectors = np.flatnonzero(scores > 1), _vectors(evidence)
    gaps, rows = Searcher(evidence.workers).nearest(vectors.subset(flagged), vectors, 9)
    flags = {}
    for at, distances, others in zip(
        flagged.tolist(), gaps[:, 1:], rows[:, 1:].tolist(), strict=True
    ):
        label = evidence.items[at].label
        labels = [evidence.items[other].label for other in others]
        rival = max(labels, key=labels.count)
        times = f"it is {further[at]:.1f} times as far from its class mates as is usual"
        if label and rival not in ("", label) and distances[:3].mean() < 0.7 * own[at]:
            flags[at] = Flag(
                f"Unlike the class {label}, and more like {rival}: {times}.", RELABEL, rival
            )
        elif in_any_pose[at] < _ODD_IN_ANY_POSE:
            flags[at] = Flag(f"Unusual, though perhaps only in its pose: {times}.")
        else:
            flags[at] = Flag(
                f"Unlike {f'the class {label} or any other' if label else 'the rest'}: {times}.",
                DROP,
            )
    return evidence.verdict("outliers", scores, flags)


@once
def strangeness(evidence: Evidence) -> Strangeness:
    distances, times = _isolation(evidence, _vectors(evidence))
    scores = times / _THRESHOLD
    if known := opinions(evidence):
        scores[known.rows] *= np.exp(_SURPRISE * np.minimum(known.surprise, 6))
    # An ordinary shape in an odd pose is for `alignment`.
    in_any_pose = _isolation(evidence, evidence.features.field("descriptor"))[1]
    scores = np.where(in_any_pose > 1, scores, np.minimum(scores, 1 - 0.01 / (1 + scores)))
    return Strangeness(scores, distances, times, in_any_pose)


def _isolation(evidence: Evidence, vectors: Rows) -> tuple[Array, Array]:
    """The mean distance to the nearest class mates, and that as a multiple of what is usual."""
    leaders, distances = evidence.twin_leaders, np.zeros(len(vectors))

    def measure(rows: Array, pool: Array, searcher: Searcher) -> None:
        pool = pool[np.unique(leaders[pool], return_index=True)[1]]
        # A sample shows what is usual in a huge class, and keeps the work linear.
        pool = np.sort(np.random.RandomState(0).permutation(pool)[:EXACT_UP_TO])
        # Enough neighbours that a few outliers of one kind do not hide each other.
        count = int(np.clip(len(pool) // 10, 3, 48))
        batches = searcher.batches(vectors.subset(rows), vectors.subset(pool), count + 1)
        for part, gaps, found in batches:
            others = leaders[pool[found]] != leaders[rows[part], None]
            others &= others.cumsum(axis=1) <= count
            distances[rows[part]] = (gaps * others).sum(axis=1) / np.maximum(others.sum(axis=1), 1)

    classes = evidence.classes.values()
    evidence.for_classes(
        lambda rows, workers: measure(rows, rows, Searcher(workers)),
        [rows for rows in classes if len(rows) >= SMALLEST_CLASS],
    )
    if strays := [rows for rows in classes if len(rows) < SMALLEST_CLASS]:
        measure(np.concatenate(strays), np.arange(len(vectors)), Searcher(evidence.workers))
    # Halfway between the class's own spread and the dataset's: the first alone would pick on
    # uniform classes, the second on varied ones.
    usual = np.sqrt(evidence.usual(distances, 75) * np.percentile(distances, 75))
    return distances, distances / np.maximum(usual, 1e-6)


@once
def _vectors(evidence: Evidence) -> Rows:
    embeddings, geometry = evidence.embeddings, evidence.geometry
    if embeddings is None:
        return geometry
    balance = balancer(embeddings, [embeddings.shape[1]])
    return geometry.derived(lambda part: np.hstack([balance(embeddings[part]), geometry[part] / 2]))
