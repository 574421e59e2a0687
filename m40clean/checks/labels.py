"""Objects that look more like another class, and the classes that blur."""

from collections import Counter
from typing import Any

import numpy as np

from m40clean.checks.base import SMALLEST_CLASS, Evidence, Flag, Verdict, listed, rows_where
from m40clean.checks.opinions import MOST_CLASSES, opinions
from m40clean.manifest import RELABEL
from m40clean.shapes import Array

_MARGIN = 0.5
_ABSURD = 2.5
_CLASS_NOISE = 0.4
_BLURRED = 0.05


def run(evidence: Evidence) -> Verdict:
    known = opinions(evidence)
    if known is None:
        return Verdict(skipped=f"there are not two classes with {SMALLEST_CLASS} shapes each")
    names, rows, given, predicted, suggested, margin, surprise, rivals = known
    # The margin orders the close calls; a label that is absurd goes before them all.
    doubt = margin + 2 * np.maximum(surprise - _ABSURD, 0)
    # Of two equal doubts, the one in a class that is often wrong is more likely to be real.
    class_noise = np.bincount(given, predicted != given) / np.bincount(given)
    scores, flags = np.full(len(evidence.items), -1.0), {}
    scores[rows] = doubt + _CLASS_NOISE * class_noise[given]
    for at in rows_where(margin > 0):
        twin, name = rivals.get(at, {}).get(suggested[at], ""), names[suggested[at]]
        if twin or doubt[at] > _MARGIN:
            proof = f", and its twin {twin} has that label" if twin else ""
            message = f"Judged without its label, it looks like {name}{proof}."
            flags[int(rows[at])] = Flag(message, RELABEL, name, twin)
    details, notes = _confusion(names, given, predicted), []
    details["predictions"] = {
        evidence.items[r].id: names[p] for r, p in zip(rows, predicted, strict=True)
    }
    if details["blurred"]:
        pairs = [f"{a} and {b} ({share:.0%})" for a, b, share in details["blurred"]]
        notes.append(f"Classes that blur, with the share taken for each other: {listed(pairs)}.")
    if small := sorted(set(evidence.classes) - {"", *names}):
        why = (
            "Too small"
            if len(names) < MOST_CLASSES
            else f"Past the {MOST_CLASSES:,} largest, too many"
        )
        notes.append(f"{why} to judge: {listed(small)}.")
    return evidence.verdict("labels", scores, flags, notes=notes, details=details)


def _confusion(names: list[str], given: Array, predicted: Array) -> dict[str, Any]:
    cells, sizes = (
        Counter(zip(given.tolist(), predicted.tolist(), strict=True)),
        np.bincount(given).tolist(),
    )
    shares = {
        (a, b): (cells[a, b] + cells[b, a]) / (sizes[a] + sizes[b])
        for a, b in {(min(cell), max(cell)) for cell in cells}
        if a != b and cells[a, b] + cells[b, a] >= 4
    }
    blurred = sorted(
        (pair for pair in shares if shares[pair] >= _BLURRED), key=lambda p: (-shares[p], p)
    )
    return {
        "confusion": {(names[a], names[b]): count for (a, b), count in cells.items()},
        "blurred": [(names[a], names[b], shares[a, b]) for a, b in blurred],
    }
