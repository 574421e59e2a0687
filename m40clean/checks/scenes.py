"""Several objects in one sample."""

import numpy as np

from m40clean.checks.base import Evidence, Flag, Verdict, rows_where
from m40clean.checks.outliers import FEWEST_OBJECTS, strangeness
from m40clean.geometry.patches import MIN_SURFACE_POINTS
from m40clean.manifest import DROP

_GAP = 0.15
_LOOSE_PARTS = 0.45


def run(evidence: Evidence) -> Verdict:
    traits, features = evidence.traits, evidence.features
    # Objects stand beside each other, so a gap counts as seen from above: loose legs are still
    # under their table. One above the other, they have to be much further apart.
    gap = np.maximum(traits["gap"], traits["air_gap"] - _LOOSE_PARTS)
    clear = np.maximum(gap - features["noise"][:, 0], 0) * (
        features["points"] >= MIN_SURFACE_POINTS
    )
    # Some classes come in parts, such as a pair of curtains.
    scores = clear / (_GAP + evidence.usual(clear, 85))
    if len(scores) >= FEWEST_OBJECTS:
        scores *= np.clip(strangeness(evidence).scores / 0.6, 0.7, 2)
    flags = {
        at: Flag(f"{traits['parts'][at]} separate parts, {gap[at]:.0%} of its radius apart.", DROP)
        for at in rows_where(scores > 1)
    }
    return evidence.verdict("scenes", scores, flags)
