"""Convolutions, norms and ReLUs over the tiles of a `Tiling`, with gradients, on a CPU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from m40clean.ops import cpu_tiles
from m40clean.ops.cpu_winograd import FILTER_TERMS
from m40clean.ops.jit import Array
from m40clean.ops.slot_rows import arrays, empty, zeros
from m40clean.ops.slots import Moments
from m40clean.ops.tiling import Tiling


class Filters(NamedTuple):
    """A convolution without bias, padded by half its odd size, with a stride of 1 or 2."""

    terms: Tensor
    """As `cpu_tiles` takes them."""
    size: int
    stride: int

    @classmethod
    def of(cls, weight: Tensor, stride: int) -> "Filters":
        """For `(d, c, size, size)` weights."""
        outputs, inputs, size, _ = weight.shape
        terms = weight.permute(2, 3, 1, 0).reshape(1, -1, outputs).contiguous()
        # With one channel, mapping the inputs costs more than it saves.
        if (size, stride) == (3, 1) and inputs > 1:
            terms = torch.from_numpy(FILTER_TERMS).to(weight.dtype) @ terms.view(9, -1)
            terms = terms.view(-1, inputs, outputs)
        return cls(terms, size, stride)


class Tiles(NamedTuple):
    """Stands for a layer's images."""

    tiling: Tiling
    rows: Tensor
    """`(r, c)`. If they are bfloat16, the arithmetic is still float32."""

    def convolved(
        self, filters: Filters, dtype: torch.dtype | None = None, measured: bool = True
    ) -> tuple["Tiles", Moments]:
        """The outputs as `dtype`, and if `measured` their moments, which a gradient needs."""
        given, tiling = self.tiling, self.tiling.halved if filters.stride > 1 else self.tiling
        sources = tiling.windows(given, filters.size) if len(filters.terms) == 1 else tiling.patches
        plan = _Plan(given, tiling, sources, dtype or self.rows.dtype, measured)
        rows, mean, variance = _Convolution.apply(plan, self.rows, filters.terms)
        return Tiles(tiling, rows), Moments(mean, variance, tiling.pixels)

    def normed(self, norm: Tensor, shortcut: "Tiles | None", rectified: bool) -> "Tiles":
        """`rows * norm[0] + norm[1] + shortcut`, then a ReLU if `rectified`."""
        added = self.rows[:0].detach() if shortcut is None else shortcut.rows
        floor = 0.0 if rectified else torch.finfo(norm.dtype).min
        return Tiles(self.tiling, _Norm.apply(self.tiling, floor, norm, self.rows, added))


class _Plan(NamedTuple):
    given: Tiling
    tiling: Tiling
    sources: Array
    dtype: torch.dtype
    measured: bool


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, rows: Tensor, filters: Tensor) -> tuple[Tensor, ...]:
        _, tiling, sources, dtype, measured = ctx.plan = plan
        outputs = empty(dtype, len(tiling.weights), filters.shape[2])
        inputs, terms, found = arrays(rows, filters, outputs)

        def totals(objects: range) -> Array:
            span, sums = tiling.rows(objects), np.zeros((2, found.shape[1]))
            own = found[span], tiling.weights[span if measured else slice(0)], sums
            cpu_tiles.convolve(sources[tiling.tiles(objects)], inputs, terms, *own)
            return sums

        mean, square = np.sum(tiling.shared_out(totals), 0) / tiling.pixels
        moments = torch.from_numpy(np.stack([mean, (square - mean**2).clip(0)])).to(filters.dtype)
        ctx.save_for_backward(rows, filters, outputs, moments[0])
        return outputs, *moments

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, filters, outputs, mean), (given, tiling, sources, *_) = ctx.saved_tensors, ctx.plan
        (d_outputs, d_mean, d_variance), wanted = gradients, ctx.needs_input_grad[1]
        slope = 2 * d_variance / tiling.pixels
        moments = torch.stack([slope, d_mean / tiling.pixels - slope * mean])
        d_rows = empty(rows.dtype, len(rows) * wanted, rows.shape[1])
        inputs, transposed = arrays(rows, filters.mT.contiguous())
        found, upstream, terms, d_given = arrays(outputs, d_outputs.contiguous(), moments, d_rows)

        def d_filters(objects: range) -> Tensor:
            span, sums = tiling.rows(objects), zeros(filters.dtype, *filters.shape)
            d_given[given.rows(objects)] = 0
            own = found[span], tiling.weights[span], terms, upstream[span], d_given, sums.numpy()
            cpu_tiles.unconvolve(sources[tiling.tiles(objects)], inputs, transposed, *own)
            return sums

        total = torch.stack(tiling.shared_out(d_filters)).sum(0)
        return None, d_rows if wanted else None, total


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tiling: Tiling, floor: float, norm: Tensor, rows: Tensor, shortcut: Tensor
    ) -> Tensor:
        result = empty(rows.dtype, *rows.shape)
        _each_share(cpu_tiles.activate, tiling, norm, floor, rows, shortcut, result)
        ctx.tiling, ctx.floor = tiling, floor
        ctx.save_for_backward(norm, rows, result)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        (norm, rows, result), wanted = ctx.saved_tensors, ctx.needs_input_grad[4]
        d_rows = empty(rows.dtype, *rows.shape)
        d_shortcut = empty(rows.dtype, len(rows) * wanted, rows.shape[1])
        matrices = rows, result, d_result.contiguous(), d_rows, d_shortcut
        shares = _each_share(cpu_tiles.deactivate, ctx.tiling, norm, ctx.floor, *matrices)
        d_norm = torch.from_numpy(np.sum(shares, 0))
        return None, None, d_norm, d_rows, d_shortcut if wanted else None


def _each_share(
    kernel: Any, tiling: Tiling, norm: Tensor, floor: float, *rows: Tensor
) -> list[Any]:
    factors, *matrices = arrays(norm, *rows)

    def run(objects: range) -> Any:
        return kernel(factors, floor, *(matrix[tiling.rows(objects)] for matrix in matrices))

    return tiling.shared_out(run)
