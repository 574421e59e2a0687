"""Spreading clouds over threads of our own, as many as PyTorch is set to use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch

from m40clean.ops.jit import Array
from m40clean.work import Workers


@contextmanager
def thread_count_kept() -> Iterator[None]:
    """Restore the count afterwards: a worker that sets its own to 1 also sets the process's."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def shared_out[Result](job: Callable[[range], Result], clouds: int) -> list[Result]:
    """The results of `job` for each thread's share of the clouds."""

    def run(share: range) -> Result:
        torch.set_num_threads(1)
        return job(share)

    if (count := min(torch.get_num_threads(), clouds)) < 2:
        return [job(range(clouds))]
    ends = pairwise(share * clouds // count for share in range(count + 1))
    with thread_count_kept():
        return Workers(count).each(run, (range(*span) for span in ends))


def each_cloud(kernel: Callable[..., None], *batches: Array) -> None:
    """Call `kernel` with every cloud's part of the `batches`."""

    def run(share: range) -> None:
        for cloud in share:
            kernel(*(batch[cloud] for batch in batches))

    shared_out(run, len(batches[0]))
