"""Objects that are turned away from the pose that their class shares."""

from functools import partial

import numpy as np

from m40clean.checks.base import Evidence, Flag, Verdict, listed, rows_where
from m40clean.checks.class_pose import pose_evidence
from m40clean.geometry.poses import CONTROL, FREE, TIPPED, YAW, angle_of, axis_turns
from m40clean.manifest import ROTATE
from m40clean.shapes import Array

_SMALLEST_CLASS = 12
_SMALLEST_TURN = 18
# How many times closer (squared) to its class each candidate pose must bring a shape. The freer
# the turn, the more it gains by chance; and an upright box is often like a wide one on its side.
_GAINS = np.array([1, 1.9, 2.1, 1.9, 1.9, 2.8, 2.4, np.inf])
_SIMPLER = 2.0
_NO_POSE, _NO_HEADING = "no common pose", "a common up but no common heading"
_FAULTS = {TIPPED: "Lies on its side or top", FREE: "Tilted"}


def run(evidence: Evidence) -> Verdict:
    classes = {
        label: rows for label, rows in evidence.classes.items() if len(rows) >= _SMALLEST_CLASS
    }
    if not classes:
        return Verdict(skipped=f"no class has the {_SMALLEST_CLASS} shapes that show its pose")
    scores, flags = np.zeros(len(evidence.items)), {}
    unaligned: dict[str, list[str]] = {_NO_POSE: [], _NO_HEADING: []}
    poses = evidence.for_classes(partial(pose_evidence, evidence), list(classes.values()))
    for (label, rows), (costs, turns, votes, tip_vote) in zip(classes.items(), poses, strict=True):
        gains = costs[:, :1] / costs / _GAINS * (angle_of(turns) >= _SMALLEST_TURN)
        gains[:, :YAW] *= np.exp(votes - votes[:, :1])
        if _indifferent(costs, CONTROL):
            unaligned[_NO_POSE].append(label or "(no label)")
            continue
        if _indifferent(costs, 1) or _indifferent(costs, 2) or np.mean(gains.max(axis=1) > 1) > 0.3:
            # Then only the side that is down can be wrong, and any heading is as good as any.
            unaligned[_NO_HEADING].append(label or "(no label)")
            tilts = turns[:, :, 1, 1] < np.cos(np.radians(_SMALLEST_TURN))
            gains = costs[:, :TIPPED].min(axis=1, keepdims=True) / costs / _GAINS * tilts
        # Boxes look much alike upside down, so that vote is the less sure.
        upside_down = turns[:, TIPPED, 1, 1] < -0.5
        gains[:, TIPPED] *= np.exp(np.where(upside_down, 1.2, 2) * tip_vote)
        scores[rows] = gains.max(axis=1)
        for at in rows_where(scores[rows] > 1):
            choice = _simplest(gains[at])
            value = axis_turns(turns[at, choice], str(evidence.settings.up))
            fault = _FAULTS.get(choice, "Faces another way")
            message = f"{fault}: turned by {value}, it stands as its class does."
            flags[int(rows[at])] = Flag(message, ROTATE, value)
    notes = [
        f"The dataset has {what}."
        if len(labels) == len(classes)
        else f"Classes with {what}: {listed(labels)}."
        for what, labels in unaligned.items()
        if labels
    ]
    return evidence.verdict("alignment", scores, flags, notes=notes)


def _indifferent(costs: Array, turn: int) -> bool:
    """Whether one turn, given to a whole class, helps about as many members as it harms.

    Members that cannot show the turn count neither way.
    """
    helped, harmed = (np.mean(costs[:, a] > 1.1 * costs[:, b]) for a, b in ((0, turn), (turn, 0)))
    return bool(helped > 0.12 and helped > 0.45 * harmed)


def _simplest(gains: Array) -> int:
    """Shapes are turned more often than tipped, and tipped more often than tilted. So a rarer
    cure has to be much the better one."""
    enough = max(1, gains.max() / _SIMPLER)
    return next(
        int(gains[:end].argmax()) for end in (TIPPED, FREE, None) if gains[:end].max() >= enough
    )
