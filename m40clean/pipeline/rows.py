"""Tables that stay on disk, so that memory does not follow their size."""

import copy
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from m40clean.shapes import Array

BATCH = 4096
# Mapped pages count as a process's memory, so only this much is mapped at a time.
_WINDOW_BYTES = 32 << 20


class _File:
    """It has no name, so that even a killed run leaves nothing."""

    def __init__(self, folder: Path | None, row_bytes: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.folder, self.row_bytes, self.length = folder, row_bytes, 0

    def append(self, rows: Array) -> None:
        data = memoryview(rows.tobytes())
        self._file.seek(self.length * self.row_bytes)
        while data:
            data = data[self._file.write(data) :]
        self.length += len(rows)

    def read(self, numbers: Array, start: int, size: int) -> Array:
        """`(n, size)` bytes of some rows, from the byte `start` of each."""
        result = np.empty((len(numbers), size), np.uint8)
        windows = numbers // max(_WINDOW_BYTES // self.row_bytes, 1)
        order = np.argsort(windows, kind="stable")
        edges = np.flatnonzero(np.diff(windows[order], prepend=-1, append=-1))
        for begin, end in pairwise(edges.tolist()):
            places = order[begin:end]
            first, last = int(numbers[places].min()), int(numbers[places].max())
            skipped = first * self.row_bytes % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(
                self._file.fileno(),
                (last + 1 - first) * self.row_bytes + skipped,
                access=mmap.ACCESS_READ,
                offset=first * self.row_bytes - skipped,
            )
            table = np.frombuffer(mapped, np.uint8, offset=skipped).reshape(-1, self.row_bytes)
            result[places] = table[numbers[places] - first, start : start + size]
        return result


class Rows:
    """Reads like an array: `rows[numbers]` and `rows[a:b]` load records, `rows["name"]` a column.

    Several threads may read at once. The dtype is a record, or a vector such as `("<f4", 512)`.
    """

    def __init__(self, dtype: np.dtype[Any], folder: Path | None = None) -> None:
        """The file lies in `folder`, by default the system's temporary one."""
        self.dtype, self._file = dtype, _File(folder, dtype.itemsize)
        self._start = 0
        self._numbers: Array | None = None
        self._columns: dict[str, Array] = {}

    def __len__(self) -> int:
        return self._file.length if self._numbers is None else len(self._numbers)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.dtype.shape)

    def __getitem__(self, which: str | slice | Array) -> Array:
        if isinstance(which, str):
            if which not in self._columns:
                self._columns[which] = self.field(which)[:]
            return self._columns[which]
        data = self._file.read(self._in_file(which), self._start, self.dtype.itemsize)
        return data.view(self.dtype.base).reshape(len(data), *self.dtype.shape)

    def append(self, rows: Array) -> None:
        assert self._numbers is None and self.dtype.itemsize == self._file.row_bytes
        self._file.append(np.asarray(rows, self.dtype.base))
        self._columns = {}

    def subset(self, which: slice | Array) -> "Rows":
        """Some rows, in any order, without reading them."""
        view = copy.copy(self)
        view._numbers, view._columns = self._in_file(which), {}
        return view

    def field(self, name: str) -> "Rows":
        """One column, without reading it."""
        assert self.dtype.fields is not None
        view = copy.copy(self)
        view.dtype, offset = self.dtype.fields[name][:2]
        view._start, view._columns = self._start + offset, {}
        return view

    def batches(self) -> Iterator[Array]:
        return (self[part] for part in slices(len(self)))

    def derived(self, function: Callable[[slice], Array]) -> "Rows":
        """New rows beside these, from the array that `function` gives for each slice of them."""
        sample = function(slice(0, 0))
        rows = Rows(np.dtype((sample.dtype, sample.shape[1:])), self._file.folder)
        for part in slices(len(self)):
            rows.append(function(part))
        return rows

    def _in_file(self, which: slice | Array) -> Array:
        if self._numbers is not None:
            return self._numbers[which]
        if isinstance(which, slice):
            return np.arange(*which.indices(len(self)))
        return np.asarray(which, np.int64)


type Vectors = Array | Rows
"""`(n, d)` numbers, in memory or on disk."""


def slices(length: int, size: int = BATCH) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def in_row_order(parts: Sequence[Array], results: Sequence[tuple[Array, ...]]) -> list[Array]:
    """Join each column of the `results` for some `parts`, which together name every row once."""
    order = np.argsort(np.concatenate(parts))
    return [np.concatenate(column)[order] for column in zip(*results, strict=True)]


def places_in(ordered: Array, values: Array) -> Array:
    """Where each value stands in a sorted array; -1 for one that is not there."""
    if not len(ordered):
        return np.full(np.shape(values), -1)
    places = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return np.where(ordered[places] == values, places, -1)
