"""Classes for test clouds, with or without a vote. No object's class depends on its batch."""

import math
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from m40clean.models.embedder import batch_size, in_batches
from m40clean.models.layers import Network, gather
from m40clean.ops.points import farthest_points
from m40clean.shapes import Array
from m40clean.training.augment import SCALES, farthest_pool, turned
from m40clean.training.protocols import Protocol
from m40clean.work import Progress, Workers, no_progress

PASSES = {"none": 1, "rotation": 12, "scaling": 10}


def highest(scores: Array) -> Array:
    """The number of the predicted class."""
    return scores.argmax(-1)


def predict(
    network: nn.Module,
    clouds: Array,
    protocol: Protocol,
    device: str,
    stage: str = "Testing",
    progress: Progress = no_progress,
    keep: Callable[[Array], Array] = np.asarray,
) -> Array:
    """`(objects, evaluations, classes)` float32 scores; the highest is the prediction.

    `keep` reduces each batch's scores, since those of a large set may not fit in memory.
    """
    size = batch_size(network, device)

    def run(numbers: Sequence[int]) -> Tensor:
        # Libraries pick kernels by size, and kernels round differently: every batch is full.
        batch = torch.from_numpy(clouds[np.resize(numbers, size)]).to(device)
        return _voted(network, batch, protocol)[: len(numbers)]

    if isinstance(network, Network):
        workers = Workers(None, progress)
        batches = in_batches(stage, run, range(len(clouds)), size, device, workers)
        return np.concatenate([keep(scores) for _, scores in batches])
    # Somebody else's module may not be safe on several threads.
    parts = []
    for start in range(0, len(clouds), size):
        with torch.no_grad():
            parts.append(keep(run(range(len(clouds))[start : start + size]).cpu().numpy()))
        progress(stage, start + len(parts[-1]), len(clouds))
    return np.concatenate(parts)


def _voted(network: nn.Module, clouds: Tensor, protocol: Protocol) -> Tensor:
    count, passes, device = protocol.points, PASSES[protocol.vote], clouds.device
    # All objects share the draws of places, so a batch has no say in them.
    random = np.random.default_rng(0)

    def drawn(points: Tensor) -> Tensor:
        return points[:, torch.from_numpy(random.permutation(points.shape[1])[:count]).to(device)]

    scores = []
    if protocol.vote == "scaling":
        whole, pool = network(clouds).softmax(1), farthest_pool(clouds, count)
        shape = (protocol.evaluations or 1, passes - 1, 1, 3)
        seeds = (zlib.crc32(cloud.tobytes()) for cloud in clouds.cpu().numpy())
        own = [np.random.default_rng(seed).uniform(*SCALES, shape) for seed in seeds]
        for factors in torch.from_numpy(np.stack(own, 2)).float().to(device):
            votes = (network(drawn(pool) * factor).softmax(1) for factor in factors)
            scores.append(sum(votes, whole) / passes)
        return torch.stack(scores, 1)
    if protocol.sampling == "resampled":
        clouds = gather(clouds, farthest_points(clouds, count))
    for _ in range(protocol.evaluations or 1):
        points = drawn(clouds) if protocol.sampling == "random" else clouds[:, :count].contiguous()
        if protocol.vote == "none":
            scores.append(network(points).float())
        else:
            angles = torch.arange(passes, device=device)[:, None] * (2 * math.pi / passes)
            scores.append(torch.stack([network(turned(drawn(points), a)) for a in angles]).sum(0))
    return torch.stack(scores, 1)
