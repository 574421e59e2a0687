"""Where the Triton kernels run: on a GPU, or else in Triton's interpreter."""

from contextlib import contextmanager

import pytest
import torch

from m40clean.ops import dense_operators, slots

GPU = torch.cuda.is_available()
DEVICES = ["cpu", *(["cuda"] if GPU else [])]
KERNEL_DEVICE = DEVICES[-1]


@contextmanager
def dense_slots(wide=False):
    """Train as a GPU does. The interpreter needs `wide` tiles for whole networks."""
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        if not GPU:
            patch.setattr(slots, "is_dense", lambda tensor: True)
        if wide and not GPU:
            patch.setattr(dense_operators, "_TILE", 1 << 15)
        yield
