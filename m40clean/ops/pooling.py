"""A norm, a leaky ReLU and two poolings in one walk over the points, with gradients, on a CPU."""

from typing import Any

import torch
from torch import Tensor

from m40clean.ops.jit import Array, kernel
from m40clean.ops.lanes import LANES, load, spread, store, where_greater
from m40clean.ops.slot_rows import arrays, zeros
from m40clean.ops.threads import each_cloud


def max_and_mean(rows: Tensor, gain: Tensor, shift: Tensor, slope: float) -> Tensor:
    """`(b, 2, c)`: of `leaky_relu(rows * gain + shift, slope)`, over the `n` of `(b, n, c)` rows.

    The rows have the type of `gain` and `shift` `(c,)`, or are bfloat16.
    """
    return _Pooling.apply(rows.contiguous(), torch.stack([gain, shift]), slope)


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, norm: Tensor, slope: float) -> Tensor:
        (batch, _, width), (factors,) = rows.shape, arrays(norm)
        pooled, winners = (zeros(norm.dtype, batch, count, width) for count in (2, 1))
        each_cloud(lambda *parts: _pool(factors, slope, *parts), *arrays(rows, pooled, winners))
        ctx.slope = slope
        ctx.save_for_backward(rows, norm, winners)
        return pooled

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_pooled: Tensor) -> tuple[Tensor | None, ...]:
        rows, norm, winners = ctx.saved_tensors
        d_rows, d_norms = zeros(rows.dtype, *rows.shape), zeros(norm.dtype, *d_pooled.shape)
        factors, *batches = arrays(norm, rows, winners, d_pooled.contiguous(), d_rows, d_norms)
        each_cloud(lambda *parts: _unpool(factors, ctx.slope, *parts), *batches)
        return d_rows, d_norms.sum(0), None


@kernel
def _pool(norm: Array, slope: float, rows: Array, pooled: Array, winners: Array) -> None:
    """Fill `pooled` `(2, c)` from 0, and `winners` `(1, c)` with each maximum's first row."""
    zero, leak, share = spread(0, norm), spread(slope, norm), spread(1 / len(rows), norm)
    for r in range(len(rows)):
        for c in range(0, rows.shape[1], LANES):
            normed = load(rows, r, c) * load(norm, 0, c) + load(norm, 1, c)
            value = where_greater(normed, zero, normed, normed * leak)
            best = load(pooled, 0, c) if r else value
            store(winners, 0, c, where_greater(value, best, spread(r, norm), load(winners, 0, c)))
            store(pooled, 0, c, where_greater(value, best, value, best))
            store(pooled, 1, c, load(pooled, 1, c) + value * share)


@kernel
def _unpool(
    norm: Array,
    slope: float,
    rows: Array,
    winners: Array,
    d_pooled: Array,
    d_rows: Array,
    d_norm: Array,
) -> None:
    zero, one = spread(0, norm), spread(1, norm)
    leak, share = spread(slope, norm), spread(1 / len(rows), norm)
    for r in range(len(rows)):
        for c in range(0, rows.shape[1], LANES):
            row, gain = load(rows, r, c), load(norm, 0, c)
            ahead, term = load(winners, 0, c) - spread(r, norm), load(d_pooled, 1, c) * share
            term = where_greater(one, ahead * ahead, term + load(d_pooled, 0, c), term)
            passed = where_greater(row * gain + load(norm, 1, c), zero, term, term * leak)
            store(d_rows, r, c, passed * gain)
            store(d_norm, 0, c, load(d_norm, 0, c) + passed * row)
            store(d_norm, 1, c, load(d_norm, 1, c) + passed)
