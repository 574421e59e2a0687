"""Where and in which precision a network runs."""

from typing import NamedTuple

import torch

from m40clean.errors import BadInput
from m40clean.models.embedder import fastest_dtype, pick_device

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class Hardware(NamedTuple):
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    compiled: bool = False
    """Whether training steps are compiled and replayed as a CUDA graph."""


def pick_hardware(device: str, precision: str, eager: bool = True) -> Hardware:
    if precision not in ("auto", *_PRECISIONS):
        raise BadInput(f"the precision '{precision}' is not one of auto, {', '.join(_PRECISIONS)}")
    device = pick_device(device)
    dtype = _PRECISIONS.get(precision) or fastest_dtype(device)
    return Hardware(device, dtype, device == "cuda" and not eager)
