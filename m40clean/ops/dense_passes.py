"""The passes of `slots` on a GPU, where no shape may depend on the data.

Every slot has a row, though the kernels do not read those of padding. Rows are stored only for
the matrix library to multiply.
"""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from m40clean.ops.dense_operators import Source, Upstream, make_rows, pull_back_rows, reduce_rows

# A matrix library works in tiles of about this side, and so many of them keep a large GPU busy.
_TILE_SIDE, _TILES = 128, 256


class DenseGroups(NamedTuple):
    """A row for each of `(b, m, s)` slots. A group's first row also stands for its padding."""

    shape: torch.Size
    counts: Tensor | None = None
    """`(b * m,)`: how many slots come before the padding, if there is any."""

    @classmethod
    def of(cls, indices: Tensor) -> Self:
        """For `(b, m, s)` indices of points."""
        numbers = torch.arange(1, indices.shape[2] + 1, dtype=torch.int32, device=indices.device)
        counts = torch.where(indices != indices[..., :1], numbers, 1).amax(2)
        return cls(indices.shape, counts.flatten())

    def rows_of(self, slots: Tensor) -> Tensor:
        return slots.flatten(0, 2)


class DensePass(torch.autograd.Function):
    """The result, mean and variance of rows; of rows times `factors`; or of their products."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        gain: Tensor,
        offsets: Tensor,
        factors: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        places: Tensor | None,
        counts: Tensor | None,
        signs: Tensor | None,
        slots: int,
        rectified: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor]:
        source = Source(values, slots, counts, places, gain, offsets, rectified)
        rows = rounded = products = None
        if weight is not None:
            rows = make_rows(*source, dtype)
            rounded = functional.pad(weight, (0, rows.shape[1] - weight.shape[1])).to(dtype)
            products = functional.linear(rows, rounded, None if bias is None else bias.to(dtype))
            source = Source(products, slots, counts)
        pivot, sums, extremes, winners = reduce_rows(*source, factors, signs)
        shift, square = sums.sum(0) / len(values if places is None else places)
        mean, variance = pivot + shift, (square - shift.square()).clamp_min(0)
        kept = rows, rounded, products, mean, winners
        ctx.save_for_backward(values, places, counts, gain, offsets, factors, *kept)
        ctx.settings = slots, rectified, signs is not None, bias is not None
        return products if products is not None and signs is None else extremes, mean, variance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        values, places, counts, gain, offsets, factors, *kept = ctx.saved_tensors
        (rows, rounded, products, mean, winners), (d_result, d_mean, d_variance) = kept, gradients
        slots, rectified, reduced, biased = ctx.settings
        if reduced:
            upstream = Upstream(None, mean, d_mean, d_variance, winners, d_result)
        else:
            upstream = Upstream(None if rows is None else d_result, mean, d_mean, d_variance)
        d_weight = d_bias = None
        if rows is not None:
            stored = Source(products, slots, counts)
            d_products, _, _, shares = pull_back_rows(*stored, None, *upstream)
            d_weight = _summed_outer(d_products, rows, gain.dtype)[:, : values.shape[1]]
            d_bias = shares.sum(0) if biased else None
            if not any(ctx.needs_input_grad[:3]):
                return None, None, None, None, d_weight, d_bias, *[None] * 6
            upstream = Upstream(d_products @ rounded)
        source = Source(values, slots, counts, places, gain, offsets, rectified)
        d_values, d_factors, d_gain, d_offsets = pull_back_rows(*source, factors, *upstream)
        d_source = d_values, d_gain.sum(0), d_offsets.sum_to_size(offsets.shape)
        return *d_source, None if factors is None else d_factors, d_weight, d_bias, *[None] * 6


def _summed_outer(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left.T @ right`, in enough parts to keep a GPU busy though the result is small."""
    tiles = -(-left.shape[1] // _TILE_SIDE) * -(-right.shape[1] // _TILE_SIDE)
    parts = math.gcd(len(left), max(_TILES >> (tiles - 1).bit_length(), 1))
    return (left.unflatten(0, (parts, -1)).mT @ right.unflatten(0, (parts, -1))).sum(0, dtype=dtype)
