"""Labelled objects as arrays that a network can take."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from m40clean.datasets.base import TRAIN, Dataset, Item, Row
from m40clean.datasets.checksums import content_checksums
from m40clean.datasets.preprocessing import Preparation, prepare_clouds
from m40clean.errors import BadInput
from m40clean.shapes import Array
from m40clean.work import Progress


@dataclass(frozen=True)
class Examples:
    items: list[Item]
    checksums: list[str]
    classes: list[str]
    clouds: Array
    """`(objects, n, 3)` float32, y up, in the unit sphere."""

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def labels(self) -> Array:
        numbers = {name: number for number, name in enumerate(self.classes)}
        return np.array([numbers[item.label] for item in self.items], np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that a network would see, the order included."""
        digest = hashlib.sha256(repr((self.classes, self.items, self.clouds.shape)).encode())
        digest.update(np.ascontiguousarray(self.clouds).ravel().data)
        return digest.hexdigest()[:16]

    @property
    def content(self) -> dict[str, object]:
        """The `objects` and `sha256` that a build gives for the same split."""
        return content_checksums(self.items, self.checksums)["all"]

    def take(self, numbers: Sequence[int] | Array) -> "Examples":
        items, checksums = [self.items[n] for n in numbers], [self.checksums[n] for n in numbers]
        return Examples(items, checksums, self.classes, self.clouds[np.asarray(numbers, np.int64)])


def rows_in(
    dataset: Dataset, rows: Sequence[Row], split: str, per_class: int | None = None
) -> list[Row]:
    """The labelled rows of a split. Without a training split, objects of no split form it."""
    if per_class is not None and per_class < 1:
        raise BadInput(f"the objects per class must be at least 1, not {per_class}")
    if split == TRAIN and all(item.split != TRAIN for item in dataset.items):
        split = ""
    chosen, seen = [], Counter[str]()
    for row in rows:
        if row.label and dataset.items[row.position].split == split:
            seen[row.label] += 1
            if per_class is None or seen[row.label] <= per_class:
                chosen.append(row)
    return chosen


def read_examples(
    dataset: Dataset, rows: Sequence[Row], how: Preparation, stage: str, progress: Progress
) -> Examples:
    prepared = prepare_clouds(dataset, rows, how, stage, progress)
    width = max([how.points or 0, *(len(cloud.points) for cloud in prepared)])
    clouds = np.empty((len(rows), width, 3), np.float32)
    for padded, cloud in zip(clouds, prepared, strict=True):
        padded[:] = np.resize(cloud.points, padded.shape)
    items = [dataset.items[row.position]._replace(label=row.label) for row in rows]
    return Examples(items, [cloud.checksum for cloud in prepared], dataset.classes, clouds)
