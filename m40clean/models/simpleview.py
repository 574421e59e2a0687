"""SimpleView (Goyal et al., 2021): a quarter-width ResNet18 on depth images."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from m40clean.models.card import Images
from m40clean.models.depth import depth_images, random_windows
from m40clean.models.layers import (
    Block,
    ImageNorm,
    Layers,
    Linear,
    Network,
    Norm,
    absorb,
    largest,
    widened,
)
from m40clean.ops import slots
from m40clean.ops.tiles import Filters, Tiles
from m40clean.ops.tiling import Tiling

_WIDTH = 128
# How far each stage's last layer sees, in the images' pixels: a 3x3 filter adds its input's scale.
_REACHES = (5, 12, 26, 54)
# Smaller images have few empty tiles, and in bfloat16 PyTorch's own convolutions are faster.
_LARGE = 96


class _Convolution(Block):
    """A convolution, its norm, any shortcut, and a ReLU unless it is itself a 1x1 shortcut."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm: nn.Module = ImageNorm(outputs)
        self.stride, self.rectified = stride, size > 1

    def forward[Layer: (Tensor, Tiles)](self, x: Layer, shortcut: Layer | None = None) -> Layer:
        if isinstance(x, Tiles):
            return self._of_tiles(x, shortcut)
        conv, weight = self.conv, self.cast(self.conv.weight)
        x = functional.conv2d(self.cast(x), weight, conv.bias, conv.stride, conv.padding)
        x = self.norm(x.contiguous(memory_format=torch.channels_last))
        x = x if shortcut is None else x.add_(shortcut)
        return x.relu_() if self.rectified else x

    def _of_tiles(self, x: Tiles, shortcut: Tiles | None) -> Tiles:
        if self.folded:
            x, _ = x.convolved(self._filters, self.precision, measured=False)
            return x.normed(self._bias_alone, shortcut, self.rectified)
        assert isinstance(self.norm, ImageNorm)
        # Not in bfloat16, which cannot sum the gradients of an empty tile's many copies.
        x, found = x.convolved(Filters.of(self.conv.weight, self.stride))
        return x.normed(torch.stack(self.norm.gain_and_shift(found)), shortcut, self.rectified)

    def fold(self) -> None:
        self.norm = absorb(self.conv, self.norm)
        bias = self.conv.bias
        assert bias is not None
        self._filters = Filters.of(self.conv.weight.cpu(), self.stride)
        self._bias_alone = torch.stack([torch.ones_like(bias), bias]).cpu()
        self.conv.to(self.precision)
        self.conv.weight.data = self.conv.weight.to(memory_format=torch.channels_last)


class _Residual(Block):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _Convolution(inputs, outputs, 3, stride)
        self.second = _Convolution(outputs, outputs, 3)
        self.shortcut = _Convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        nn.init.zeros_(self.second.get_parameter("norm.weight"))

    def forward[Layer: (Tensor, Tiles)](self, x: Layer) -> Layer:
        return self.second(self.first(x), self.shortcut(x))


class _Fusion(Block):
    def __init__(self, views: int, pooled: bool, classes: int) -> None:
        super().__init__()
        self.pooled, self.norm, self.dropout = pooled, Norm(_WIDTH), nn.Dropout(0.5)
        self.hidden = Layers(_WIDTH * (1 if pooled else views), _WIDTH, bias=True)
        self.out = Linear(_WIDTH, classes)

    def forward(self, embeddings: Tensor) -> Tensor:
        views = self.dropout(self.norm(embeddings.unflatten(1, (-1, _WIDTH))))
        joined = largest(views) if self.pooled else views.flatten(1)
        return self.out(self.dropout(self.hidden(joined)))


class SimpleView(Network):
    images = Images()

    def __init__(
        self,
        classes: int,
        views: tuple[int, ...] = (1, 2, 3, 4, 5, 6),
        orthographic: bool = False,
        pooled: bool = False,
        nearest: bool = False,
    ) -> None:
        super().__init__()
        self.views, self.orthographic, self.nearest = views, orthographic, nearest
        self.stem = _Convolution(1, 16, 3)
        widths = (16, 16, 16, 32, 32, 64, 64, _WIDTH, _WIDTH)
        self.blocks = nn.Sequential(*map(_Residual, widths, widths[1:]))
        self.head = _Fusion(len(views), pooled, classes)

    def embed(self, points: Tensor) -> Tensor:
        size, crop = self.images.size, self.images.crop
        images = depth_images(points, self.views, size, self.orthographic, self.nearest)
        if crop and self.training:
            images = random_windows(images, crop)
        pays = size >= _LARGE or self.precision != torch.bfloat16
        if slots.is_dense(images) or not (pays and (self.folded or self.streams)):
            last = self.blocks(self.stem(self._standardised(images)))
            return widened(last).mean((2, 3)).view(len(points), -1)
        # One object's large images stay in a core's cache; a batch's do not.
        parts = images.split(len(self.views)) if self.folded and size >= _LARGE else [images]
        return torch.cat([self._by_tiles(part) for part in parts]).view(len(points), -1)

    def _standardised(self, images: Tensor) -> Tensor:
        return (images - self.images.mean) / self.images.variance**0.5

    def _by_tiles(self, images: Tensor) -> Tensor:
        """`(n, 128)` for `(n, 1, s, s)` depth images."""
        marked = (images != 0).float().view(-1, len(self.views), *images.shape[2:])
        tiling = Tiling(marked, _REACHES)
        first = Tiles(tiling, tiling.rows_of(self._standardised(images).movedim(1, 3)))
        last = self.blocks(self.stem(first))
        return last.tiling.images_of(widened(last.rows)).mean((1, 2))
