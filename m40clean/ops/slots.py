"""Layers over the slots of groups, with gradients, for training.

Plain PyTorch writes every slot to memory a dozen times a layer. Here a layer's slots are gathered,
normed and activated in one step, and padding is skipped. A batch norm needs only each channel's
mean and variance, which every function returns beside its result. A CPU runs `slot_passes`, and a
GPU `dense_passes`.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from m40clean.ops.dense_passes import DenseGroups, DensePass
from m40clean.ops.slot_groups import Groups
from m40clean.ops.slot_passes import ChunkedPass
from m40clean.ops.slot_rows import Layout

type AnyGroups = Groups | DenseGroups


def groups_of(indices: Tensor) -> AnyGroups:
    """For `(b, m, s)` indices of points."""
    return DenseGroups.of(indices) if is_dense(indices) else Groups.of(indices)


class Slots(NamedTuple):
    """Stands for `(b, m, s, c)` slots that are not stored: `values[places] * gain + offsets`."""

    groups: AnyGroups
    values: Tensor
    """`(n, c)`, of the gain's type; or bfloat16, if no two rows share one."""
    places: Tensor | None
    """`(r,)`: the value of each of the groups' rows, unless each has its own."""
    gain: Tensor
    """`(c,)`; or a matrix `(k, c)` that maps `k` values, which no two rows then share."""
    offsets: Tensor
    """`(b * m, c)`, or `(1, c)` for all groups."""
    rectified: bool = False
    """Whether a ReLU follows."""

    @classmethod
    def gathered(cls, values: Tensor, indices: Tensor, offsets: Tensor) -> Self:
        """Of `(b, n, c)` values, `(b, m, s)` indices and `(b, m, c)` offsets."""
        (batch, count, width), groups = values.shape, groups_of(indices)
        clouds = torch.arange(batch, dtype=torch.int32, device=indices.device).view(-1, 1, 1)
        places, gain = groups.rows_of(indices + clouds * count), values.new_ones(width)
        return cls(groups, values.flatten(0, 1), places, gain, offsets.flatten(0, 1))

    @classmethod
    def stored(cls, groups: AnyGroups, rows: Tensor) -> Self:
        """Of `(r, c)` rows."""
        gain = rows.new_ones(rows.shape[1], dtype=torch.promote_types(rows.dtype, torch.float32))
        return cls(groups, rows, None, gain, torch.zeros_like(gain)[None])

    @classmethod
    def full(cls, slots: Tensor) -> Self:
        """Of `(b, m, s, c)` slots without padding."""
        shape = slots.shape[:3]
        groups = DenseGroups(shape) if is_dense(slots) else Groups.full(shape)
        return cls.stored(groups, slots.flatten(0, 2))

    @property
    def size(self) -> int:
        """How many slots there are."""
        return math.prod(self.groups.shape)

    @property
    def is_chunked(self) -> bool:
        """Whether a CPU's passes take them."""
        return isinstance(self.groups, Groups)

    def activated(self, gain: Tensor, bias: Tensor) -> Self:
        """`relu(rows * gain + bias)`, of rows that are not rectified."""
        offsets = torch.addcmul(bias, self.offsets, gain)
        return type(self)(self.groups, self.values, self.places, self.gain * gain, offsets, True)


class Moments(NamedTuple):
    """Of each channel, over `rows` rows. The variance divides by that number."""

    mean: Tensor
    variance: Tensor
    rows: int


def moments(slots: Slots) -> Moments:
    """Of rows that are not yet `activated`."""
    return _apply(slots)[1]


def projected(
    groups: AnyGroups, rows: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype | None
) -> tuple[Slots, Moments]:
    """`rows @ weight.T + bias`, for `(r, k)` rows so narrow that a CPU need not store that."""
    slots = Slots.stored(groups, rows)
    if isinstance(groups, DenseGroups):
        result, found = products(slots, weight, bias, dtype)
        return Slots.stored(groups, result), found
    weights, gain = torch.from_numpy(groups.weights).to(weight.dtype)[:, None], weight.T
    centre = (rows * weights).sum(0) / slots.size
    centred = rows - centre
    variance = (centred.T @ (centred * weights) @ gain * gain).sum(0) / slots.size
    found = Moments(centre @ gain + bias, variance, slots.size)
    return slots._replace(gain=gain, offsets=bias[None]), found


def extreme_rows(
    slots: Slots, signs: Tensor, factors: Tensor | None = None
) -> tuple[Tensor, Moments]:
    """`(b, m, c)`: each group's largest `rows * factors`, or least where `signs` `(c,)` is -1."""
    return _apply(slots, factors=factors, signs=signs)


def products(
    slots: Slots, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None
) -> tuple[Tensor, Moments]:
    """`(r, d)`: `rows @ weight.T + bias`, in `dtype`."""
    return _apply(slots, weight=weight, bias=bias, dtype=dtype)


def extreme_products(
    slots: Slots, signs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None
) -> tuple[Tensor, Moments]:
    """`(b, m, d)`: as `extreme_rows`, for the `products`."""
    result, found = _apply(slots, weight=weight, signs=signs, dtype=dtype)
    if bias is None:
        return result, found
    return result + bias, Moments(found.mean + bias, found.variance, found.rows)


def is_dense(tensor: Tensor) -> bool:
    """Whether no shape may depend on the data, as in a CUDA graph."""
    return tensor.is_cuda


def _apply(
    slots: Slots,
    *,
    factors: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    signs: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Moments]:
    groups, values, places, gain, offsets, rectified = slots
    dtype, operands = dtype or gain.dtype, (factors, weight, bias)
    if isinstance(groups, DenseGroups):
        settings = places, groups.counts, signs, groups.shape[2], rectified, dtype
        result, mean, variance = DensePass.apply(values, gain, offsets, *operands, *settings)
    else:
        places = torch.arange(len(values)) if places is None else places.long()
        layout = Layout(groups, places.numpy(), rectified, signs, dtype)
        offsets = offsets.expand(groups.shape[0] * groups.shape[1], -1)
        result, mean, variance = ChunkedPass.apply(layout, values, gain, offsets, *operands)
    result = result if signs is None else result.unflatten(0, groups.shape[:2])
    return result, Moments(mean, variance, slots.size)
