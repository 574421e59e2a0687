"""DGCNN (Wang et al., 2019)."""

import torch
from torch import Tensor, nn

from m40clean.models.layers import (
    Head,
    Layers,
    Linear,
    Network,
    SplitLayers,
    gather,
    largest,
    widened,
)
from m40clean.ops.points import gathered_max, nearest_graph
from m40clean.ops.pooling import max_and_mean
from m40clean.ops.slots import Slots, extreme_rows, products

_NEIGHBOURS = 20
_SLOPE = 0.2


class _Edge(SplitLayers):
    """A layer on `[f_j - f_i, f_i]`, taken as one map of `f_j` plus another of `f_i`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(2 * inputs, outputs, slope=_SLOPE)

    def forward(self, features: Tensor) -> Tensor:
        graph = nearest_graph(features, min(_NEIGHBOURS, features.shape[1]))
        values, own = (widened(self.mapped(features, weight)) for weight in self.parts())
        if self.folded:
            best = gathered_max(values, graph).add_(own).add_(self.linear(1).bias)
        elif self.streams:
            norm = self.norm(1)
            best = norm.of_extremes(*extreme_rows(Slots.gathered(values, graph, own), norm.signs()))
        else:
            best = largest(self.norm(1)(self.cast(gather(values, graph) + own[:, :, None])))
        return self.activate(1, best)

    def split_first(self) -> list[Tensor]:
        neighbour, centre = self.linear(1).weight.chunk(2, dim=1)
        parts = [neighbour, centre - neighbour]
        # Positions stay in float32: an offset is the difference of two much larger terms.
        return parts if neighbour.shape[1] == 3 else [self.cast(part) for part in parts]


class _Joint(Layers):
    """One layer on `(b, n, c)` points, then each channel's maximum and each one's mean."""

    def forward(self, x: Tensor) -> Tensor:
        # On a GPU, the compiler joins the plain steps.
        if self.streams and (slots := Slots.full(x[:, None])).is_chunked:
            rows, found = products(slots, self.linear(1).weight, None, self.precision)
            gain, shift = self.norm(1).gain_and_shift(found)
            return max_and_mean(rows.unflatten(0, x.shape[:2]), gain, shift, _SLOPE).flatten(1)
        if self.folded and x.is_cpu:
            # A cloud at a time, whose products stay in the cache.
            weight, bias = self.linear(1).weight, widened(self.linear(1).bias)
            each = (self.mapped(cloud, weight) for cloud in x.split(1))
            pooled = [max_and_mean(rows, torch.ones_like(bias), bias, _SLOPE) for rows in each]
            return torch.cat(pooled).flatten(1)
        x = self.layer(1, x)
        return widened(torch.cat([largest(x), x.mean(1)], -1))


class DGCNN(Network):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.edges = nn.ModuleList([_Edge(3, 64), _Edge(64, 64), _Edge(64, 128), _Edge(128, 256)])
        self.joint = _Joint(512, 1024, slope=_SLOPE)
        self.head = Head(2048, classes, _SLOPE)
        self.head.linear2 = Linear(512, 256)  # Unlike other heads, it has a bias here.

    def embed(self, points: Tensor) -> Tensor:
        features, levels = points, []
        for edge in self.edges:
            features = edge(features)
            levels.append(self.cast(features))
        return self.joint(torch.cat(levels, -1))
