"""What the objects of a dataset say of each other's labels."""

from itertools import product
from typing import NamedTuple

import numpy as np

from m40clean.checks.base import SMALLEST_CLASS, Evidence, once
from m40clean.checks.heads import FOLDS, folds_of, kernel_ridge, logistic
from m40clean.datasets.base import TEST
from m40clean.pipeline.rows import in_row_order, slices
from m40clean.shapes import Array

MOST_CLASSES = 2000
_NETWORK_SHARE = 0.6
_TWIN_EVIDENCE = 0.2
_BATCH = 1024


class Opinions(NamedTuple):
    classes: list[str]
    """Those that are large enough to learn."""
    rows: Array
    """`(n,)` the objects of those classes."""
    given: Array
    """`(n,)` the numbers of their labels."""
    predicted: Array
    """`(n,)` the class that each looks like."""
    suggested: Array
    margin: Array
    """`(n,)` the best other class, its twins' labels counted in, and how far it is ahead."""
    surprise: Array
    """`(n,)` the given class's negative log probability."""
    rivals: dict[int, dict[int, str]]
    """By place among the rows and by class, a twin that has that other label."""


@once
def opinions(evidence: Evidence) -> Opinions | None:
    """None if there are not two classes to tell apart."""
    sizes = {name: len(rows) for name, rows in evidence.classes.items() if name}
    largest = sorted(sizes, key=lambda name: -sizes[name])[:MOST_CLASSES]
    classes = sorted(name for name in largest if sizes[name] >= SMALLEST_CLASS)
    if len(classes) < 2:
        return None
    rows = np.concatenate([evidence.classes[name] for name in classes])
    given = np.repeat(np.arange(len(classes)), [sizes[name] for name in classes])
    folds, rivals = folds_of(evidence.twin_leaders[rows]), _rivals(evidence, classes, rows)
    maybe_seen = np.array([evidence.items[row].split != TEST for row in rows])

    tables = [evidence.geometry, *([] if evidence.embeddings is None else [evidence.embeddings])]
    views = [table.subset(rows) for table in tables]
    fits = product(views, (kernel_ridge, logistic))
    heads = evidence.workers.each(lambda fit: fit[1](fit[0], given, folds), fits)

    def judge(places: Array) -> tuple[Array, ...]:
        own, answers = (np.arange(len(places)), given[places]), []
        for view, ridge, chances in zip(views, heads[::2], heads[1::2], strict=True):
            vectors, fold = view[places], folds[places[0]]
            responses = ridge(vectors, fold)
            answers.append((responses - responses[own][:, None], -chances(vectors, fold)[own]))
        leads, surprise = answers[0]
        for network_leads, network_surprise in answers[1:]:
            # A network repeats the labels that it was trained on. So outside the test set it may
            # speak against a label, but not for one.
            guarded = np.maximum(network_leads, np.minimum(leads, 0))
            leads = (leads + np.where(maybe_seen[places, None], guarded, network_leads)) / 2
            surprise = surprise + _NETWORK_SHARE * (network_surprise - surprise)
        predicted, leads[own] = leads.argmax(axis=1), -np.inf
        # Identical shapes cannot both be right, so each twin's label counts against the other's.
        for at, place in enumerate(places.tolist()):
            if place in rivals:
                leads[at, list(rivals[place])] += _TWIN_EVIDENCE
        return predicted, leads.argmax(axis=1), leads.max(axis=1), surprise

    by_fold = (np.flatnonzero(folds == fold) for fold in range(FOLDS))
    parts = [places[part] for places in by_fold for part in slices(len(places), _BATCH)]
    predicted, suggested, margin, surprise = in_row_order(
        parts, evidence.workers.each(judge, parts)
    )
    return Opinions(classes, rows, given, predicted, suggested, margin, surprise, rivals)


def _rivals(evidence: Evidence, classes: list[str], rows: Array) -> dict[int, dict[int, str]]:
    numbers, rivals = {name: number for number, name in enumerate(classes)}, {}
    for place, row in enumerate(rows.tolist()):
        item = evidence.items[row]
        twins = sorted(evidence.twins.get(item, ()), reverse=True)
        if others := {numbers[t.label]: t.id for t in twins if item.label != t.label in numbers}:
            rivals[place] = others
    return rivals
