"""The passes of `slots` on a CPU: a thread per share of the clouds, in chunks.

A chunk of rows is made, multiplied and reduced at once, and made again for the gradient.
A pass maps `r` rows in `g` groups from `c` channels to outputs of `d`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from m40clean.ops import cpu_slots
from m40clean.ops.jit import Array
from m40clean.ops.slot_groups import Chunk
from m40clean.ops.slot_rows import Gathered, Layout, Projected, Source, arrays, zeros
from m40clean.ops.threads import shared_out

_CHUNK_VALUES = 1 << 19
# Fewer rows than this do not pay for a product's packing of its weights.
_LEAST_ROWS = 2048


class Upstream(NamedTuple):
    """A slot's output has the gradient `output * slope + constant`, plus its part of `d_result`."""

    kept: Tensor
    """The winning rows, or else the result itself."""
    d_result: Tensor
    slope: Tensor
    constant: Tensor

    def winners(self, chunk: Chunk) -> list[Array]:
        return [chunk.starts, *arrays(self.d_result[chunk.groups], self.kept[chunk.groups])]


class Pass:
    """What all kinds share: walking over the rows, and reducing the outputs."""

    def __init__(self, layout: Layout, source: Source) -> None:
        self.layout, self.source, self.dtype = layout, source, source.gain.dtype
        self.slots = math.prod(layout.groups.shape)
        self.channels = self.width = source.offsets.shape[1]

    def outputs(self, chunk: Chunk) -> Tensor:
        raise NotImplementedError

    def pull_back(
        self, chunks: Iterator[Chunk], upstream: Upstream, d_gain: Tensor
    ) -> list[Tensor]:
        """Give the source its rows' gradients; return these chunks' terms of any others."""
        raise NotImplementedError

    def new_result(self) -> Tensor:
        return zeros(self.dtype, len(self.source.offsets), self.width)

    def reduce(self, chunk: Chunk, sums: list[Array], result: Tensor, kept: Tensor) -> None:
        outputs = self.outputs(chunk)
        cpu_slots.add_powers(chunk.weights, *arrays(outputs), *sums)
        self.store(chunk, outputs, result, kept)

    def store(self, chunk: Chunk, outputs: Tensor, result: Tensor, kept: Tensor) -> None:
        if (signs := self.layout.signs) is not None:
            picked = result[chunk.groups], kept[chunk.groups]
            cpu_slots.pick_winners(chunk.starts, *arrays(outputs, signs, *picked))

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The result, what `backward` needs of it, and the outputs' mean and variance."""
        result = self.new_result()
        kept = result if self.layout.signs is None else zeros(self.dtype, *result.shape)

        def reduce(chunks: Iterator[Chunk]) -> Tensor:
            totals, room = zeros(torch.float64, 2, self.width), zeros(self.dtype, 3, self.width)
            for chunk in chunks:
                self.reduce(chunk, arrays(room, totals), result, kept)
            return totals

        mean, square = torch.stack(self._shared_out(reduce)).sum(0) / self.slots
        variance = (square - mean.square()).clamp_min(0)
        return result, kept, mean.to(self.dtype), variance.to(self.dtype)

    def backward(self, kept: Tensor, mean: Tensor, gradients: list[Tensor]) -> list[Tensor]:
        """From those of the result, mean and variance: the source's gradients, then the others."""
        d_result, d_mean, d_variance = gradients
        slope = 2 * d_variance / self.slots
        upstream = Upstream(kept, d_result, slope, d_mean / self.slots - slope * mean)

        def terms(chunks: Iterator[Chunk]) -> list[Tensor]:
            d_gain = torch.zeros_like(self.source.gain)
            return [d_gain, *self.pull_back(chunks, upstream, d_gain)]

        shares = zip(*self._shared_out(terms), strict=True)
        d_gain, *others = (torch.stack(share).sum(0) for share in shares)
        return [self.source.d_values, d_gain, self.source.d_offsets, *others]

    def _shared_out[Result](self, job: Callable[[Iterator[Chunk]], Result]) -> list[Result]:
        return shared_out(lambda clouds: job(self._chunks(clouds)), self.layout.groups.shape[0])

    def _chunks(self, clouds: range) -> Iterator[Chunk]:
        groups, widths = self.layout.groups, (self.channels, self.width)
        most = max(_CHUNK_VALUES // max(widths), _LEAST_ROWS, groups.shape[2])
        rows, spare = (zeros(self.layout.dtype, most, width) for width in widths)
        for run in groups.runs(clouds, most):
            chunk = Chunk(groups, run, rows, spare)
            self.source.make(chunk)
            yield chunk


class Rows(Pass):
    """The outputs are the rows themselves."""

    def outputs(self, chunk: Chunk) -> Tensor:
        return chunk.rows

    def pull_back(
        self, chunks: Iterator[Chunk], upstream: Upstream, d_gain: Tensor
    ) -> list[Tensor]:
        for chunk in chunks:
            terms = self.outputs(chunk), upstream.slope, upstream.constant, chunk.spare
            cpu_slots.moment_terms(chunk.weights, *arrays(*terms))
            if self.layout.signs is not None:
                cpu_slots.reward_winners(*upstream.winners(chunk), *arrays(chunk.spare))
            self.source.unmake(d_gain, chunk, self.rows_gradient(chunk, chunk.spare))
        return []

    def rows_gradient(self, chunk: Chunk, d_outputs: Tensor) -> Tensor:
        return d_outputs


class GatheredRows(Pass):
    """As `Rows`, which are never written: a kernel reads their values, and reduces them at once."""

    def reduce(self, chunk: Chunk, sums: list[Array], result: Tensor, kept: Tensor) -> None:
        signs = self.layout.signs
        picked = [] if signs is None else arrays(signs, result[chunk.groups], kept[chunk.groups])
        cpu_slots.reduce_gathered(*self._rows(chunk), *sums, *picked)

    def pull_back(
        self, chunks: Iterator[Chunk], upstream: Upstream, d_gain: Tensor
    ) -> list[Tensor]:
        given = arrays(upstream.slope, upstream.constant, self.source.d_values, d_gain)
        for chunk in chunks:
            picked = [] if self.layout.signs is None else upstream.winners(chunk)[1:]
            d_offsets = arrays(self.source.d_offsets[chunk.groups])
            cpu_slots.unreduce_gathered(*self._rows(chunk), *given, *d_offsets, *picked)
        return []

    def _rows(self, chunk: Chunk) -> list[Any]:
        source = self.source
        tensors = arrays(source.values, source.gain, source.offsets[chunk.groups])
        return [source.floor, chunk.starts, source.places[chunk.span], chunk.weights, *tensors]

    def _chunks(self, clouds: range) -> Iterator[Chunk]:
        groups, no_room = self.layout.groups, torch.empty(0)
        for run in groups.runs(clouds, max(4 * _LEAST_ROWS, groups.shape[2])):
            yield Chunk(groups, run, no_room, no_room)


class ScaledRows(Rows):
    """The outputs are the rows times `factors` `(r, c)`."""

    def __init__(self, layout: Layout, source: Source, factors: Tensor) -> None:
        super().__init__(layout, source)
        self.factors = factors

    def outputs(self, chunk: Chunk) -> Tensor:
        cpu_slots.multiply(*arrays(chunk.rows, self.factors[chunk.span], chunk.spare))
        return chunk.spare

    def backward(self, kept: Tensor, mean: Tensor, gradients: list[Tensor]) -> list[Tensor]:
        self.d_factors = zeros(self.factors.dtype, *self.factors.shape)
        return [*super().backward(kept, mean, gradients), self.d_factors]

    def rows_gradient(self, chunk: Chunk, d_outputs: Tensor) -> Tensor:
        cpu_slots.multiply(*arrays(d_outputs, chunk.rows, self.d_factors[chunk.span]))
        cpu_slots.multiply(*arrays(d_outputs, self.factors[chunk.span], d_outputs))
        return d_outputs


class _Multiplied(Pass):
    """The outputs are `rows @ weight.T`."""

    def __init__(self, layout: Layout, source: Source, weight: Tensor) -> None:
        super().__init__(layout, source)
        self.weight, self.rounded, self.width = weight, weight.to(layout.dtype), len(weight)

    @cached_property
    def columns(self) -> Tensor:
        return self.rounded.T.contiguous()


class Products(_Multiplied):
    """The outputs, with a `bias`, are also the result `(r, d)`."""

    def __init__(self, layout: Layout, source: Source, weight: Tensor, bias: Tensor) -> None:
        super().__init__(layout, source, weight)
        self.bias = bias.to(layout.dtype)

    def new_result(self) -> Tensor:
        return zeros(self.layout.dtype, len(self.layout.places), self.width)

    def outputs(self, chunk: Chunk) -> Tensor:
        return torch.addmm(self.bias, chunk.rows, self.columns, out=chunk.spare)

    def store(self, chunk: Chunk, outputs: Tensor, result: Tensor, kept: Tensor) -> None:
        result[chunk.span] = outputs[: len(chunk.weights)]

    def pull_back(
        self, chunks: Iterator[Chunk], upstream: Upstream, d_gain: Tensor
    ) -> list[Tensor]:
        d_columns, d_bias = zeros(self.dtype, *self.weight.T.shape), zeros(self.dtype, self.width)
        for chunk in chunks:
            terms = upstream.kept[chunk.span], upstream.slope, upstream.constant, chunk.spare
            d_result = upstream.d_result[chunk.span]
            cpu_slots.moment_terms(chunk.weights, *arrays(*terms, d_result, d_bias))
            d_columns += chunk.rows.T @ chunk.spare
            self.source.unmake(d_gain, chunk, chunk.spare @ self.rounded)
        return [d_columns.T, d_bias]


class ExtremeProducts(_Multiplied):
    """Only winners have a gradient of their own, so the outputs need not be made again.

    The rest of it is linear in the rows, and takes products `c` wide in place of `d`.
    """

    def outputs(self, chunk: Chunk) -> Tensor:
        return torch.mm(chunk.rows, self.columns, out=chunk.spare)

    def pull_back(
        self, chunks: Iterator[Chunk], upstream: Upstream, d_gain: Tensor
    ) -> list[Tensor]:
        weight = self.weight
        sloped = weight * upstream.slope[:, None]
        square, shift = (weight.T @ sloped).to(self.layout.dtype), upstream.constant @ weight
        gram, total = weight.new_zeros(square.shape), torch.zeros_like(shift)
        d_weight, ones = torch.zeros_like(weight), torch.ones_like(shift)
        for chunk in chunks:
            weighed, d_rows = torch.empty_like(chunk.rows), weight.new_empty(chunk.rows.shape)
            weighed[len(chunk.weights) :].zero_()
            cpu_slots.weigh_rows(chunk.weights, *arrays(chunk.rows, weighed, total))
            gram += chunk.rows.T @ weighed
            linear = torch.mm(chunk.rows, square, out=weighed)
            cpu_slots.moment_terms(chunk.weights, *arrays(linear, ones, shift, d_rows))
            factors = arrays(chunk.rows, self.rounded, d_rows, d_weight)
            cpu_slots.reward_factors(*upstream.winners(chunk), *factors)
            self.source.unmake(d_gain, chunk, d_rows)
        return [d_weight.addmm_(sloped, gram).addr_(upstream.constant, total)]


class ChunkedPass(torch.autograd.Function):
    """Takes a layout, then values, gain and offsets, then factors, weight and bias or None."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        result, kept, mean, variance = _pass(layout, _plain(inputs)).forward()
        ctx.layout = layout
        ctx.save_for_backward(*inputs, kept, mean)
        return result, mean, variance

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, kept, mean = _plain(ctx.saved_tensors)
        again = _pass(ctx.layout, inputs)
        again.source.start_gradients(of_values=ctx.needs_input_grad[1])
        found = iter(again.backward(kept, mean, _plain(gradients)))
        return None, *(None if given is None else next(found) for given in inputs)


def _pass(layout: Layout, inputs: list[Any]) -> Pass:
    values, gain, offsets, factors, weight, bias = inputs
    source = (Gathered if gain.dim() == 1 else Projected)(layout, values, gain, offsets)
    if factors is not None:
        return ScaledRows(layout, source, factors)
    if weight is None:
        return (GatheredRows if isinstance(source, Gathered) else Rows)(layout, source)
    if layout.signs is not None:
        return ExtremeProducts(layout, source, weight)
    return Products(layout, source, weight, weight.new_zeros(len(weight)) if bias is None else bias)


def _plain(tensors: Iterable[Tensor | None]) -> list[Any]:
    # Autograd's switch is a thread's own, so what goes to other threads must be detached.
    return [None if tensor is None else tensor.detach().contiguous() for tensor in tensors]
