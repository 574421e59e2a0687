"""Objects of the wrong size for their class, in the source's units."""

import numpy as np

from m40clean.checks.base import SMALLEST_CLASS, Evidence, Flag, Verdict, listed, rows_where
from m40clean.manifest import SCALE
from m40clean.shapes import Array

_TIMES = 3.0
_NO_COMMON_SIZE = 0.5
_SLIPS = {
    10.0: "millimetres and centimetres",
    25.4: "millimetres and inches",
    100.0: "centimetres and metres",
    1000.0: "millimetres and metres",
}


def run(evidence: Evidence) -> Verdict:
    box, frames = evidence.traits["box"], evidence.features.field("to_source").batches()
    radius = np.concatenate([np.hypot.reduce(frame[:, 0, :3], axis=1) for frame in frames])
    sizes = np.stack([box.max(axis=1), np.hypot.reduce(box, axis=1), radius])
    known = ~evidence.features["normalised"]
    if _normalised(sizes, known, evidence.traits["radii"].T):
        return Verdict(skipped="the shapes are normalised, so their sizes are gone")
    if not any(evidence.classes):
        return Verdict(skipped="there are no labels, and sizes compare only within a class")
    scores, flags, scattered = np.ones(len(radius)), {}, []
    for label, rows in evidence.classes.items():
        if not label or len(rows) < SMALLEST_CLASS:
            continue
        medians = np.median(sizes[:, rows], axis=1)
        ratios = sizes[:, rows] / medians[:, None]
        # Every way of measuring has to agree, so a spike or an odd build is no unit slip.
        times = np.maximum(np.maximum(ratios.min(axis=0), 1 / ratios.max(axis=0)), 1)
        scores[rows] = times
        if np.mean(times > _TIMES) > _NO_COMMON_SIZE:
            scattered.append(label)
            continue
        for at in rows_where(times > _TIMES):
            flags[int(rows[at])] = _flag(
                sizes[0, rows[at]], medians[0], float(np.median(ratios[:, at]))
            )
    notes = (
        [f"No common size, so nothing is flagged, in: {listed(scattered)}."] if scattered else []
    )
    return evidence.verdict("scale", scores, flags, notes=notes, details={"sizes": sizes[0]})


def _normalised(sizes: Array, known: Array, radii: Array) -> bool:
    """Whether the shapes were fitted to one sphere or box, by any of the usual measures."""
    measures = np.vstack([sizes[:2], radii])
    alike = np.abs(measures / np.median(measures, axis=1, keepdims=True) - 1) < 0.02
    return bool(
        known.mean() < 0.2 or (len(known) >= SMALLEST_CLASS and alike.mean(axis=1).max() > 0.985)
    )


def _flag(size: float, median: float, ratio: float) -> Flag:
    times = max(ratio, 1 / ratio)
    slip = min(_SLIPS, key=lambda factor: abs(np.log(times / factor)))
    message = (
        f"{times:.3g} times too {'large' if ratio > 1 else 'small'}: it measures {size:.4g}, "
        f"where its class's median is {median:.4g}"
    )
    if 0.45 < times / slip < 2.2:
        message, times = f"{message}; likely a unit slip of {slip:g} ({_SLIPS[slip]})", slip
    return Flag(f"{message}.", SCALE, f"{1 / times if ratio > 1 else times:.6g}")
