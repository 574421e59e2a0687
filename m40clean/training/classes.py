"""Comparing a model's classes with a dataset's."""

from collections.abc import Sequence

import numpy as np

from m40clean.datasets.modelnet import class_names
from m40clean.shapes import Array

_SAME_NAME = ("bed", "desk", "door", "sink", "sofa", "table", "toilet", "chair")
_MODELNET_TO_SCANS = {name: name for name in _SAME_NAME} | {
    "dresser": "cabinet",
    "wardrobe": "cabinet",
    "bench": "chair",
    "stool": "chair",
    "monitor": "display",
    "bookshelf": "shelf",
}
_SHARED = frozenset(_MODELNET_TO_SCANS.values())
_SCAN_CLASSES = _SHARED | {"bag", "bin", "box", "pillow"}


def are_crossed(model: Sequence[str], data: Sequence[str]) -> bool:
    """Whether one side has ModelNet40's classes and the other ScanObjectNN's."""
    return {frozenset(model), frozenset(data)} == {class_names(), _SCAN_CLASSES}


def comparable(model: Sequence[str], data: Sequence[str]) -> tuple[Array, Array]:
    """The name to compare for each class of the model, and for each of the data.

    Between ModelNet40 and ScanObjectNN, a class without a counterpart gets an empty name:
    predicting it is wrong, and its objects are not scored.
    """

    def names(classes: Sequence[str]) -> Array:
        if not are_crossed(model, data):
            return np.array(classes, str)
        shared = _MODELNET_TO_SCANS if len(classes) == 40 else {name: name for name in _SHARED}
        return np.array([shared.get(name, "") for name in classes], str)

    return names(model), names(data)
