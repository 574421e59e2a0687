"""The one way in which CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

f32 = np.float32

_OPTIONS = {"nogil": True, "cache": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile for finite input. Kernels release the GIL, so plain threads run them in parallel."""
    return cast(Function, numba.njit(fastmath=True, **_OPTIONS)(function))


def exact_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with IEEE arithmetic, for results that must not depend on the processor."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `kernel`, for a small function that is called in an inner loop."""
    return cast(Function, numba.njit(fastmath=True, forceinline=True, **_OPTIONS)(function))
