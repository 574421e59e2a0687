"""Winograd's F(4x4, 3x3), as in Lavin and Gray (2016): a quarter of the multiplications.

A tile's 6x6 inputs and a 3x3 filter each map to 36 terms, whose products map to its 4x4 outputs.
`terms` `(36 * n, c)` hold a term of `n` tiles after the other. Matrices are those of `lanes`.
"""

from typing import Any

import numpy as np

from m40clean.ops.jit import Array, inline_kernel, kernel
from m40clean.ops.lanes import LANES, linear_map, load, spread, store

TERMS = 36

_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_INPUTS = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_OUTPUTS = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)

FILTER_TERMS = np.kron(_FILTER, _FILTER)
"""`(36, 9)`"""

_from_inputs, _to_inputs = linear_map(_INPUTS.tolist()), linear_map(_INPUTS.T.tolist())
_to_outputs, _from_outputs = linear_map(_OUTPUTS.tolist()), linear_map(_OUTPUTS.T.tolist())


@kernel
def pack_inputs(patches: Array, rows: Array, terms: Array) -> None:
    """`patches` `(t, 36)` name each tile's inputs among `rows`."""
    step, room = len(terms) // TERMS, np.empty((TERMS, LANES), terms.dtype)
    for tile in range(len(patches)):
        for c in range(0, rows.shape[1], LANES):
            for k in range(TERMS):
                store(room, k, 0, pixel(rows, patches[tile, k], c))
            for y in range(6):
                _put(room, 6 * y, 1, 0, _from_inputs(_six(room, 6 * y, 1, 0)))
            for x in range(6):
                _put(terms, x * step + tile, 6 * step, c, _from_inputs(_six(room, x, 6, 0)))


@kernel
def unpack_inputs(patches: Array, terms: Array, rows: Array) -> None:
    """Add the gradient of `pack_inputs` to `rows`."""
    step, room = len(terms) // TERMS, np.empty((TERMS, LANES), terms.dtype)
    for tile in range(len(patches)):
        for c in range(0, rows.shape[1], LANES):
            for x in range(6):
                _put(room, x, 6, 0, _to_inputs(_six(terms, x * step + tile, 6 * step, c)))
            for y in range(6):
                for x, value in enumerate(_to_inputs(_six(room, 6 * y, 1, 0))):
                    add_to_pixel(rows, patches[tile, 6 * y + x], c, value)


@kernel
def unpack_outputs(terms: Array, rows: Array) -> None:
    """Fill `rows` `(t * 16, c)`."""
    step, room = len(terms) // TERMS, np.empty((24, LANES), terms.dtype)
    for tile in range(len(rows) // 16):
        for c in range(0, rows.shape[1], LANES):
            for x in range(6):
                _put(room, x, 6, 0, _to_outputs(_six(terms, x * step + tile, 6 * step, c)))
            for y in range(4):
                _put(rows, 16 * tile + 4 * y, 1, c, _to_outputs(_six(room, 6 * y, 1, 0)))


@kernel
def pack_outputs(rows: Array, terms: Array) -> None:
    """The gradient of `unpack_outputs`."""
    step, room = len(terms) // TERMS, np.empty((24, LANES), terms.dtype)
    for tile in range(len(rows) // 16):
        for c in range(0, rows.shape[1], LANES):
            for y in range(4):
                _put(room, 6 * y, 1, 0, _from_outputs(_four(rows, 16 * tile + 4 * y, 1, c)))
            for x in range(6):
                _put(terms, x * step + tile, 6 * step, c, _from_outputs(_four(room, x, 6, 0)))


@inline_kernel
def _four(matrix: Array, row: int, step: int, c: int) -> Any:
    return _two(matrix, row, step, c) + _two(matrix, row + 2 * step, step, c)


@inline_kernel
def _six(matrix: Array, row: int, step: int, c: int) -> Any:
    return _four(matrix, row, step, c) + _two(matrix, row + 4 * step, step, c)


@inline_kernel
def _two(matrix: Array, row: int, step: int, c: int) -> Any:
    return load(matrix, row, c), load(matrix, row + step, c)


@inline_kernel
def _put(matrix: Array, row: int, step: int, c: int, values: Any) -> None:
    for number, value in enumerate(values):
        store(matrix, row + number * step, c, value)


@inline_kernel
def pixel(rows: Array, row: int, c: int) -> Any:
    """Row -1 is padding."""
    return load(rows, row, c) if row >= 0 else spread(0, rows)


@inline_kernel
def add_to_pixel(rows: Array, row: int, c: int, value: Any) -> None:
    if row >= 0:
        store(rows, row, c, load(rows, row, c) + value)
