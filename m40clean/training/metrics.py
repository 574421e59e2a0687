"""Accuracies, and how sure one can be of a difference between two."""

from collections import Counter

import numpy as np

from m40clean.shapes import Array

_Z95 = 1.959964


def accuracies(predicted: Array, truth: Array) -> dict[str, float]:
    """The share that is right, and the mean of that share over the classes that occur."""
    right, labels = predicted == truth, np.unique(truth, return_inverse=True)[1]
    recalls = np.bincount(labels, right) / np.bincount(labels)
    return {"accuracy": float(right.mean()), "class_accuracy": float(recalls.mean())}


def spread(values: list[float]) -> dict[str, float | None]:
    """The `mean`, and the sample's standard `deviation` if there is more than one value."""
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": float(np.mean(values)), "deviation": deviation}


def paired_difference(before: Array, after: Array) -> dict[str, float]:
    """The `difference` of two accuracies, with the `low` and `high` end of its 95% interval.

    Both arrays have a place for every object: how often it was right, from 0 to 1, or NaN where
    it is not in that test set. The interval is the normal one that resampling objects gives.
    """
    means = [float(np.nanmean(side)) for side in (before, after)]
    first, second = (
        np.nan_to_num(side - mean) / np.isfinite(side).sum()
        for side, mean in zip((before, after), means, strict=True)
    )
    difference, margin = means[1] - means[0], _Z95 * float(np.linalg.norm(second - first))
    return {"difference": difference, "low": difference - margin, "high": difference + margin}


def confusion(predicted: Array, truth: Array) -> dict[str, dict[str, int]]:
    """For each true class, how often each class was predicted, over all `(runs, objects)`."""
    pairs = Counter(
        pair for run in predicted for pair in zip(truth.tolist(), run.tolist(), strict=True)
    )
    counts: dict[str, dict[str, int]] = {}
    for name, other in sorted(pairs):
        counts.setdefault(name, {})[other] = pairs[name, other]
    return counts
