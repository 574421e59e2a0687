"""RSCNN (Liu et al., 2019) at a single scale, with the relation that Goyal et al. measured."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from m40clean.models.layers import (
    Block,
    Head,
    Layers,
    Linear,
    Network,
    Norm,
    gather,
    largest,
    start_kaiming,
    two_levels,
    widened,
)
from m40clean.ops.dense_operators import ALIGNMENT
from m40clean.ops.points import ball_query, related_max
from m40clean.ops.slots import (
    AnyGroups,
    Moments,
    Slots,
    extreme_rows,
    groups_of,
    products,
    projected,
)

type Source = Tensor | Layers
"""The points' features, or the layer that makes some of each offset."""


class _Stage(Block):
    def __init__(self, radius: float, slots: int, hidden: int, width: int, outputs: int) -> None:
        super().__init__()
        self.radius, self.slots = radius, slots
        self.relation, self.weigh = Layers(10, hidden, bias=True), Linear(hidden, width)
        self.norm, self.lift = Norm(width), Layers(width, outputs, bias=True)

    def forward(self, points: Tensor, centres: Tensor, source: Source) -> Tensor:
        """`(b, m, c)`"""
        groups = ball_query(points, centres, self.radius, self.slots)
        way = self._folded if self.folded else self._streamed if self.streams else self._plain
        return self.lift(way(points, centres, groups, source).relu_())

    def _plain(self, points: Tensor, centres: Tensor, groups: Tensor, source: Source) -> Tensor:
        offsets, relations = _relations(points, centres, groups, self.cast)
        if isinstance(source, Layers):
            values = source(offsets)
        else:
            # Gradients of a gather are sums, which bfloat16 would round at every term.
            values = torch.cat([offsets, self.cast(gather(widened(source), groups))], -1)
        return largest(self.norm(self.weigh(self.relation(relations)) * values))

    def _streamed(self, points: Tensor, centres: Tensor, groups: Tensor, source: Source) -> Tensor:
        offsets, relations = _relations(points, centres, groups, widened)
        width = self.weigh.out_features
        if isinstance(source, Layers):
            values = _first_layer(source, groups_of(groups), offsets)
        else:
            joined, shifts = map(_aligned, _with_offsets(points, centres, source))
            values = Slots.gathered(joined, groups, -shifts)
        hidden = _first_layer(self.relation, values.groups, relations)
        weight, bias = _aligned(self.weigh.weight.T).T, _aligned(self.weigh.bias)
        factors = products(hidden, weight, bias, self.precision)[0]
        best, (mean, variance, rows) = extreme_rows(values, _aligned(self.norm.signs()), factors)
        found = Moments(mean[:width], variance[:width], rows)
        return self.norm.of_extremes(best[..., :width], found)

    def _folded(self, points: Tensor, centres: Tensor, groups: Tensor, source: Source) -> Tensor:
        if isinstance(source, Layers):
            weight, bias = _widened_first(source)
            values, shifts, floor = points @ weight + bias, centres @ weight, 0.0
        else:
            values, shifts = _with_offsets(points, centres, source)
            floor = torch.finfo(values.dtype).min
        weight, bias = _widened_first(self.relation)
        mix = torch.cat([weight[:1], weight[4:7] + weight[7:], weight[1:4], bias[None]])
        layers = mix, self.weigh.weight, widened(self.weigh.bias)
        # Once its sign is folded into `weigh`, the norm keeps the order, and can come later.
        return self.norm(related_max(points, centres, groups, layers, values, shifts, floor))

    def fold(self) -> None:
        assert self.norm.running_mean is not None
        signs = self.norm.signs()
        for tensor in (self.weigh.weight.T, self.weigh.bias, self.norm.weight):
            tensor.mul_(signs)
        self.norm.running_mean.mul_(signs)


def _relations(
    points: Tensor, centres: Tensor, groups: Tensor, cast: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Each slot's offset `(b, m, s, 3)` and relation `(b, m, s, 10)`."""
    offsets = gather(points, groups) - centres[:, :, None]
    lengths, offsets = cast(offsets.norm(dim=-1, keepdim=True)), cast(offsets)
    firsts = offsets[:, :, :1].expand_as(offsets)
    return offsets, torch.cat([lengths, firsts, offsets, offsets], -1)


def _with_offsets(points: Tensor, centres: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Values by point and shifts by centre, whose differences are `[offset, features]`."""
    values = torch.cat([points, widened(features)], -1)
    return values, functional.pad(centres, (0, features.shape[2]))


def _widened_first(layers: Layers) -> tuple[Tensor, Tensor]:
    """The first linear map's `(inputs, outputs)` matrix and its bias."""
    return widened(layers.linear(1).weight).T, widened(layers.linear(1).bias)


def _first_layer(layers: Layers, groups: AnyGroups, narrow: Tensor) -> Slots:
    linear, rows = layers.linear(1), groups.rows_of(narrow)
    return layers.normed(1, *projected(groups, rows, linear.weight, linear.bias, layers.precision))


def _aligned(x: Tensor) -> Tensor:
    return functional.pad(x, (0, -x.shape[-1] % ALIGNMENT))


class RSCNN(Network):
    cuda_batch = 256

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.offsets = Layers(3, 16, bias=True)
        self.stage1, self.stage2 = _Stage(0.23, 48, 64, 16, 128), _Stage(0.32, 64, 128, 131, 512)
        self.stage3 = Layers(515, 1024, bias=True)
        self.head = Head(1024, classes)
        start_kaiming(self.offsets, self.stage1, self.stage2, self.stage3)

    def embed(self, points: Tensor) -> Tensor:
        many, few = two_levels(points)
        features = self.stage2(many, few, self.stage1(points, many, self.offsets))
        return widened(self.stage3.pooled(torch.cat([self.cast(few), features], -1)))
