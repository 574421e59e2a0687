"""Objects that are sheets, in a class whose members are not."""

import numpy as np

from m40clean.checks.base import Evidence, Flag, Verdict
from m40clean.manifest import DROP
from m40clean.shapes import Array

_SHEET = 0.05
_TIMES_THINNER = 6.0
# Keeps a sheet of no thickness from standing out among sheets of very little.
_THICKNESS_FLOOR = 0.01
_PAPER_RATIO = 20


def run(evidence: Evidence) -> Verdict:
    rule = _box_ratio if evidence.settings.method == "paper" else _relative_thinness
    scores, messages = rule(evidence)
    return evidence.verdict("flat", scores, {at: Flag(text, DROP) for at, text in messages.items()})


def _relative_thinness(evidence: Evidence) -> tuple[Array, dict[int, str]]:
    # Principal axes, as a tilted sheet has a fat box; over the middle one, as a rod is no sheet.
    spreads = evidence.features["spreads"].astype(np.float64)
    thickness = (spreads[:, 2] + 1e-6) / (spreads[:, 1] + 1e-6)
    usual = evidence.usual(thickness)
    scores = (usual + _THICKNESS_FLOOR) / (thickness + _THICKNESS_FLOOR)
    flagged = np.flatnonzero((scores > _TIMES_THINNER) & (thickness < _SHEET)).tolist()
    return scores, {
        i: f"Flat: its thickness is {thickness[i]:.1%} of its width, where {usual[i]:.0%} is usual."
        for i in flagged
    }


def _box_ratio(evidence: Evidence) -> tuple[Array, dict[int, str]]:
    box = evidence.features["box"]
    scores = 1 / np.maximum(box.min(axis=1) / box.max(axis=1), 1e-6)
    flagged = np.flatnonzero(scores > _PAPER_RATIO).tolist()
    return scores, {i: f"Its box is {scores[i]:.0f} times as long as it is thin." for i in flagged}
