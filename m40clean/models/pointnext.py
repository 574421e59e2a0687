"""PointNeXt-S (Qian et al., 2022)."""

from torch import Tensor

from m40clean.models.layers import Abstraction, Head, Linear, Network, gather, widened
from m40clean.ops.points import ball_query, farthest_points

_RADII = (0.15, 0.225, 0.3375, 0.50625)
_SLOTS = 32


class _Down(Abstraction):
    def __init__(self, inputs: int) -> None:
        super().__init__(inputs + 3, inputs, 2 * inputs, activate_last=False)
        self.skip = Linear(inputs, 2 * inputs)


class PointNeXt(Network):
    cuda_batch = 1024

    def __init__(self, classes: int, width: int = 32) -> None:
        super().__init__()
        self.stem = Linear(3, width)
        for level in range(len(_RADII)):
            self.add_module(f"down{level + 1}", _Down(width << level))
        self.add_module("global", Abstraction(16 * width + 3, 16 * width, 16 * width))
        self.head = Head(16 * width, classes)

    def embed(self, points: Tensor) -> Tensor:
        features = self.stem(points)
        picks = farthest_points(points, points.shape[1] // 2)
        for level, radius in enumerate(_RADII, start=1):
            # Centres come in farthest-point order, so each later level is a prefix of the first.
            centres, own = (
                gather(x, picks) if level == 1 else x[:, : x.shape[1] // 2]
                for x in (points, features)
            )
            down = getattr(self, f"down{level}")
            groups = ball_query(points, centres, radius, _SLOTS)
            main = down(points, features, centres, groups, radius)
            points, features = centres, (main + down.skip(own)).relu_()
        return widened(getattr(self, "global").of_all(points, features))
