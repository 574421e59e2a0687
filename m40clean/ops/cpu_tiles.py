"""The CPU kernels of `tiles`, which work on so few tiles at a time that they stay in the cache.

`sources` `(t, k)` name the rows that each tile reads. `filters` are `(36, c, d)` Winograd terms, or
one matrix `(1, taps * c, d)`. Matrices are those of `lanes`.
"""

import numpy as np

from m40clean.ops import cpu_winograd as winograd
from m40clean.ops.cpu_products import ROWS, multiply
from m40clean.ops.cpu_slots import add_powers, moment_terms
from m40clean.ops.jit import Array, kernel
from m40clean.ops.lanes import LANES, aligned, load, spread, store, where_greater
from m40clean.ops.tiling import AREA

# Either gives each product 48 rows or more.
_WINOGRAD_TILES, _DIRECT_TILES = 48, 6


@kernel
def convolve(
    sources: Array, rows: Array, filters: Array, outputs: Array, weights: Array, totals: Array
) -> None:
    """Fill `outputs` `(t * AREA, d)`. If there are `weights`, do as `add_powers`."""
    most, inputs, products = _rooms(filters)
    room = np.empty((3, outputs.shape[1]), filters.dtype)
    for first in range(0, len(sources), most):
        tiles, span = sources[first : first + most], slice(first * AREA, (first + most) * AREA)
        count = _read(tiles, rows, inputs)
        if len(filters) == 1:
            multiply(inputs[0, :count], filters[0], outputs[span], False)
        else:
            for term in range(len(filters)):
                multiply(inputs[term, : max(count, ROWS)], filters[term], products[term], False)
            winograd.unpack_outputs(_flat(products), outputs[span])
        if len(weights):
            add_powers(weights[span], outputs[span], room, totals)


@kernel
def unconvolve(
    sources: Array,
    rows: Array,
    transposed: Array,
    outputs: Array,
    weights: Array,
    moments: Array,
    d_outputs: Array,
    d_rows: Array,
    d_filters: Array,
) -> None:
    """Add to `d_filters`, and to `d_rows` unless it is empty. The filters come `transposed`.

    `moments` `(2, d)` are the slope and constant of `moment_terms`.
    """
    most, inputs, products = _rooms(d_filters)
    whole = products[0] if len(products) == 1 else aligned(most * AREA, outputs.shape[1], products)
    for first in range(0, len(sources), most):
        tiles, span = sources[first : first + most], slice(first * AREA, (first + most) * AREA)
        moment_terms(weights[span], outputs[span], moments[:1], moments[1:], whole, d_outputs[span])
        count = _read(tiles, rows, inputs)
        if len(products) > 1:
            winograd.pack_outputs(whole[: count * AREA], _flat(products))
        for term in range(len(products)):
            multiply(inputs[term, :count].T, products[term, :count], d_filters[term], True)
            if len(d_rows):
                multiply(products[term, : max(count, ROWS)], transposed[term], inputs[term], False)
        if len(d_rows):
            _unread(tiles, inputs, d_rows)


@kernel
def activate(norm: Array, floor: float, rows: Array, shortcut: Array, result: Array) -> None:
    """Fill `result` with `max(rows * norm[0] + norm[1] + shortcut, floor)`.

    `shortcut` may be empty.
    """
    least = spread(floor, norm)
    for r in range(len(rows)):
        for c in range(0, rows.shape[1], LANES):
            value = load(rows, r, c) * load(norm, 0, c) + load(norm, 1, c)
            if len(shortcut):
                value = value + load(shortcut, r, c)
            store(result, r, c, where_greater(least, value, least, value))


@kernel
def deactivate(
    norm: Array,
    floor: float,
    rows: Array,
    result: Array,
    d_result: Array,
    d_rows: Array,
    d_shortcut: Array,
) -> Array:
    """Fill `d_rows`, and `d_shortcut` unless it is empty; return the gradient of `norm`."""
    least, zero, d_norm = spread(floor, norm), spread(0, norm), np.zeros_like(norm)
    for tile in range(0, len(rows), AREA):
        for c in range(0, rows.shape[1], LANES):
            gain, d_gain, d_shift = load(norm, 0, c), zero, zero
            for r in range(tile, tile + AREA):
                passed = where_greater(load(result, r, c), least, load(d_result, r, c), zero)
                d_gain, d_shift = d_gain + passed * load(rows, r, c), d_shift + passed
                store(d_rows, r, c, passed * gain)
                if len(d_shortcut):
                    store(d_shortcut, r, c, passed)
            store(d_norm, 0, c, load(d_norm, 0, c) + d_gain)
            store(d_norm, 1, c, load(d_norm, 1, c) + d_shift)
    return d_norm


@kernel
def _rooms(filters: Array) -> tuple[int, Array, Array]:
    """How many tiles to take at a time, and room for each term's left factor and product."""
    terms, inputs, outputs = filters.shape
    most = _DIRECT_TILES if terms == 1 else _WINOGRAD_TILES
    # The spare row keeps the terms from sharing their places in the cache.
    count = most * AREA if terms == 1 else most + 1
    left = aligned(terms * count, inputs, filters)
    products = aligned(terms * count, outputs, filters)
    return most, left.reshape(terms, count, inputs), products.reshape(terms, count, outputs)


@kernel
def _read(sources: Array, rows: Array, inputs: Array) -> int:
    """Fill each term's left factor, and return how many rows it has."""
    if len(inputs) > 1:
        winograd.pack_inputs(sources, rows, _flat(inputs))
        return len(sources)
    pixels, places = inputs.reshape(-1, rows.shape[1]), sources.ravel()
    for k in range(len(places)):
        if rows.shape[1] == 1:  # Storing a part of the lanes is slow.
            pixels[k, 0] = rows[places[k], 0] if places[k] >= 0 else 0
            continue
        for c in range(0, rows.shape[1], LANES):
            store(pixels, k, c, winograd.pixel(rows, places[k], c))
    return len(sources) * AREA


@kernel
def _unread(sources: Array, inputs: Array, rows: Array) -> None:
    """Add the gradient of `_read` to `rows`."""
    if len(inputs) > 1:
        winograd.unpack_inputs(sources, _flat(inputs), rows)
        return
    pixels, places = inputs.reshape(-1, rows.shape[1]), sources.ravel()
    for k in range(len(places)):
        for c in range(0, rows.shape[1], LANES):
            winograd.add_to_pixel(rows, places[k], c, load(pixels, k, c))


@kernel
def _flat(terms: Array) -> Array:
    return terms.reshape(-1, terms.shape[2])
