"""What the networks are made of. Channels come last: `(b, n, c)`, or `(b, m, slots, c)`.

Each network has one definition, in plain steps. A block may take a shorter way to the same result:
for inference after `Network.frozen` has folded its norms into the linear maps, and for training
after `Network.stream`.
"""

import copy
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from m40clean.ops.linear import linear
from m40clean.ops.points import farthest_points, grouped_max, product_max
from m40clean.ops.slots import Moments, Slots, extreme_products, moments, products


class Block(nn.Module):
    folded = False
    streaming = False
    precision: torch.dtype | None = None
    """The type to multiply in, where it is not that of the weights."""

    def fold(self) -> None:
        """Merge this block's own norms into its linear maps."""

    def cast(self, tensor: Tensor) -> Tensor:
        return tensor if self.precision is None else tensor.to(self.precision)

    def mapped(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, in the type of `weight`."""
        apply = linear if self.folded else functional.linear
        return apply(x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype))

    @property
    def streams(self) -> bool:
        return self.streaming and self.training


class Network(Block):
    """Maps `(b, n, 3)` float32 clouds, y up, in the unit sphere, to `(b, classes)` logits."""

    cuda_batch = 128
    """Objects per batch in inference on a GPU."""

    def embed(self, points: Tensor) -> Tensor:
        """`(b, width)` float32 features, before the head."""
        raise NotImplementedError

    def classify(self, embeddings: Tensor) -> Tensor:
        """`(b, classes)` float32 logits."""
        return widened(self.get_submodule("head")(embeddings))

    def forward(self, points: Tensor) -> Tensor:
        return self.classify(self.embed(points))

    def logits_and_penalty(self, points: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits, and what this network adds to any loss."""
        return self(points), 0.0

    def multiply_in(self, dtype: torch.dtype) -> Self:
        """Use `dtype` for products. Weights, positions and statistics keep their own type."""
        for block in self._blocks():
            block.precision = dtype
        return self

    def stream(self, on: bool = True) -> Self:
        """Train through `Slots`, which gives first derivatives only."""
        for block in self._blocks():
            block.streaming = on
        return self

    def frozen(self, dtype: torch.dtype = torch.float32) -> Self:
        """A faster copy for inference only."""
        network = copy.deepcopy(self).multiply_in(dtype).eval().requires_grad_(False)
        # A block comes before its parts, so it sees their weights before they are rounded.
        for block in network._blocks():
            block.fold()
            block.folded = True
        return network

    def _blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]


class Linear(nn.Linear, Block):
    def forward(self, x: Tensor) -> Tensor:
        return self.mapped(x, self.cast(self.weight), self.bias)

    def fold(self) -> None:
        self.to(self.precision)


class _Norm(nn.modules.batchnorm._BatchNorm):
    def gain_and_shift(self, of: Moments) -> tuple[Tensor, Tensor]:
        """What `forward` would apply in training on such rows, whose statistics it notes."""
        assert self.running_mean is not None and self.running_var is not None and self.momentum
        mean, variance, rows = of
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (rows / (rows - 1)), self.momentum)
        gain = self.weight * (variance + self.eps).rsqrt()
        return gain, self.bias - mean * gain


class ImageNorm(nn.BatchNorm2d, _Norm):
    """Batch norm of `(b, c, h, w)` images."""


class Norm(nn.BatchNorm1d, _Norm):
    """Batch norm of the last axis, over all others."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, x.shape[-1])).view(x.shape)

    def signs(self) -> Tensor:
        """-1 for each channel whose order this norm reverses, else 1."""
        return torch.where(self.weight < 0, -1, 1).to(self.weight.dtype)

    def of_extremes(self, extremes: Tensor, of: Moments) -> Tensor:
        """The normed maxima of rows, from their extremes in the direction of `signs`."""
        gain, shift = self.gain_and_shift(of)
        return torch.addcmul(shift, extremes, gain)


def absorb(layer: nn.Linear | nn.Conv2d, norm: nn.Module) -> nn.Module:
    """Make `layer` do the work of the `norm` behind it, and return what replaces the norm."""
    assert isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)
    assert norm.running_mean is not None and norm.running_var is not None
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    mean = norm.running_mean if layer.bias is None else norm.running_mean - layer.bias
    layer.weight.mul_(gain.view(-1, *[1] * (layer.weight.dim() - 1)))
    layer.bias = nn.Parameter(norm.bias - mean * gain, requires_grad=False)
    return nn.Identity()


class Layers(Block):
    """Linear map, norm and activation, from each width to the next: `linear1`, `norm1`, ..."""

    def __init__(
        self, *widths: int, bias: bool = False, slope: float = 0.0, activate_last: bool = True
    ) -> None:
        super().__init__()
        self.depth, self.slope, self.activate_last = len(widths) - 1, slope, activate_last
        for number, (inputs, outputs) in enumerate(pairwise(widths), start=1):
            self.add_module(f"linear{number}", Linear(inputs, outputs, bias))
            self.add_module(f"norm{number}", Norm(outputs))

    def linear(self, number: int) -> Linear:
        return getattr(self, f"linear{number}")

    def norm(self, number: int) -> Norm:
        return getattr(self, f"norm{number}")

    def activate(self, number: int, x: Tensor) -> Tensor:
        if number == self.depth and not self.activate_last:
            return x
        return functional.leaky_relu(x, self.slope, self.folded) if self.slope else x.relu_()

    def layer(self, number: int, x: Tensor) -> Tensor:
        return self.activate(number, self.norm(number)(self.linear(number)(x)))

    def forward(self, x: Tensor) -> Tensor:
        for number in range(1, self.depth + 1):
            x = self.layer(number, x)
        return x

    def pooled(self, x: Tensor, first: int = 1) -> Tensor:
        """The layers from `first` on, then the maximum over the axis before the channels."""
        if self.streams and not self.slope:
            return self.streamed(Slots.full(x[:, None]), first)[:, 0]
        for number in range(first, self.depth):
            x = self.layer(number, x)
        last = self.linear(self.depth)
        # Bias and activation keep the order, so they can wait until after the maximum.
        if self.folded:
            best = product_max(self.cast(x), last.weight) + last.bias
        else:
            best = largest(self.norm(self.depth)(last(x)))
        return self.activate(self.depth, best)

    def normed(self, number: int, slots: Slots, found: Moments | None = None) -> Slots:
        """`slots` after that layer's norm and a ReLU; `found` are their moments, if known."""
        return slots.activated(*self.norm(number).gain_and_shift(found or moments(slots)))

    def streamed(self, slots: Slots, first: int) -> Tensor:
        """`(b, m, c)`: what `pooled` gives for the rows of `slots`, with ReLUs between layers."""
        for number in range(first, self.depth):
            linear = self.linear(number)
            rows, found = products(slots, linear.weight, linear.bias, self.precision)
            slots = self.normed(number, Slots.stored(slots.groups, rows), found)
        last, norm = self.linear(self.depth), self.norm(self.depth)
        best, found = extreme_products(slots, norm.signs(), last.weight, last.bias, self.precision)
        return self.activate(self.depth, norm.of_extremes(best, found))

    def fold(self) -> None:
        for number in range(1, self.depth + 1):
            self.add_module(f"norm{number}", absorb(self.linear(number), self.norm(number)))


class SplitLayers(Layers):
    """Layers whose first linear map is applied in parts, which folding computes once."""

    def split_first(self) -> list[Tensor]:
        raise NotImplementedError

    def parts(self) -> list[Tensor]:
        return self._folded_parts if self.folded else self.split_first()

    def fold(self) -> None:
        super().fold()
        self._folded_parts = [part.contiguous() for part in self.split_first()]


class Abstraction(SplitLayers):
    """Two or three layers on `[position, features]`, and the maximum over each group.

    The first linear map runs before any gathering: on points, not on the many more slots.
    """

    def forward(  # type: ignore[override]
        self, points: Tensor, features: Tensor | None, centres: Tensor, groups: Tensor, unit: float
    ) -> Tensor:
        """`(b, m, c)` for `groups` around `centres`, with offsets measured in `unit`."""
        position = self.parts()[0] / unit
        values, shifts = self._values(points, features, position), centres @ position
        if self.streams:
            return self.streamed(self.normed(1, Slots.gathered(values, groups, -shifts)), first=2)
        if not self.folded:
            hidden = self.cast(gather(values, groups) - shifts[:, :, None])
            return self.pooled(self.activate(1, self.norm(1)(hidden)), first=2)
        second, last = self.linear(2), self.linear(self.depth)
        middle = None if second is last else (second.weight, second.bias)
        best = grouped_max(values, shifts, groups, last.weight, middle) + last.bias
        return self.activate(self.depth, best)

    def of_all(self, points: Tensor, features: Tensor) -> Tensor:
        """`(b, c)` for one group of all points, at their absolute positions."""
        hidden = self.cast(self._values(points, features, self.parts()[0]))
        return self.pooled(self.activate(1, self.norm(1)(hidden)), first=2)

    def split_first(self) -> list[Tensor]:
        # Positions stay in float32: an offset is the difference of two much larger terms.
        weight = self.linear(1).weight
        return [weight[:, :3].T, self.cast(weight[:, 3:])]

    def _values(self, points: Tensor, features: Tensor | None, position: Tensor) -> Tensor:
        values, bias = points @ position, self.linear(1).bias
        if features is None:
            return values if bias is None else values.add_(bias)
        return values.add_(self.mapped(features, self.parts()[1], bias))


class Head(Layers):
    def __init__(self, inputs: int, classes: int, slope: float = 0.0) -> None:
        super().__init__(inputs, 512, 256, slope=slope)
        self.dropout, self.out = nn.Dropout(0.5), Linear(256, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.dropout(self.layer(2, self.dropout(self.layer(1, x)))))


def gather(values: Tensor, indices: Tensor) -> Tensor:
    """The rows of `values` `(b, n, c)` that `indices` `(b, ...)` name: `(b, ..., c)`."""
    batch, size, width = values.shape
    starts = torch.arange(batch, device=values.device).view(-1, *[1] * (indices.dim() - 1)) * size
    rows = values.reshape(-1, width).index_select(0, (indices + starts).flatten())
    return rows.view(*indices.shape, width)


def largest(x: Tensor) -> Tensor:
    """The maximum over the axis before the channels."""
    # The gradient of `amax` looks for equal values, and compiled bfloat16 code may find none.
    return x.max(-2).values.clone() if x.requires_grad else x.amax(-2)


def widened(x: Tensor) -> Tensor:
    return x.float() if x.itemsize == 2 else x


def two_levels(points: Tensor) -> tuple[Tensor, Tensor]:
    """512 farthest points and 128 of those; fewer for clouds of under 1,024 points."""
    centres = gather(points, farthest_points(points, min(points.shape[1] // 2, 512)))
    # Farthest points of a list in farthest-point order are its first.
    return centres, centres[:, : centres.shape[1] // 4]


def start_kaiming(*modules: nn.Module) -> None:
    for layer in (m for module in modules for m in module.modules() if isinstance(m, Linear)):
        nn.init.kaiming_normal_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
