"""The validation split and the subsets of Goyal et al., drawn exactly as they drew them."""

import numpy as np

from m40clean.shapes import Array

_SEED = 123
TUNING_SHARE = 0.8


def validation_split(labels: Array) -> tuple[Array, Array]:
    """The places of four fifths of each class, and of the rest."""
    return _divide(labels, TUNING_SHARE, np.random.RandomState(_SEED))


def subset(labels: Array, percent: int, share: float = TUNING_SHARE) -> Array:
    """Places among `labels`, which are a `share` of a set: 50 or 25 percent of that set."""
    random = np.random.RandomState(_SEED)
    half = _divide(labels, 0.5 / share, random)[0]
    return half if percent == 50 else _divide(labels, 0.25 / share, random)[0]


def _divide(labels: Array, share: float, random: np.random.RandomState) -> tuple[Array, Array]:
    kept, rest = [], []
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        random.shuffle(members)
        count = int(share * len(members))
        kept.append(members[:count])
        rest.append(members[count:])
    return np.concatenate(kept), np.concatenate(rest)
