"""The two ways of making a chunk of the rows that `Slots` stand for, and their gradients."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from m40clean.ops import cpu_slots
from m40clean.ops.jit import Array
from m40clean.ops.slot_groups import Chunk, Groups

_CACHE_LINE = 64


class Layout(NamedTuple):
    """The arguments of a pass that have no gradient."""

    groups: Groups
    places: Array
    """`(r,)`: each row's value."""
    rectified: bool
    signs: Tensor | None
    """`(d,)`, if the result is each group's extreme output."""
    dtype: torch.dtype
    """Of rows and their products."""


class Source:
    def __init__(self, layout: Layout, values: Tensor, gain: Tensor, offsets: Tensor) -> None:
        self.places, self.values, self.gain, self.offsets = layout.places, values, gain, offsets
        self.floor = 0.0 if layout.rectified else torch.finfo(layout.dtype).min

    def start_gradients(self, of_values: bool) -> None:
        """Unless `of_values`, their gradient may stay 0."""
        self.of_values = of_values
        self.d_values = zeros(self.values.dtype, *self.values.shape)
        self.d_offsets = zeros(self.offsets.dtype, *self.offsets.shape)

    def make(self, chunk: Chunk) -> None:
        raise NotImplementedError

    def unmake(self, d_gain: Tensor, chunk: Chunk, d_rows: Tensor) -> None:
        """Add to the gradients. A cloud belongs to one thread, which has a `d_gain` of its own."""
        raise NotImplementedError


class Gathered(Source):
    """`values[places] * gain + offsets`"""

    def make(self, chunk: Chunk) -> None:
        tensors = arrays(self.values, self.gain, self.offsets[chunk.groups], chunk.rows)
        cpu_slots.gather_rows(self.floor, chunk.starts, self.places[chunk.span], *tensors)

    def unmake(self, d_gain: Tensor, chunk: Chunk, d_rows: Tensor) -> None:
        given = arrays(self.values, self.gain, chunk.rows, d_rows)
        found = arrays(self.d_values, d_gain, self.d_offsets[chunk.groups])
        cpu_slots.ungather_rows(self.floor, chunk.starts, self.places[chunk.span], *given, *found)


class Projected(Source):
    """`values @ gain + offsets`, where each row has a value of its own."""

    def make(self, chunk: Chunk) -> None:
        tensors = arrays(self.values[chunk.span], self.gain, self.offsets[chunk.groups], chunk.rows)
        cpu_slots.project_rows(self.floor, chunk.starts, *tensors)

    def unmake(self, d_gain: Tensor, chunk: Chunk, d_rows: Tensor) -> None:
        given = arrays(self.values[chunk.span], chunk.rows, d_rows)
        found = arrays(d_gain, self.d_offsets[chunk.groups])
        cpu_slots.unproject_rows(self.floor, chunk.starts, *given, *found)
        if self.of_values:
            passed = d_rows[: len(chunk.weights)].to(self.gain.dtype)
            torch.mm(passed, self.gain.T, out=self.d_values[chunk.span])


def arrays(*tensors: Tensor) -> list[Array]:
    """As the matrices of `lanes`."""
    return [np.atleast_2d(_with_numpy_type(tensor).numpy()) for tensor in tensors]


def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
    return _allocated(np.zeros, dtype, shape)


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return _allocated(np.empty, dtype, shape)


def _allocated(new: Callable[..., Array], dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    # NumPy asks for huge pages, whose faults cost a fifth of those of PyTorch's small ones.
    size = math.prod(shape) * dtype.itemsize
    room = torch.from_numpy(new(size + _CACHE_LINE, np.uint8))
    start = -room.data_ptr() % _CACHE_LINE
    # Autograd adds gradients in place only where no other tensor has their storage.
    return room[start : start + size].view(dtype).view(shape).detach()


def _with_numpy_type(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
