"""Running a network over many clouds, on the CPU's threads or on CUDA."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from m40clean.errors import BadInput
from m40clean.models.layers import Network
from m40clean.models.weights import load_weights
from m40clean.ops.threads import thread_count_kept
from m40clean.shapes import Array
from m40clean.work import Engine, Workers

_CPU_BATCH = 8


def pick_device(device: str) -> str:
    if device not in ("auto", "cpu", "cuda"):
        raise BadInput(f"the device '{device}' is not one of auto, cpu, cuda")
    if device == "cuda" and not torch.cuda.is_available():
        raise BadInput("--device cuda: this PyTorch sees no CUDA device")
    return device if device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def fastest_dtype(device: str) -> torch.dtype:
    """bfloat16 where the hardware multiplies it; elsewhere it is emulated, and slow."""
    if device == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def load_network(weights: Path, device: str, dtype: torch.dtype) -> Network:
    """The network of a weights file, frozen for inference."""
    return load_weights(weights)[0].to(device).frozen(dtype)


def embed(network: Network, device: str, clouds: Array) -> Array:
    """`(n, width)` embeddings of `(n, points, 3)` float32 clouds, on the calling thread."""
    batches = torch.from_numpy(clouds).split(batch_size(network, device))
    return np.concatenate([_inferred(network.embed, batch.to(device)) for batch in batches])


def batch_size(network: torch.nn.Module, device: str) -> int:
    return _CPU_BATCH if device == "cpu" else getattr(network, "cuda_batch", Network.cuda_batch)


def in_batches(
    stage: str,
    function: Callable[[Sequence[int]], Tensor],
    keys: Sequence[int],
    size: int,
    device: str,
    workers: Workers,
) -> Iterator[tuple[Sequence[int], Array]]:
    """Yield batches of keys with what `function` gives for them, without gradients."""
    batches, done = [keys[start : start + size] for start in range(0, len(keys), size)], 0
    results = spread(partial(_inferred, function), batches, device, workers)
    for batch, result in zip(batches, results, strict=True):
        done += len(batch)
        workers.progress(stage, done, len(keys))
        yield batch, result


def spread[Task, Result](
    job: Callable[[Task], Result], tasks: Sequence[Task], device: str, engine: Engine
) -> Iterator[Result]:
    """Like `engine.run`, for a job that runs a network on `device`."""
    with thread_count_kept():
        # The first task compiles the kernels. On CUDA, one thread then loads while one runs.
        yield from map(job, tasks[:1])
        yield from (engine if device == "cpu" else Workers(min(engine.count, 2))).run(
            job, tasks[1:]
        )


def _inferred[Task](function: Callable[[Task], Tensor], batch: Task) -> Array:
    # A thread per small batch keeps its arrays in one core's cache, and all cores busy.
    torch.set_num_threads(1)
    with torch.no_grad():
        return function(batch).cpu().numpy()
