"""Estimate how far rounding has moved the stored coordinates of a shape.

The estimate reads the values, not the file, so it also holds for six-digit text that was later
saved as float32, and for float32 that was later saved as text.
"""

from typing import NamedTuple

import numpy as np

from m40clean.shapes import Array

# Steps are relative to the thickness: the standard deviation along the thinnest principal axis.
# Up to this step, rounding cannot hide that two parts differ in size by 0.03%.
_MAX_FINE_STEP = 1e-4
# A decimal grid above this step, such as that of a voxel model, holds intended values.
_MAX_COARSE_STEP = 4e-3
# A coarse grid is rounding only if this many distinct values need its last digit: the first count
# for a shape in a generic pose, whose vertices share few values, and the second for any other.
_MIN_GENERIC_VALUES, _MIN_ALIGNED_VALUES = 9, 100
# A rigid motion that is computed in float32 errs by up to about 1.5 ULP.
_FLOAT32_STEP_ULPS = 3
_FLOAT32_REPR_DIGITS = (8, 9)
_FLOAT64_RELATIVE_STEP = 1e-13
_MAX_DIGITS = 14
_PROBE_COUNT = 64


class Rounding(NamedTuple):
    """Bounds on the displacement of a point, in the shape's own units."""

    error: float
    fine_error: float
    """The bound if a coarse grid is taken to hold intended values."""
    is_coarse: bool
    """Whether the coordinates lie on a coarse grid, by rounding or by design."""


class _Grid(NamedTuple):
    steps: Array
    """`(n,)` the spacing at each value; zero if the values lie on no decimal grid."""
    significant_digits: int = 0
    """Zero for a fixed number of decimals."""


def estimate_rounding(points: Array, thickness: float) -> Rounding:
    """Estimate the rounding of stored coordinates.

    Args:
        points: (N, 3) coordinates in their stored dtype, not all zero.
        thickness: The length that separates fine from coarse grids.

    Returns:
        The error bounds.
    """
    values = np.abs(points[points != 0].astype(np.float64))
    largest = float(values.max())
    with np.errstate(over="ignore"):
        float32_errors = np.abs(values.astype(np.float32) - values)
    is_float32 = not float32_errors.any()
    grid = _find_decimal_grid(values, 2.0**-24 if is_float32 else 2.0**-50)
    decimal_step = float(grid.steps.max())

    base_step = binary_step = _FLOAT64_RELATIVE_STEP * largest
    ulp = 2.0 ** np.floor(np.log2(largest))
    if points.dtype == np.float16:
        binary_step = ulp * np.finfo(np.float16).eps.item()
    elif points.dtype == np.float32 or (
        # Round numbers fit float32 by chance.
        decimal_step <= _MAX_FINE_STEP * thickness
        and (
            (float32_errors <= 0.51 * grid.steps).all()
            or grid.significant_digits in _FLOAT32_REPR_DIGITS
        )
    ):
        binary_step = _FLOAT32_STEP_ULPS * ulp * np.finfo(np.float32).eps.item()

    fine_limit, coarse_limit = _MAX_FINE_STEP * thickness, _MAX_COARSE_STEP * thickness
    fine_step = base_step + sum(s for s in (binary_step, decimal_step) if s <= fine_limit)
    step = base_step + min(binary_step, coarse_limit)
    if decimal_step <= fine_limit or (
        decimal_step <= coarse_limit and _needs_last_digit(points, decimal_step)
    ):
        step += decimal_step
    half_diagonal = np.sqrt(3) / 2
    is_coarse = max(binary_step, decimal_step) > fine_limit
    return Rounding(float(half_diagonal * step), float(half_diagonal * fine_step), bool(is_coarse))


def _find_decimal_grid(values: Array, relative_noise: float) -> _Grid:
    """Return the coarser of the fixed-point and floating-point grids that hold `(n,)` values."""
    exponents = np.floor(np.log10(values) + relative_noise).astype(np.int64)
    powers = 10.0 ** np.arange(exponents.min(), exponents.max() + 1)
    digit_counts = np.arange(1, min(_MAX_DIGITS, int(-np.log10(relative_noise))) + 1)
    factors = 10.0 ** (1 - digit_counts)
    probes = slice(None, None, len(values) // _PROBE_COUNT + 1)
    grids = []
    for is_fixed in (True, False):
        decades = (
            np.full_like(values, powers[-1]) if is_fixed else powers[exponents - exponents.min()]
        )
        probe_steps = factors[:, None] * decades[probes]
        is_candidate = _is_on_grid(values[probes], probe_steps, relative_noise).all(axis=1)
        for index in np.flatnonzero(is_candidate):
            if _is_on_grid(values, steps := decades * factors[index], relative_noise).all():
                grids.append(_Grid(steps, 0 if is_fixed else int(digit_counts[index])))
                break
    return max(grids, key=lambda grid: np.log(grid.steps).sum(), default=_Grid(0 * values))


def _is_on_grid(values: Array, steps: Array | float, relative_noise: float) -> Array:
    multiples = values / steps
    return np.abs(multiples - np.round(multiples)) <= 1.01 * relative_noise * np.abs(multiples)


def _needs_last_digit(points: Array, step: float) -> bool:
    """Return whether `(n, 3)` points have enough distinct values to show rounding to `step`."""
    multiples = points.astype(np.float64) / (10 * step)
    columns = [np.unique(column) for column in multiples.T]
    value_count = sum(int((np.abs(c - np.round(c)) > 0.01).sum()) for c in columns)
    if value_count >= _MIN_ALIGNED_VALUES:
        return True
    vertex_count = len(np.unique(points, axis=0))
    return value_count >= max(_MIN_GENERIC_VALUES, vertex_count + 1)
