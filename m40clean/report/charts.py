"""The numbers behind the report's charts."""

from collections import Counter
from typing import Any

import numpy as np

from m40clean.checks.base import Evidence, Verdict
from m40clean.datasets.base import TEST, VALIDATION
from m40clean.shapes import Array

MOST_CLASSES = 60
_BINS = 32


def leakage(evidence: Evidence, verdict: Verdict) -> list[tuple[str, int, int]]:
    """For each class that leaks: its leaked and all its held-out objects, worst share first."""
    held_out = Counter(item.label for item in evidence.items if item.split in (VALIDATION, TEST))
    leaked = Counter(finding.label for finding in verdict.findings)
    rows = [(label, count, held_out[label]) for label, count in leaked.items()]
    return sorted(rows, key=lambda row: (-row[1] / row[2], row[0]))[:MOST_CLASSES]


def confusion(cells: dict[tuple[str, str], int]) -> dict[str, Any]:
    """The classes, and each cell as row, column, count and share of its row."""
    sizes, wrong = Counter[str](), Counter[str]()
    for (given, predicted), count in cells.items():
        sizes[given] += count
        wrong.update(dict.fromkeys((given, predicted), count * (given != predicted)))
    names = sorted(name for name, _ in wrong.most_common(MOST_CLASSES))
    place = {name: at for at, name in enumerate(names)}
    shown = [
        (place[a], place[b], n, n / sizes[a])
        for (a, b), n in sorted(cells.items())
        if a in place and b in place
    ]
    accuracy = sum(count for (a, b), count in cells.items() if a == b) / sizes.total()
    return {"names": names, "cells": shown, "accuracy": accuracy, "all": len(names) == len(sizes)}


def histograms(evidence: Evidence, sizes: Array, verdict: Verdict) -> list[dict[str, Any]]:
    """Per class, bars on a logarithmic axis that all share: all objects, and the flagged ones."""
    flagged_ids = {finding.id for finding in verdict.findings}
    flagged = np.array([item.id in flagged_ids for item in evidence.items])
    logs = np.log10(sizes)
    low, high = int(np.floor(logs.min())), int(np.floor(logs.max())) + 1
    ticks = [
        ((power - low) / (high - low), f"{10.0**power:g}")
        for power in range(low, high + 1, (high - low + 3) // 4)
    ]
    charts = []
    for name, rows in sorted(evidence.classes.items(), key=lambda c: -flagged[c[1]].sum())[
        :MOST_CLASSES
    ]:
        counts, marked = (
            np.histogram(logs[r], _BINS, (low, high))[0] for r in (rows, rows[flagged[rows]])
        )
        # Square roots, so that one stray object still shows beside hundreds.
        heights = np.sqrt(np.stack([counts, marked], axis=1) / counts.max()).round(3).tolist()
        bars = [
            (at / _BINS, *heights[at], int(counts[at])) for at in np.flatnonzero(counts).tolist()
        ]
        charts.append(
            {
                "name": name,
                "bars": bars,
                "width": 1 / _BINS,
                "ticks": ticks,
                "median": float(np.median(sizes[rows])),
            }
        )
    return charts
