"""PointNet++ (Qi et al., 2017), with multi-scale grouping."""

import torch
from torch import Tensor, nn

from m40clean.models.layers import Abstraction, Head, Network, start_kaiming, two_levels, widened
from m40clean.ops.points import ball_query

# For each stage and scale: the radius, the slots and the widths.
_STAGES = (
    ((0.1, 16, (3, 32, 32, 64)), (0.2, 32, (3, 64, 64, 128)), (0.4, 128, (3, 64, 96, 128))),
    (
        (0.2, 32, (323, 64, 64, 128)),
        (0.4, 64, (323, 128, 128, 256)),
        (0.8, 128, (323, 128, 128, 256)),
    ),
)


class PointNet2(Network):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.stage1, self.stage2 = (
            nn.ModuleList(Abstraction(*widths) for *_, widths in scales) for scales in _STAGES
        )
        self.stage3 = Abstraction(643, 256, 512, 1024)
        self.head = Head(1024, classes)
        start_kaiming(self.stage1, self.stage2, self.stage3)

    def embed(self, points: Tensor) -> Tensor:
        features, stages = None, (self.stage1, self.stage2)
        for centres, stage, scales in zip(two_levels(points), stages, _STAGES, strict=True):
            parts = [
                layers(points, features, centres, ball_query(points, centres, radius, slots), 1.0)
                for layers, (radius, slots, _) in zip(stage, scales, strict=True)
            ]
            points, features = centres, torch.cat(parts, -1)
        assert features is not None
        return widened(self.stage3.of_all(points, features))
