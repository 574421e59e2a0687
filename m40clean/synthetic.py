"""Made-up furniture, for the demo and the tests."""

import itertools
from collections.abc import Callable

import numpy as np

from m40clean.shapes import Array, Shape, rotation

_CORNERS = np.array(list(itertools.product((0.0, 1.0), repeat=3)))
_SIDES = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
_TRIANGLES = np.array([t for a, b, c, d in _SIDES for t in ((a, b, c), (a, c, d))])

type Box = tuple[float, float, float, float, float, float]
"""The lowest corner, then the size. Z is up."""


def from_boxes(boxes: list[Box]) -> Shape:
    table = np.array(boxes, float)
    points = table[:, None, :3] + _CORNERS * table[:, None, 3:]
    faces = _TRIANGLES + 8 * np.arange(len(table))[:, None, None]
    return Shape(points.reshape(-1, 3), faces.reshape(-1, 3))


def furniture(kind: str, random: np.random.Generator) -> Shape:
    """A mesh of one of `KINDS`, in centimetres. None is its own mirror image."""
    shape = from_boxes(KINDS[kind](random.uniform))
    # A half turn, so that pictures show the front.
    return Shape(shape.points * [-1, -1, 1], shape.faces)


def joined(first: Shape, second: Shape) -> Shape:
    assert first.faces is not None and second.faces is not None
    faces = np.vstack([first.faces, second.faces + len(first.points)])
    return Shape(np.vstack([first.points, second.points]), faces)


def random_rotation(random: np.random.Generator) -> Array:
    axis = random.normal(size=3)
    return rotation(axis / np.linalg.norm(axis), random.uniform(20, 180))


def off_text(shape: Shape) -> str:
    faces = [] if shape.faces is None else shape.faces.tolist()
    lines = ["OFF", f"{len(shape.points)} {len(faces)} 0"]
    lines += [f"{x:.9g} {y:.9g} {z:.9g}" for x, y, z in shape.points.tolist()]
    return "\n".join([*lines, *(f"3 {a} {b} {c}" for a, b, c in faces), ""])


type Between = Callable[[float, float], float]


def _legs(width: float, depth: float, height: float, thickness: float) -> list[Box]:
    places = itertools.product((0, width - thickness), (0, depth - thickness))
    return [(x, y, 0, thickness, thickness, height) for x, y in places]


def _chair(between: Between) -> list[Box]:
    width, depth, height = between(35, 70), between(35, 60), between(30, 60)
    seat = (0, 0, height, width, depth, between(3, 12))
    back = (0, depth, height, width, between(3, 9), between(25, 75))
    arm = (-5, 0, height, 5, depth, between(18, 32))
    return [*_legs(width, depth, height, between(3, 8)), seat, back, arm]


def _desk(between: Between) -> list[Box]:
    width, depth, height, drop = (
        between(90, 200),
        between(50, 100),
        between(60, 95),
        between(20, 50),
    )
    top = (0, 0, height, width, depth, between(2, 9))
    drawers = (10, 0, height - drop, between(25, 55), depth * between(0.5, 0.8), drop)
    return [*_legs(width, depth, height, between(4, 10)), top, drawers]


def _shelf(between: Between) -> list[Box]:
    width, depth, height = between(50, 160), between(25, 55), between(90, 210)
    levels = np.linspace(0, height, int(between(3, 7))).tolist()
    sides = [(x, 0, 0, 3, depth, height) for x in (0, width)]
    door = (0, -2, 0, width * between(0.3, 0.6), 2, height * between(0.3, 0.6))
    return [*sides, *((0, 0, z, width, depth, 3) for z in levels), door]


def _sofa(between: Between) -> list[Box]:
    width, depth, height, arm = (
        between(130, 260),
        between(65, 105),
        between(28, 50),
        between(10, 30),
    )
    back = (0, depth, 0, width, between(12, 30), height + between(25, 55))
    lounger = (0, -(reach := between(40, 90)), 0, between(50, 85), reach, height)
    return [(0, 0, 0, width, depth, height), back, lounger, (width, 0, 0, arm, depth, height + 20)]


KINDS: dict[str, Callable[[Between], list[Box]]] = {
    "chair": _chair,
    "desk": _desk,
    "shelf": _shelf,
    "sofa": _sofa,
}
