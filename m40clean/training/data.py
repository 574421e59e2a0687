"""What a training reads of a dataset, and how its protocol divides that."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from m40clean.datasets.base import TEST, TRAIN, VALIDATION, Dataset, Row
from m40clean.datasets.preprocessing import Preparation
from m40clean.errors import BadInput
from m40clean.training import splits
from m40clean.training.examples import Examples, read_examples, rows_in
from m40clean.work import Progress


@dataclass(frozen=True)
class Parts:
    """One run learns from `tuning` and watches `validation`; the last learns from `whole`."""

    tuning: Examples
    validation: Examples
    whole: Examples


class TrainingData:
    def __init__(
        self,
        dataset: Dataset,
        rows: Sequence[Row],
        version: str | None,
        how: Preparation,
        per_class: int | None,
        progress: Progress,
    ) -> None:
        def read(split: str, how: Preparation) -> Examples:
            chosen = rows_in(dataset, rows, split, per_class)
            return read_examples(dataset, chosen, how, f"Reading {split}", progress)

        self.path, self.name, self.version = dataset.path, dataset.name, version
        self.train, self.validation = read(TRAIN, how), read(VALIDATION, how)
        # A vote may draw from more points than training does.
        self.test = read(TEST, how._replace(spare=True))
        if len(set(self.train.labels)) < 2:
            raise BadInput(f"{self.path}: training needs labelled objects of two classes or more")
        self._subsets: dict[int, Parts] = {}

    def parts(self, percent: int, joins_validation: bool) -> Parts:
        """With `joins_validation`, the last run also learns from the dataset's own val split."""
        if percent == 100:
            return self._joined if joins_validation and len(self.validation) else self._all
        if percent not in self._subsets:
            tuning, share = self._all.tuning, 1 if len(self.validation) else splits.TUNING_SHARE
            chosen = tuning.take(
                splits.subset(tuning.labels, percent, share) if len(tuning) else []
            )
            self._subsets[percent] = Parts(chosen, self._all.validation, chosen)
        return self._subsets[percent]

    @cached_property
    def _all(self) -> Parts:
        train, own = self.train, self.validation
        if not len(own):
            tuning, validation = map(train.take, splits.validation_split(train.labels))
            return Parts(tuning, validation, train)
        return Parts(train, own, train)

    @cached_property
    def _joined(self) -> Parts:
        train, own = self.train, self.validation
        width = max(train.clouds.shape[1], own.clouds.shape[1])
        clouds = [part.clouds.take(range(width), axis=1, mode="wrap") for part in (train, own)]
        items, checksums = train.items + own.items, train.checksums + own.checksums
        return Parts(train, own, Examples(items, checksums, train.classes, np.concatenate(clouds)))
