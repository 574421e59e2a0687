"""What a class says about the pose of each of its members."""

from typing import NamedTuple

import numpy as np

from m40clean.checks.base import Evidence
from m40clean.checks.heads import distances, folds_of, squared_distances
from m40clean.geometry.harmonics import analysis
from m40clean.geometry.poses import YAW, candidate_poses
from m40clean.pipeline.rows import Rows, in_row_order, slices
from m40clean.pipeline.search import Searcher
from m40clean.pipeline.traits import FIELD_UNIT, FRONT_UNIT
from m40clean.shapes import Array
from m40clean.work import Workers

_REFERENCES = 600
_TEACHERS = 100
_BATCH = 512
# Added to squared distances, in squared point spacings: what a symmetric shape gains by noise.
_NOISE = 2.0
_RIDGE = 0.5
_FRONTS = 0.1
_QUARTERS = 1j ** np.arange(4)


class PoseEvidence(NamedTuple):
    costs: Array
    """`(n, 8)` squared distances to the nearest class mates, in each of the candidate poses."""
    turns: Array
    """`(n, 8, 3, 3)` the turns into those poses."""
    votes: Array
    """`(n, 4)` for the quarter turns: up to about 1 for the one that the class is used to."""
    tip_vote: Array
    """`(n,)` from about -1 if it stands upright to 1 if another side belongs on top."""


def pose_evidence(evidence: Evidence, rows: Array, workers: Workers) -> PoseEvidence:
    traits, descriptors = evidence.traits.subset(rows), evidence.features.field("descriptor")
    # One of each group of twins is a reference, and is not asked about its own twins.
    leaders = evidence.twin_leaders[rows]
    distinct = np.unique(leaders, return_index=True)[1]
    known = np.random.RandomState(0).permutation(distinct)[:_REFERENCES]
    to_harmonics = (analysis() * FIELD_UNIT).astype(np.float32)
    references = traits.field("field")[known] @ to_harmonics
    flat, known_descriptors = references.reshape(len(known), -1), descriptors[rows[known]]
    known_fronts = traits.field("front")[known][:, 0] * np.float32(FRONT_UNIT)

    sides = _top_votes(traits.field("layers"), leaders)
    tops = sides[:, 1:].argmax(axis=1) + 1

    def compare(part: Array) -> tuple[Array, Array, Array, Array]:
        """Squared distances `(n, 8, references)`, turns, front likeness, and who is a twin."""
        records, is_twin = traits[part], leaders[part, None] == leaders[known]
        # The class mates that are most like it in any pose propose turns; the whole class judges.
        similar = Searcher().nearest(descriptors[rows[part]], known_descriptors, 9)[1]
        weights = (~np.take_along_axis(is_twin, similar, 1)).astype(np.float32)
        targets = np.einsum("nk,nksc->nsc", weights, references[similar])
        poses, turns = candidate_poses(records["field"] @ to_harmonics, targets, tops[part])
        poses = poses.reshape(-1, flat.shape[1])
        squares = squared_distances(poses, flat).reshape(len(part), -1, len(known))
        return squares, turns, records["front"] * np.float32(FRONT_UNIT) @ known_fronts.T, is_twin

    own = compare(known)
    voter, count = _Voter(own[0][:, :YAW], own[2]), int(np.clip(len(known) // 30, 3, 12))

    def judge(part: Array) -> tuple[Array, Array, Array]:
        squares, turns, likeness, is_twin = own if part is known else compare(part)
        nearest = np.sort(squares + is_twin[:, None] * np.float32(1e3), axis=2)[..., :count]
        costs = nearest.mean(axis=2) + _NOISE * evidence.features["noise"][rows[part], :1] ** 2
        return costs, turns, voter.votes(squares[:, :YAW], likeness, is_twin)

    rest = np.setdiff1d(np.arange(len(rows)), known)
    parts = [known, *(rest[part] for part in slices(len(rest), _BATCH))]
    costs, turns, votes = in_row_order(parts, workers.each(judge, parts))
    return PoseEvidence(costs, turns, votes, sides[:, 1:].max(axis=1) - sides[:, 0])


def _top_votes(layers: Rows, leaders: Array) -> Array:
    """`(n, 6)`: for each of `SIDES`, near 1 if the class would have it on top, else near 0.

    A box on its side has much the same field; its shelves, legs and lid tell.
    """

    def sides(rows: Array) -> Array:
        by_axis = layers[rows][:, [1, 0, 2]].astype(np.float32)
        return np.concatenate([by_axis, by_axis[..., ::-1]], axis=1).reshape(6 * len(rows), -1)

    folds, votes = folds_of(leaders) % 3, np.zeros((len(layers), 6))
    for fold in range(3):
        teachers = np.random.RandomState(0).permutation(np.flatnonzero(folds != fold))[:_TEACHERS]
        if not len(teachers):
            continue
        known, asked = sides(teachers), np.flatnonzero(folds == fold)
        among = distances(known, known)
        width = float(np.median(among)) + 1e-6
        is_top = np.tile(np.eye(6, dtype=np.float32)[0], len(teachers))
        weights = np.linalg.solve(
            np.exp(-among / width) + np.float32(0.1) * np.eye(len(known), dtype=np.float32), is_top
        )
        for part in slices(len(asked), _BATCH):
            kernel = np.exp(-distances(sides(asked[part]), known) / width)
            votes[asked[part]] = (kernel @ weights).reshape(-1, 6)
    return votes


class _Voter:
    """Kernel ridge regression that tells the references from their own quarter turns.

    Nearest neighbours are swayed by every difference between two shapes; this learns which ones
    a turn makes. By symmetry it splits in two: front against back, and long side against short.
    """

    def __init__(self, squares: Array, likeness: Array) -> None:
        self._width = 2 * float(np.median(squares[:, 0])) + 1e-6
        self._inverses = [
            np.linalg.inv(kernel + _RIDGE * np.eye(len(kernel)))
            for kernel in self._kernels(squares, likeness)
        ]

    def votes(self, squares: Array, likeness: Array, is_twin: Array) -> Array:
        """`(n, 4)`, each as if the reference that is its twin had been left out."""
        answers = []
        for kernel, inverse in zip(self._kernels(squares, likeness), self._inverses, strict=True):
            weights, influence = inverse.sum(axis=1), kernel @ inverse
            answers.append(
                influence.sum(axis=1) - (influence * is_twin) @ (weights / inverse.diagonal())
            )
        return (
            np.real(answers[0][:, None] / _QUARTERS) + answers[1][:, None] * np.real(_QUARTERS**2)
        ) / 2

    def _kernels(self, squares: Array, likeness: Array) -> tuple[Array, Array]:
        alike = np.exp(-squares / self._width)
        front = alike[:, :2] - alike[:, 2:] + _FRONTS * likeness
        return front[:, 0] + 1j * front[:, 1], alike[:, ::2].sum(axis=1) - alike[:, 1::2].sum(
            axis=1
        )
