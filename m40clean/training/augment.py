"""Training batches `(b, n, 3)`. Every draw is made on their device, as a CUDA graph needs."""

import math

import torch
from torch import Tensor

from m40clean.models.layers import gather
from m40clean.ops.points import farthest_points
from m40clean.training.protocols import Protocol

SCALES = (2 / 3, 3 / 2)


def augmented(clouds: Tensor, protocol: Protocol) -> Tensor:
    """`(b, protocol.points, 3)` from clouds of at least so many points."""
    count, device = len(clouds), clouds.device

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.rand(count, *shape, device=device) * (high - low) + low

    def clipped(sigma: float, limit: float, *shape: int) -> Tensor:
        return (torch.randn(count, *shape, device=device) * sigma).clamp(-limit, limit)

    clouds = _sampled(clouds, protocol)
    if protocol.turns != "none":
        quarters = uniform(0, 4)
        quarters = quarters.floor() if protocol.turns == "quarter" else quarters
        clouds = turned(clouds, quarters * (math.pi / 2))
    if protocol.augmentation == "scale-shift":
        clouds = clouds * uniform(*SCALES, 1, 3) + uniform(-0.2, 0.2, 1, 3)
        return _shuffled(clouds) if protocol.sampling == "fixed" else clouds
    if protocol.augmentation == "none":
        return clouds
    clouds = turned(clouds, uniform(0, 2 * math.pi))
    if protocol.augmentation == "pointnet2":
        for axis in range(3):
            clouds = turned(clouds, clipped(0.06, 0.18), axis)
        clouds = clouds * uniform(0.8, 1.25, 1, 1) + uniform(-0.1, 0.1, 1, 3)
        clouds = clouds[:, torch.rand(protocol.points, device=device).argsort()]
    return clouds + clipped(0.01, 0.05, protocol.points, 3)


def turned(clouds: Tensor, radians: Tensor, axis: int = 1) -> Tensor:
    """Turn each cloud by its `(b,)` angle, right-handed, by default about y."""
    columns, first, second = list(clouds.unbind(-1)), (axis + 1) % 3, (axis + 2) % 3
    cosine, sine, a, b = (
        radians.cos()[:, None],
        radians.sin()[:, None],
        columns[first],
        columns[second],
    )
    columns[first], columns[second] = cosine * a - sine * b, sine * a + cosine * b
    return torch.stack(columns, -1)


def farthest_pool(clouds: Tensor, points: int) -> Tensor:
    """The farthest points from which `points` are resampled: 1,200 for 1,024."""
    return gather(clouds, farthest_points(clouds, min(points * 1200 // 1024, clouds.shape[1])))


def _sampled(clouds: Tensor, protocol: Protocol) -> Tensor:
    if protocol.sampling == "resampled":
        pool = farthest_pool(_shuffled(clouds), protocol.points)
        clouds = pool[:, torch.rand(pool.shape[1], device=pool.device).argsort()]
    elif protocol.sampling == "random":
        clouds = _shuffled(clouds)
    return clouds[:, : protocol.points]


def _shuffled(clouds: Tensor) -> Tensor:
    return gather(clouds, torch.rand(clouds.shape[:2], device=clouds.device).argsort())
