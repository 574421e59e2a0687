"""Classifiers that judge every object without its own label, or those of its twins.

Each takes `(n, d)` vectors, the ascending numbers of their classes, and their folds.
"""

from collections.abc import Callable

import numpy as np

from m40clean.pipeline.rows import Rows, slices
from m40clean.shapes import Array

FOLDS = 5
_LANDMARKS = 1200
_RIDGE = 0.2
_COMPONENTS = 256
_DECAY = 0.5
_STEPS = 40
_BATCH = 2048
_TEACHERS, _TEACHER_CELLS = 30_000, 20_000_000

type Head = Callable[[Array, int], Array]
"""From `(b, d)` vectors of one fold to `(b, classes)` scores, by a fit without that fold."""


def folds_of(groups: Array) -> Array:
    """A fold for each row; rows with the same number in `groups` share theirs."""
    shuffled = np.random.RandomState(0).permutation(min(int(groups.max()) + 1, 1 << 15))
    return shuffled[groups % len(shuffled)] % FOLDS


def kernel_ridge(vectors: Rows, given: Array, folds: Array) -> Head:
    """Responses of kernel ridge regression on the classes, which tell similar ones apart well.

    The kernel is taken against a fixed number of landmarks, so the cost is linear.
    """
    landmarks = vectors[np.random.RandomState(0).permutation(len(vectors))[:_LANDMARKS]]
    among = distances(landmarks, landmarks).astype(np.float64)
    width, identity = max(float(np.median(among)), 1e-6), np.eye(len(among))
    # Whitening by the landmarks' own kernel makes plain ridge regression the kernel one.
    whiten = np.linalg.inv(np.linalg.cholesky(np.exp(-among / width) + 1e-2 * identity))
    whiten = whiten.T.astype(np.float32)

    def kernel(batch: Array) -> Array:
        return np.exp(distances(batch, landmarks) / np.float32(-width))

    grams = np.zeros((FOLDS, len(among), len(among)))
    sums = np.zeros((FOLDS, given.max() + 1, len(among)))
    for fold in range(FOLDS):
        rows = np.flatnonzero(folds == fold)
        for part in slices(len(rows), _BATCH):
            features = kernel(vectors[rows[part]]) @ whiten
            grams[fold] += features.T @ features
            present, starts = np.unique(given[rows[part]], return_index=True)
            sums[fold, present] += np.add.reduceat(features, starts, dtype=np.float64)
    gram, total = grams.sum(axis=0) + _RIDGE * identity, sums.sum(axis=0)
    weights = [
        whiten @ np.linalg.solve(gram - grams[fold], (total - sums[fold]).T).astype(np.float32)
        for fold in range(FOLDS)
    ]
    return lambda batch, fold: kernel(batch) @ weights[fold]


def logistic(vectors: Rows, given: Array, folds: Array) -> Head:
    """Log probabilities of logistic regression. They tell an unlikely class from an absurd one."""
    teachers, classes = _teachers(given), int(given.max()) + 1
    inputs, given, folds = vectors[teachers], given[teachers], folds[teachers]
    mean, spread = inputs.mean(axis=0), inputs.std(axis=0)
    spread += 0.1 * spread.mean() + 1e-9
    standard = (inputs - mean) / spread
    axes = np.linalg.eigh((standard.T @ standard).astype(np.float64))[1][:, -_COMPONENTS:]
    axes = (axes / np.sqrt(len(mean))).astype(np.float32)

    def reduced(batch: Array) -> Array:
        return np.hstack([(batch - mean) / spread @ axes, np.ones((len(batch), 1), np.float32)])

    # Small data needs less decay, or every class stays plausible.
    inputs, decay = reduced(inputs), _DECAY * min(len(inputs) / 10_000, 1) ** 0.5
    weights = [_fitted(inputs[folds != f], given[folds != f], classes, decay) for f in range(FOLDS)]
    return lambda batch, fold: _log_softmax(reduced(batch) @ weights[fold])


def _teachers(given: Array) -> Array:
    """The rows to fit on: all, or so many that time and memory are bounded, large classes cut."""
    sizes = np.bincount(given)
    shuffled = np.lexsort((np.random.RandomState(0).random(len(given)), given))
    ranks = np.arange(len(given)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    budget = min(_TEACHERS, _TEACHER_CELLS // len(sizes))
    return np.sort(shuffled[np.argsort(ranks, kind="stable")[:budget]])


def _fitted(inputs: Array, given: Array, classes: int, decay: float) -> Array:
    """Accelerated gradient steps, scaled by a fixed stand-in for the curvature."""
    curvature = max(0.1, 1 / classes) * inputs.T @ inputs + decay * np.eye(inputs.shape[1])
    step = np.linalg.inv(curvature).astype(np.float32)
    weights = ahead = np.zeros((inputs.shape[1], classes), np.float32)
    for number in range(_STEPS):
        gradient = decay * ahead
        for part in slices(len(inputs), _BATCH):
            errors = inputs[part] @ ahead
            errors -= errors.max(axis=1, keepdims=True)
            errors /= np.exp(errors, out=errors).sum(axis=1, keepdims=True)
            errors[np.arange(len(errors)), given[part]] -= 1
            gradient += inputs[part].T @ errors
        before, weights = weights, ahead - step @ gradient
        ahead = weights + number / (number + 3) * (weights - before)
    return weights


def _log_softmax(logits: Array) -> Array:
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def squared_distances(a: Array, b: Array) -> Array:
    """`(n, m)` between `(n, d)` and `(m, d)` vectors."""
    return np.maximum(np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T, 0)


def distances(a: Array, b: Array) -> Array:
    return np.sqrt(squared_distances(a, b))
