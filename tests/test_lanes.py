import os
import subprocess
import sys

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from m40clean.ops.lanes import LANES, load, spread, store, where_greater
from m40clean.ops.slot_rows import arrays


@numba.njit
def mix(left, right, out):
    for c in range(0, out.shape[1], LANES):
        a, b = load(left, 1, c), load(right, 1, c)
        store(out, 1, c, where_greater(a, b, a * spread(2, left), a - b) + spread(0.5, left))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@given(width=st.integers(1, 50), seed=st.integers(0, 99))
def test_lanes_match_pytorch_and_stay_in_their_row(dtype, width, seed):
    torch.manual_seed(seed)
    left, right, out = (torch.randn(3, width).to(dtype) for _ in range(3))
    a, b, expected = left[1].double(), right[1].double(), out.double().clone()
    expected[1] = torch.where(a > b, 2 * a, a - b) + 0.5
    mix(*arrays(left, right, out))
    # Half a step of the type: a result is rounded, not cut off.
    step = 2**-8 if dtype == torch.bfloat16 else 0
    torch.testing.assert_close(out.double(), expected, rtol=step, atol=1e-6)


def test_lanes_need_no_wide_registers():
    trial = f"{__file__}::{test_lanes_match_pytorch_and_stay_in_their_row.__name__}"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", trial],
        env=os.environ | {"NUMBA_CPU_NAME": "generic"},
        capture_output=True,
        text=True,
    )
    assert "3 passed" in done.stdout, done.stdout + done.stderr
