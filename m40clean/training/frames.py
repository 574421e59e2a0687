"""Noticing that weights were trained in another frame than the data's.

Only training objects are looked at, so the test set has no say in whether it is scored.
"""

from collections.abc import Callable

import numpy as np

from m40clean.shapes import Array, rotation, y_up

SAMPLE = 160
_FITTING = 0.9
_LEAST_GAIN = 0.1
_SOUND = 0.8


def misfit(
    scores: Callable[[Array], Array], names: Array, clouds: Array, truth: Array, up: str
) -> str:
    """The cause in a sentence, or nothing if no other frame suits the model clearly better.

    `scores` gives `(n, classes)` logits for `(n, points, 3)` clouds, and `names` says what each
    logit is called in `truth` `(n,)`. `up` is the axis that the data was taken to have.
    """
    logits = scores(clouds)
    given = names[logits.argmax(1)] == truth
    if given.mean() >= _FITTING:
        return ""

    def at_best_headings(points: Array, unturned: Array) -> Array:
        turns = (rotation(np.eye(3)[1], degrees).astype(np.float32) for degrees in (90, 180, 270))
        return _best(np.stack([unturned, *(scores(points @ t.T) for t in turns)]), names, truth)

    headed = at_best_headings(clouds, logits)
    # The turn from z up to y up is its own inverse, so it mends either mistake.
    tipped = y_up(clouds.reshape(-1, 3), "z").reshape(clouds.shape)
    upright = at_best_headings(tipped, scores(tipped))
    found = f"it gets {given.mean():.0%} of {len(given)} training objects right, but"
    if _clearly_better(upright, given) and upright.mean() > headed.mean():
        other = "z" if up == "y" else "y"
        return f"wrong up axis: {found} {upright.mean():.0%} with {other} up; pass --up {other}"
    if _clearly_better(headed, given):
        return (
            f"other headings: {found} {headed.mean():.0%} once they are turned about {up}; "
            "train on this data, or with --turns"
        )
    return ""


def _best(logits: Array, names: Array, truth: Array) -> Array:
    """Which objects are right at the best of the `(headings, n, classes)`.

    A heading is chosen by confidence, or by the rest of the class; never by the object's own
    result, which would give any weak model four guesses.
    """
    right, everyone = names[logits.argmax(2)] == truth, np.arange(len(truth))
    confidence = logits.max(2) - np.logaddexp.reduce(logits, axis=2)
    mates = (truth[:, None] == truth) & (everyone[:, None] != everyone)
    choices = (confidence.argmax(0), (right.astype(int) @ mates).argmax(0))
    return max((right[choice, everyone] for choice in choices), key=np.sum)


def _clearly_better(new: Array, old: Array) -> bool:
    won, lost = int((new & ~old).sum()), int((old & ~new).sum())
    # Objects of a class choose each other's heading, which widens a weak model's chance gains.
    sigmas = 3 if new.mean() >= _SOUND else 4
    return won - lost >= max(_LEAST_GAIN * len(old), sigmas * (won + lost) ** 0.5)
