"""From raw measurements to `same` and `near`."""

from typing import Any, NamedTuple

import numpy as np

from m40clean.manifest import EXACT, NEAR, SAME
from m40clean.pipeline.rows import Rows
from m40clean.settings import MAX_DISTANCE_FACTOR, Settings
from m40clean.shapes import Array

IDENTICAL, SURFACE, MIXED, SAMPLES, EMBEDDING = (
    "identical",
    "surface",
    "mixed",
    "samples",
    "embedding",
)

_SIZE_TOLERANCE = 0.01
# A symmetric shape fits its mirror image too, so a mirror must fit clearly better to be reported.
_MIRROR_MARGIN = {SURFACE: 0.3, MIXED: 0.75, SAMPLES: 0.75}


class Match(NamedTuple):
    """What is known of two shapes that are `same` or `near`."""

    relation: str
    evidence: str
    distance: float = np.nan
    mismatch: float = np.nan
    transform: Array | None = None
    """`(4, 4)`, from the first shape's source coordinates to the second's."""
    sizes_known: bool = False
    imbalance: float = np.nan
    cosine: float = np.nan
    max_distance: float = np.nan
    exact: bool = False
    """Whether the two whole objects differ only by a rigid motion, order and rounding."""
    difference: str = ""
    """What keeps two objects with equal geometry from being exact."""

    @property
    def level(self) -> str:
        return EXACT if self.exact else self.relation

    @property
    def scale(self) -> float:
        return np.nan if self.transform is None else float(np.linalg.norm(self.transform[0, :3]))

    @property
    def mirrored(self) -> bool:
        return self.transform is not None and bool(np.linalg.slogdet(self.transform[:3, :3])[0] < 0)

    @property
    def resized(self) -> bool:
        return self.sizes_known and bool(abs(np.log(self.scale)) > _SIZE_TOLERANCE)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, with None for what was not measured."""
        measured = self.transform is not None
        rows = [] if self.transform is None else self.transform.tolist()
        values = {
            "relation": self.relation,
            "distance": self.distance,
            "transform": [[float(f"{x:.12g}") + 0.0 for x in row] for row in rows] or None,
            "scale": self.scale,
            "mirrored": self.mirrored if measured else None,
            "cosine": self.cosine,
            "mismatch": self.mismatch,
            "imbalance": self.imbalance,
            "evidence": self.evidence,
            "exact": self.exact,
            "max_distance": self.max_distance,
            "difference": self.difference,
        }
        return {key: None if value != value else value for key, value in values.items()}

    def reversed(self) -> "Match":
        return (
            self
            if self.transform is None
            else self._replace(transform=np.linalg.inv(self.transform))
        )


def identical(normalised: bool) -> Match:
    """The match of a shape with its own bytes."""
    return Match(SAME, IDENTICAL, 0.0, np.nan, np.eye(4), not normalised, max_distance=0.0)


def fits(rows: Array, mismatch: float) -> Array:
    """`(k, 2)`: whether each pose of some `MEASUREMENTS` was found, and is within `mismatch`."""
    return np.isfinite(rows["distance"]) & ~(rows["mismatch"] > mismatch)


def judge(
    pairs: Array, rows: Array, features: Rows, settings: Settings
) -> dict[tuple[int, int], Match]:
    """The matches among `(k, 2)` pairs of shapes, given their `MEASUREMENTS`."""
    matches = {}
    measured = fits(rows, max(settings.same_mismatch, settings.near_mismatch))
    alike = np.flatnonzero(measured.any(axis=1))
    for at, (a, b), shapes in zip(
        alike, pairs[alike].tolist(), features[pairs[alike].ravel()].reshape(-1, 2), strict=True
    ):
        sides = np.flatnonzero(measured[at, : 1 + settings.mirror]).tolist()
        options = [_option(rows[at], side, shapes[0], shapes[1], settings) for side in sides]
        ranked = [o for o in options if o[0].relation and (settings.scale or not o[0].resized)]
        if ranked:
            matches[a, b] = min(ranked, key=lambda o: (o[0].relation != SAME, o[1]))[0]
    return matches


def _option(row: Array, side: int, a: Array, b: Array, settings: Settings) -> tuple[Match, float]:
    """One handedness as a match, with an empty relation if it is none, and its rank."""
    evidence = (SAMPLES, MIXED, SURFACE)[int(a["is_mesh"]) + int(b["is_mesh"])]
    distance, mismatch = float(row["distance"][side]), float(row["mismatch"][side])
    max_distance = float(row["max_distance"][side])
    # Between sparse clouds, the distance is mostly that between their points.
    shows_distance = evidence != SAMPLES or not np.isnan(max_distance)

    def within(most_distance: float, most_mismatch: float) -> bool:
        return (not shows_distance or distance < most_distance) and not mismatch > most_mismatch

    relation = NEAR if within(settings.near_distance, settings.near_mismatch) else ""
    is_bounded = not max_distance >= MAX_DISTANCE_FACTOR * settings.same_distance
    if is_bounded and within(settings.same_distance, settings.same_mismatch):
        relation = SAME
    match = Match(
        relation,
        evidence,
        distance,
        mismatch,
        transform=np.vstack([row["transform"][side], [0, 0, 0, 1]]),
        sizes_known=not (a["normalised"] and b["normalised"]),
        imbalance=float(row["imbalance"]) if side == 0 else np.nan,
        max_distance=max_distance,
    )
    rank = mismatch if evidence == SAMPLES else distance / Settings.same_distance
    return match, rank + side * _MIRROR_MARGIN[evidence]
