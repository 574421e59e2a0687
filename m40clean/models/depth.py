"""Depth images of clouds, for SimpleView."""

import torch
from torch import Tensor
from torch.nn import functional

_DISTANCE = 1.4


def depth_images(
    points: Tensor, views: tuple[int, ...], size: int, orthographic: bool, nearest: bool
) -> Tensor:
    """`(b * views, 1, size, size)` for `(b, n, 3)` clouds. Views count from 1; empty is 0.

    A pixel holds the harmonic mean of its points' depths, or the least if `nearest`.
    """
    x, y, z = points.unbind(-1)
    # For each camera: down the image, across it, and away from the camera.
    axes = ((-y, x, z), (-y, -z, x), (-y, -x, -z), (-y, z, -x), (-z, x, -y), (z, x, y))
    down, across, away = (
        torch.stack([axes[view - 1][axis] for view in views], 1).flatten(0, 1) for axis in range(3)
    )
    depth = _DISTANCE + away
    divisor = _DISTANCE if orthographic else depth + 1e-12
    row, column = ((size / 2 * (side / divisor + 1) - 0.5).ceil() for side in (down, across))
    seen = (row >= 0) & (row < size) & (column >= 0) & (column < size) & (depth >= 0)
    # Unseen points go to a spare pixel, so that no array's size depends on the data.
    pixel = torch.where(seen, row * size + column, size * size).long()
    blank = depth.new_zeros(len(depth), size * size + 1)
    if nearest:
        images = blank.scatter_reduce(1, pixel, depth, "amin", include_self=False)
    else:
        counts = blank.scatter_add(1, pixel, torch.ones_like(depth))
        images = counts / blank.scatter_add(1, pixel, 1 / (depth + 1e-12)).clamp_min(1e-12)
    return images[:, :-1].reshape(-1, 1, size, size)


def random_windows(images: Tensor, reach: float) -> Tensor:
    """Move each edge of `(n, 1, s, s)` images by up to `reach` of the side, and resize."""
    count, _, size, _ = images.shape
    start, end = (torch.rand(2, count, 2, 1, device=images.device) * 2 - 1) * reach
    steps = (torch.arange(size, device=images.device) + 0.5) / size
    # Whatever lies outside is read from a border of empty pixels.
    sources = ((start + steps * (1 + end - start)) * size).floor().clamp(-1, size).long() + 1
    numbers = torch.arange(count, device=images.device)[:, None, None]
    framed = functional.pad(images[:, 0], (1, 1, 1, 1))
    return framed[numbers, sources[:, 0, :, None], sources[:, 1, None, :]][:, None]
