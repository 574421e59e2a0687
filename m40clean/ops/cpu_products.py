"""Small matrix products inside CPU kernels, where no library can be called."""

from typing import Any

import numpy as np
import torch

from m40clean.ops.jit import Array, inline_kernel, kernel
from m40clean.ops.lanes import LANES, load, spread, store

ROWS = 6
"""So many rows' sums fill the registers of AVX2. Those of AVX-512 hold twice the columns."""
_WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"


@kernel
def multiply(left: Array, right: Array, result: Array, add: bool) -> None:
    """Store `left @ right` in `result`, or add it. Only `left` may be transposed."""
    assert len(left) >= ROWS
    zero = spread(0, right)
    for first in range(0, len(left), ROWS):
        # The last block overlaps the one before it.
        row, column = min(first, len(left) - ROWS), 0
        while column < right.shape[1]:
            sums = others = zero, zero, zero, zero, zero, zero
            if _WIDE and column + LANES < right.shape[1]:
                for k in range(len(right)):
                    sums = added(sums, left, row, k, load(right, k, column))
                    others = added(others, left, row, k, load(right, k, column + LANES))
                _put(others, first, row, column + LANES, result, add)
                step = 2 * LANES
            else:
                for k in range(len(right)):
                    sums = added(sums, left, row, k, load(right, k, column))
                step = LANES
            _put(sums, first, row, column, result, add)
            column += step


@inline_kernel
def added(sums: Any, left: Array, row: int, k: int, lanes: Any) -> Any:
    """`sums` for `ROWS` rows from `row` on, each with `left[its row, k] * lanes` added."""
    return (
        sums[0] + spread(left[np.uint64(row), k], left) * lanes,
        sums[1] + spread(left[np.uint64(row + 1), k], left) * lanes,
        sums[2] + spread(left[np.uint64(row + 2), k], left) * lanes,
        sums[3] + spread(left[np.uint64(row + 3), k], left) * lanes,
        sums[4] + spread(left[np.uint64(row + 4), k], left) * lanes,
        sums[5] + spread(left[np.uint64(row + 5), k], left) * lanes,
    )


@inline_kernel
def _put(sums: Any, first: int, row: int, column: int, result: Array, add: bool) -> None:
    for step, lanes in enumerate(sums):
        if row + step >= first:
            total = lanes + load(result, row + step, column) if add else lanes
            store(result, row + step, column, total)
