"""Several versions of a test set, with each distinct cloud held once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from m40clean.datasets.base import Dataset, Row
from m40clean.plan import make_plan
from m40clean.shapes import Array
from m40clean.versions import version_edits


class Rung(NamedTuple):
    """One version's objects."""

    places: Array
    """Their places in the ladder's `rows`."""
    positions: Array
    """Their places in the dataset."""
    labels: Array
    """The numbers of their classes."""


class Ladder:
    def __init__(self, dataset: Dataset, versions: Mapping[str, Sequence[Row]]) -> None:
        self.rows: list[Row] = []
        """An object stands here again only where a version moves it."""
        self.rungs: dict[str, Rung] = {}
        places: dict[tuple[int, bytes], int] = {}
        numbers = {name: number for number, name in enumerate(dataset.classes)}
        for version, rows in versions.items():
            table = []
            for row in rows:
                key = (row.position, b"" if row.linear is None else row.linear.tobytes())
                if key not in places:
                    places[key] = len(self.rows)
                    self.rows.append(row)
                table.append((places[key], row.position, numbers[row.label]))
            self.rungs[version] = Rung(*np.array(table, np.int64).reshape(-1, 3).T)


def version_rows(dataset: Dataset, version: str | None) -> list[Row]:
    return make_plan(dataset, version_edits(dataset, version) if version else []).rows
