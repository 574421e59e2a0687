"""Which slots of groups need a row, and the chunks in which a pass walks over those rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from m40clean.ops import cpu_slots
from m40clean.ops.jit import Array
from m40clean.ops.points import rounded_up


class Groups(NamedTuple):
    """`r` rows for `(b, m, s)` slots. A slot that repeats its group's first shares that row."""

    shape: torch.Size
    kept: Array
    """`(r,)`: each row's slot, among all."""
    starts: Array
    """`(b * m + 1,)`: each group's first row, and then `r`."""
    weights: Array
    """`(r,)`: how many slots each row stands for."""

    @classmethod
    def of(cls, indices: Tensor) -> Self:
        """For `(b, m, s)` indices of points."""
        by_group = indices.flatten(0, 1).contiguous().numpy()
        kept, starts = np.empty(by_group.size, np.int64), np.empty(len(by_group) + 1, np.int64)
        weights = np.ones(by_group.size, np.float32)
        cpu_slots.keep_slots(by_group, kept, starts, weights)
        return cls(indices.shape, kept[: starts[-1]], starts, weights[: starts[-1]])

    @classmethod
    def full(cls, shape: torch.Size) -> Self:
        """With a row for every slot."""
        slots = math.prod(shape)
        starts = np.arange(0, slots + 1, shape[2])
        return cls(shape, np.arange(slots), starts, np.ones(slots, np.float32))

    def rows_of(self, slots: Tensor) -> Tensor:
        """`(r, ...)` of a `(b, m, s, ...)` tensor whose padding, too, repeats the first slot."""
        return slots.flatten(0, 2).index_select(0, torch.from_numpy(self.kept))

    def runs(self, clouds: range, most: int) -> Iterator[slice]:
        """The groups of that range of clouds, in runs of at most `most` rows; `most` >= `s`."""
        first, last = clouds.start * self.shape[1], clouds.stop * self.shape[1]
        while first < last:
            end = min(int(self.starts.searchsorted(self.starts[first] + most, "right")) - 1, last)
            yield slice(first, end)
            first = end


class Chunk:
    """A run of groups. `rows` and `spare`, the room for their outputs, may be longer than it."""

    def __init__(self, of: Groups, groups: slice, rows: Tensor, spare: Tensor) -> None:
        starts = of.starts[groups.start : groups.stop + 1]
        self.groups, self.span = groups, slice(int(starts[0]), int(starts[-1]))
        self.starts, self.weights = starts - starts[0], of.weights[self.span]
        length = rounded_up(len(self.weights), 128)
        self.rows, self.spare = rows[:length], spare[:length]
        self.rows[len(self.weights) :].zero_()
