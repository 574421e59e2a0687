"""Objects that hold no usable shape, or one that is damaged."""

import numpy as np

from m40clean.checks.base import Evidence, Flag, Verdict, rows_where
from m40clean.geometry.patches import MIN_SURFACE_POINTS
from m40clean.manifest import DROP

UNUSABLE = 100.0
"""The score of a shape that cannot be read; damage scores less."""
# In radii of the bulk. An aerial or a cord reaches far too, so the class's own reach is added.
_EMPTY, _REACH = 0.7, 1.5
_REPEATED, _LINE = 0.2, 0.003


def run(evidence: Evidence) -> Verdict:
    damaged = _damage(evidence) if "corrupt" in evidence.settings.checks else Verdict()
    unusable = [
        Flag(f"Unusable: {cause}.", DROP).on(item, "corrupt", UNUSABLE)
        for item, cause in evidence.broken.items()
    ]
    scores = damaged.scores | {finding.id: finding.score for finding in unusable}
    return Verdict(scores, unusable + damaged.findings)


def _damage(evidence: Evidence) -> Verdict:
    traits, features = evidence.traits, evidence.features
    reach, empty, repeated = (
        traits[name].astype(np.float64) for name in ("reach", "empty", "repeated")
    )
    dense = features["points"] >= MIN_SURFACE_POINTS
    signs = np.stack(
        [
            dense * empty / (_EMPTY + 2 * evidence.usual(empty, 85)),
            dense * (reach - 1) / (_REACH + 2 * (evidence.usual(reach, 85) - 1)),
            # Clouds that were all padded by repetition are not damaged.
            repeated / (_REPEATED + evidence.usual(repeated, 85)),
            _LINE / (features["spreads"][:, 1] + 1e-4),
        ]
    )

    def message(at: int) -> str:
        if (sign := signs[:, at].argmax()) == 2:
            return f"Collapsed or repeated points: {repeated[at]:.0%} of them lie on another."
        if sign == 3:
            return "Collapsed: all its points lie on one line."
        kind = "Stray points or a far part" if empty[at] > (reach[at] - 1) / 2 else "A spike"
        kind = "A spike or a far part" if features["is_mesh"][at] else kind
        return f"{kind} reaches {reach[at]:.1f} times as far as the bulk of the shape."

    scores = np.minimum(signs.max(axis=0), UNUSABLE - 1)
    return evidence.verdict(
        "corrupt", scores, {at: Flag(message(at), DROP) for at in rows_where(scores > 1)}
    )
