"""How fast a network trains and infers on this machine."""

import time
from collections.abc import Callable

import numpy as np
import torch

from m40clean.models.embedder import batch_size
from m40clean.models.registry import new_network
from m40clean.training.examples import Examples
from m40clean.training.fit import seeded
from m40clean.training.hardware import Hardware
from m40clean.training.predict import predict
from m40clean.training.protocols import Protocol
from m40clean.training.step import WARM_UP_STEPS, Step
from m40clean.work import available_cores

# A GPU's calls are short, and queue up: the mean is taken over this long.
_CUDA_SECONDS = 0.2


def seconds_per_call(function: Callable[[], object], device: str, warm_up: int = 1) -> float:
    for _ in range(warm_up):
        function()
    return _warm_seconds(function, device)


def _warm_seconds(function: Callable[[], object], device: str) -> float:
    def mean(calls: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / calls

    once = mean(1)
    return mean(int(_CUDA_SECONDS / once)) if device == "cuda" and once < _CUDA_SECONDS else once


def training_rate(name: str, protocol: Protocol, examples: Examples, hardware: Hardware) -> float:
    """Objects per second, at the batch of the settled `protocol`."""
    with seeded(hardware, 0, 0):
        network = new_network(name, len(examples.classes), protocol.images)
        step = Step(network, protocol, examples, hardware)
        numbers = torch.arange(step.batch, device=hardware.device)
        warm_up = WARM_UP_STEPS + 1 if hardware.compiled else 1
        return step.batch / seconds_per_call(lambda: step(numbers), hardware.device, warm_up)


def inference_rate(name: str, protocol: Protocol, examples: Examples, hardware: Hardware) -> float:
    """Objects per second, for one pass."""
    device = hardware.device
    with seeded(hardware, 0, 0):
        network = new_network(name, len(examples.classes), protocol.images)
    network, once = network.to(device).frozen(hardware.dtype), Protocol(points=protocol.points)
    count = batch_size(network, device) * (1 + 2 * available_cores() if device == "cpu" else 1)
    clouds = examples.clouds[np.arange(count) % len(examples)]
    return count / seconds_per_call(lambda: predict(network, clouds, once, device), device)
