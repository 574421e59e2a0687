"""The kernels of `cuda_slots` as operators, which `torch.compile` calls without looking inside.

There are `r` rows of `c` channels: one for each of `s` slots in `g` groups. An operator takes the
fields of a `Source`, and then its own arguments. A result that was not asked for is empty.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from m40clean.ops.points import rounded_up

_LIBRARY = torch.library.Library("m40clean", "FRAGMENT")
# A program takes `_TILE` values at a time: up to `_CHANNELS` channels, of neighbouring slots that
# span `_SPAN` values or more, and of as many groups as then fit.
_TILE, _CHANNELS, _SPAN, _UNROLL = 1024, 64, 256, 4
# So many programs keep a large GPU busy.
_PROGRAMS = 1024
ALIGNMENT = 16
"""Rows of other widths cannot be read as vectors, and multiply slowly."""


class Source(NamedTuple):
    """The rows `values[places] * gain + offsets`, as in `Slots`. None leaves its step out."""

    values: Tensor
    slots: int
    counts: Tensor | None
    """`(g,)`: how many of a group's slots come before its padding."""
    places: Tensor | None = None
    gain: Tensor | None = None
    offsets: Tensor | None = None
    rectified: bool = False


class Upstream(NamedTuple):
    """The gradients of the rows, of their moments and of their extremes, with what those were."""

    d_rows: Tensor | None
    mean: Tensor | None = None
    d_mean: Tensor | None = None
    d_variance: Tensor | None = None
    winners: Tensor | None = None
    d_extremes: Tensor | None = None


class _Launch:
    """How the rows of a source are shared out among a kernel's programs."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.rows = len(source.values if source.places is None else source.places)
        self.groups, self.channels = self.rows // source.slots, source.values.shape[1]
        self.by_group = source.offsets is not None and len(source.offsets) > 1
        self.exact = torch.promote_types(source.values.dtype, torch.float32)
        self.channel_block = min(max(1 << (self.channels - 1).bit_length(), ALIGNMENT), _CHANNELS)
        # Several slots at a time make longer reads, and more programs where groups are few.
        span = max(_SPAN, _PROGRAMS * _TILE * self.channel_block // (self.groups * self.channels))
        most = min(min(span, _TILE) // self.channel_block, max(source.slots // _UNROLL, 1))
        self.slot_block = 1 << (most.bit_length() - 1)
        self.group_block = _TILE // (self.slot_block * self.channel_block)
        self.shares = -(-self.groups // self.group_block)

    def new(self, *leading: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.source.values.new_empty(*leading, self.channels, dtype=dtype or self.exact)

    def run(self, name: str, *tensors: Tensor | None, stride: int = 0) -> None:
        # Triton comes with the CUDA builds of torch only.
        kernels = import_module("m40clean.ops.cuda_slots")
        values, slots, counts, places, gain, offsets, rectified = self.source
        given = values, places, counts, gain, offsets, *tensors
        getattr(kernels, name)[(self.shares * -(-self.channels // self.channel_block),)](
            *(None if t is None or not t.numel() else t.contiguous() for t in given),
            self.groups,
            self.channels,
            stride,
            slots=slots,
            rectified=rectified,
            by_group=self.by_group,
            exact=kernels.tl.float64 if self.exact == torch.float64 else kernels.tl.float32,
            group_block=self.group_block,
            slot_block=self.slot_block,
            channel_block=self.channel_block,
            unroll=_UNROLL,
        )


class _DryLaunch(_Launch):
    """Shows the compiler the shapes of an operator's results."""

    def run(self, name: str, *tensors: Tensor | None, stride: int = 0) -> None:
        pass


def _operator(arguments: str, results: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    source = (
        "Tensor values, int slots, Tensor? counts, Tensor? places, Tensor? gain, Tensor? offsets, "
        "bool rectified"
    )
    returned, fields = ", ".join(["Tensor"] * results), len(Source._fields)

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def by(kind: type[_Launch]) -> Callable[..., Any]:
            return lambda *given: function(kind(Source(*given[:fields])), *given[fields:])

        name = _LIBRARY.define(f"{function.__name__}({source}, {arguments}) -> ({returned})")
        _LIBRARY.impl(name, by(_Launch), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, by(_DryLaunch), "Meta")
        return getattr(torch.ops.m40clean, name).default

    return register


@_operator("ScalarType dtype", 1)
def make_rows(launch: _Launch, dtype: torch.dtype) -> Tensor:
    """The rows, filled up with zeros to an aligned width."""
    stride = rounded_up(launch.channels, ALIGNMENT)
    rows = launch.source.values.new_empty(launch.rows, stride, dtype=dtype)
    launch.run("forward", None, None, rows, *[None] * 4, stride=stride)
    return rows


@_operator("Tensor? factors, Tensor? signs", 4)
def reduce_rows(
    launch: _Launch, factors: Tensor | None, signs: Tensor | None
) -> tuple[Tensor, ...]:
    """A pivot `(c,)`, partial sums of two powers around it, `(g, c)` extremes and their slots."""
    groups = 0 if signs is None else launch.groups
    found = launch.new(), launch.new(launch.shares, 2), launch.new(groups)
    winners = launch.new(groups, dtype=torch.int32)
    launch.run("forward", factors, signs, None, *found, winners)
    return *found, winners


@_operator(", ".join(f"Tensor? {name}" for name in ("factors", *Upstream._fields)), 4)
def pull_back_rows(
    launch: _Launch, factors: Tensor | None, d_rows: Tensor | None, *upstream: Tensor | None
) -> tuple[Tensor, ...]:
    """The gradients of values and factors, and partial sums of those of gain and offsets."""
    values, places = launch.source.values, launch.source.places
    found = (
        values.new_empty(values.shape) if places is None else values.new_zeros(values.shape),
        launch.new(0) if factors is None else factors.new_empty(factors.shape),
        launch.new(launch.shares),
        launch.new(launch.groups if launch.by_group else launch.shares),
    )
    stride = 0 if d_rows is None else d_rows.shape[1]
    launch.run("backward", factors, d_rows, *upstream, *found, stride=stride)
    return found
