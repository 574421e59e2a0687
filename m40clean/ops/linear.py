"""Linear maps for inference, by the faster of PyTorch's two libraries."""

import torch
from torch import Tensor
from torch.backends import cpu, mkldnn
from torch.nn import functional

# PyTorch gives float32 products to MKL, which gains nothing by AVX-512 on AMD's processors.
_ONEDNN = mkldnn.is_available() and cpu.get_cpu_capability() == "AVX512"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, for contiguous weights that need no gradient."""
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)
