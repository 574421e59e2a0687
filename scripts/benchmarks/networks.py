"""Each network's inference, beside its plain version.

The plain version is the tests' oracle: float32 PyTorch, step by step as the paper has it. Each
time is the best of three. The last column is our rate of arithmetic, counted as the plain version
does it, over this machine's rate for one large matrix product in the same precision, by the
faster of PyTorch's libraries.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import plain
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measuring import Bench
from m40clean.datasets import open_path
from m40clean.datasets.base import TRAIN
from m40clean.datasets.preprocessing import Preparation
from m40clean.models.embedder import batch_size, fastest_dtype, pick_device
from m40clean.models.registry import MAIN_NETWORKS, new_network
from m40clean.ops.linear import linear
from m40clean.training.examples import Examples, read_examples, rows_in
from m40clean.training.ladder import version_rows
from m40clean.training.predict import predict
from m40clean.training.protocols import PROTOCOLS
from m40clean.training.speed import seconds_per_call
from m40clean.work import available_cores, no_progress


def run(bench: Bench) -> None:
    device, examples = device_and_examples(bench)
    peaks = {dtype: product_rate(device, dtype) for dtype in (torch.float32, fastest_dtype(device))}
    print(", ".join(f"{dtype}: {peak / 1e9:,.0f} GFLOP/s" for dtype, peak in peaks.items()))
    for name in MAIN_NETWORKS:
        time_inference(name, examples, device, peaks)


def device_and_examples(bench: Bench) -> tuple[str, Examples]:
    device, dataset = pick_device(bench.device), open_path(bench.release)
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}"
    )
    rows = rows_in(dataset, version_rows(dataset, None), TRAIN)[:4096]
    preparation = Preparation(1024, False, False, dataset.up)
    return device, read_examples(dataset, rows, preparation, "", no_progress)


def best(function: Callable[[], object], device: str) -> float:
    return min(seconds_per_call(function, device) for _ in range(3))


def product_rate(device: str, dtype: torch.dtype) -> float:
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device).to(dtype)
    ways = (partial(way, matrix, matrix) for way in (linear, torch.nn.functional.linear))
    return 2 * size**3 / min(best(way, device) for way in ways)


def report(what: str, ours: float, baseline: float, note: str = "") -> None:
    print(
        f"{what:32} {ours:9,.1f} objects/s  plain {baseline:8,.1f}  {ours / baseline:5.1f}x  {note}"
    )


def time_inference(
    name: str, examples: Examples, device: str, peaks: dict[torch.dtype, float]
) -> None:
    network = new_network(name, 40).to(device)
    weights, points = network.state_dict(), torch.from_numpy(examples.clouds[:256]).to(device)

    def plain_rate(batch: int) -> float:
        return batch / best(lambda: plain.NETWORKS[name](weights, points[:batch]), device)

    baseline = max(map(plain_rate, (64, 256) if device == "cuda" else (1, 4, 16)))
    with FlopCounterMode(display=False) as counter:
        plain.NETWORKS[name](weights, points[:1])
    count = batch_size(network, device) * (4 if device == "cuda" else 1 + 3 * available_cores())
    clouds = examples.clouds[np.arange(count) % len(examples)]
    for dtype, peak in peaks.items():
        frozen, protocol = network.frozen(dtype), PROTOCOLS["standard"]
        rate = count / best(lambda f=frozen, p=protocol: predict(f, clouds, p, device), device)
        report(
            f"{name}, {dtype}", rate, baseline, f"{rate * counter.get_total_flops() / peak:4.0%}"
        )
