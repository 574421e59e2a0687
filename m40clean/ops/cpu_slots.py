"""CPU kernels of `slots`. All but the first work on one chunk of `g` groups.

Group `i` has the rows from `starts[i]` to `starts[i + 1]`, and row `r` stands for `weights[r]`
slots. Matrices are those of `lanes`, and may have spare rows; a value per channel is `(1, c)`.
"""

from typing import Any

import numpy as np

from m40clean.ops.jit import Array, inline_kernel, kernel
from m40clean.ops.lanes import LANES, load, spread, store, where_greater

# So few rows stay in the first cache while their columns are walked.
_BAND = 32


@kernel
def keep_slots(indices: Array, kept: Array, starts: Array, weights: Array) -> None:
    """List the slots of `indices` `(g, s)` that do not repeat their group's first."""
    slots, end = indices.shape[1], 0
    for i in range(len(indices)):
        starts[i] = end
        for slot in range(slots):
            kept[np.uint64(end)] = i * slots + slot
            end += slot == 0 or indices[i, slot] != indices[i, 0]
        weights[starts[i]] = 1 + slots - (end - starts[i])
    starts[-1] = end


@kernel
def gather_rows(
    floor: float,
    starts: Array,
    places: Array,
    values: Array,
    gain: Array,
    offsets: Array,
    rows: Array,
) -> None:
    """Fill `rows` with `max(values[places] * gain + offsets, floor)`; `offsets` are `(g, c)`."""
    least = spread(floor, gain)
    for i in range(len(offsets)):
        for c in range(0, rows.shape[1], LANES):
            factor, offset = load(gain, 0, c), load(offsets, i, c)
            for r in range(starts[i], starts[i + 1]):
                store(rows, r, c, _row(values, places, r, c, factor, offset, least))


@kernel
def ungather_rows(
    floor: float,
    starts: Array,
    places: Array,
    values: Array,
    gain: Array,
    rows: Array,
    d_rows: Array,
    d_values: Array,
    d_gain: Array,
    d_offsets: Array,
) -> None:
    """Add to the gradients of the values and the gain of `gather_rows`, and fill the offsets'."""
    least, zero = spread(floor, gain), spread(0, gain)
    for i in range(len(d_offsets)):
        for c in range(0, rows.shape[1], LANES):
            factor, d_factor, d_offset = load(gain, 0, c), zero, zero
            for r in range(starts[i], starts[i + 1]):
                at = places[np.uint64(r)]
                passed = where_greater(load(rows, r, c), least, load(d_rows, r, c), zero)
                store(d_values, at, c, load(d_values, at, c) + passed * factor)
                d_factor, d_offset = d_factor + passed * load(values, at, c), d_offset + passed
            store(d_gain, 0, c, load(d_gain, 0, c) + d_factor)
            store(d_offsets, i, c, d_offset)


@kernel
def project_rows(
    floor: float, starts: Array, values: Array, gain: Array, offsets: Array, rows: Array
) -> None:
    """Fill `rows` with `max(values @ gain + offsets, floor)`; each row has `k` values."""
    least = spread(floor, gain)
    for i in range(len(offsets)):
        for c in range(0, rows.shape[1], LANES):
            for r in range(starts[i], starts[i + 1]):
                row = load(offsets, i, c)
                for k in range(len(gain)):
                    row = row + spread(values[np.uint64(r), k], gain) * load(gain, k, c)
                store(rows, r, c, where_greater(least, row, least, row))


@kernel
def unproject_rows(
    floor: float,
    starts: Array,
    values: Array,
    rows: Array,
    d_rows: Array,
    d_gain: Array,
    d_offsets: Array,
) -> None:
    """As `ungather_rows`, but in place of the values' gradient, clear `d_rows` at the floor."""
    least, zero = spread(floor, d_gain), spread(0, d_gain)
    for i in range(len(d_offsets)):
        for c in range(0, rows.shape[1], LANES):
            d_offset = zero
            for r in range(starts[i], starts[i + 1]):
                passed = where_greater(load(rows, r, c), least, load(d_rows, r, c), zero)
                store(d_rows, r, c, passed)
                d_offset = d_offset + passed
                for k in range(len(d_gain)):
                    term = spread(values[np.uint64(r), k], d_gain) * passed
                    store(d_gain, k, c, load(d_gain, k, c) + term)
            store(d_offsets, i, c, d_offset)


@kernel
def multiply(left: Array, right: Array, products: Array) -> None:
    """Element by element; unlike PyTorch, it makes no copy of factors of different types."""
    for r in range(min(len(left), len(right), len(products))):
        for c in range(0, products.shape[1], LANES):
            store(products, r, c, load(left, r, c) * load(right, r, c))


@kernel
def add_powers(weights: Array, rows: Array, room: Array, totals: Array) -> None:
    """Add each column's sum, and its sum of squares, to the float64 `totals` `(2, c)`.

    `room` `(3, c)` has the type to add in.
    """
    zero = spread(0, room)
    room[:] = 0
    for start in range(0, len(weights), _BAND):
        for c in range(0, rows.shape[1], LANES):
            # Measured from the first row, a small spread survives a large mean.
            pivot, sums, squares = load(rows, 0, c), zero, zero
            for r in range(start, min(start + _BAND, len(weights))):
                step = load(rows, r, c) - pivot
                steps = step * spread(weights[r], room)
                sums, squares = sums + steps, squares + steps * step
            _note_powers(room, c, pivot, sums, squares)
    _total_powers(weights, room, totals)


@inline_kernel
def _note_powers(room: Array, c: int, pivot: Any, sums: Any, squares: Any) -> None:
    store(room, 0, c, pivot)
    store(room, 1, c, load(room, 1, c) + sums)
    store(room, 2, c, load(room, 2, c) + squares)


@kernel
def _total_powers(weights: Array, room: Array, totals: Array) -> None:
    count = np.float64(weights.sum())
    for c in range(room.shape[1]):
        origin, total = np.float64(room[0, c]), np.float64(room[1, c])
        totals[0, c] += total + count * origin
        totals[1, c] += room[2, c] + origin * (2 * total + count * origin)


@kernel
def moment_terms(
    weights: Array,
    outputs: Array,
    slope: Array,
    constant: Array,
    d_outputs: Array,
    d_result: Array | None = None,
    total: Array | None = None,
) -> None:
    """Fill `d_outputs` with `(outputs * slope + constant) * weights + d_result`; add to `total`."""
    for r in range(len(weights)):
        weight = spread(weights[r], slope)
        for c in range(0, outputs.shape[1], LANES):
            term = (load(outputs, r, c) * load(slope, 0, c) + load(constant, 0, c)) * weight
            if d_result is not None:
                term = term + load(d_result, r, c)
            store(d_outputs, r, c, term)
            if total is not None:
                store(total, 0, c, load(total, 0, c) + term)


@kernel
def weigh_rows(weights: Array, rows: Array, weighed: Array, total: Array) -> None:
    """Fill `weighed` with `rows * weights`, and add them to `total`."""
    for start in range(0, len(weights), _BAND):
        for c in range(0, rows.shape[1], LANES):
            sums = load(total, 0, c)
            for r in range(start, min(start + _BAND, len(weights))):
                row = load(rows, r, c) * spread(weights[r], total)
                store(weighed, r, c, row)
                sums = sums + row
            store(total, 0, c, sums)


@kernel
def pick_winners(starts: Array, rows: Array, signs: Array, extremes: Array, winners: Array) -> None:
    """For `(g, c)`: a group's first row with the largest `rows * signs`, and its value there."""
    zero, one = spread(0, signs), spread(1, signs)
    for i in range(len(winners)):
        first, end = starts[i], starts[i + 1]
        for start in range(first, end, _BAND):
            for c in range(0, rows.shape[1], LANES):
                sign, slot = load(signs, 0, c), spread(start - first, signs)
                best = sign * (load(extremes, i, c) if start > first else load(rows, first, c))
                winner = load(winners, i, c) if start > first else zero
                for r in range(start, min(start + _BAND, end)):
                    value = load(rows, r, c) * sign
                    winner = where_greater(value, best, slot, winner)
                    best, slot = where_greater(value, best, value, best), slot + one
                store(extremes, i, c, best * sign)
                store(winners, i, c, winner)


@kernel
def reward_winners(starts: Array, d_extremes: Array, winners: Array, d_rows: Array) -> None:
    """Add the gradients of what `pick_winners` gave to the rows that it picked."""
    for i in range(len(winners)):
        for c in range(winners.shape[1]):
            d_rows[np.uint64(starts[i] + int(winners[i, c])), c] += d_extremes[i, c]


@kernel
def reward_factors(
    starts: Array,
    d_extremes: Array,
    winners: Array,
    rows: Array,
    weight: Array,
    d_rows: Array,
    d_weight: Array,
) -> None:
    """The same where it picked from `rows @ weight.T`: add to the gradients of both factors."""
    live = np.empty(len(weight), np.uint32)
    for i in range(len(winners)):
        # A ReLU stops about half of the gradients, at random: a branch would be mispredicted.
        count = 0
        for output in range(len(weight)):
            live[np.uint64(count)] = output
            count += d_extremes[i, output] != 0
        for number in range(count):
            output = live[number]
            share, r = spread(d_extremes[i, output], d_rows), starts[i] + int(winners[i, output])
            for c in range(0, weight.shape[1], LANES):
                store(d_rows, r, c, load(d_rows, r, c) + share * load(weight, output, c))
                store(d_weight, output, c, load(d_weight, output, c) + share * load(rows, r, c))


@kernel
def reduce_gathered(
    floor: float,
    starts: Array,
    places: Array,
    weights: Array,
    values: Array,
    gain: Array,
    offsets: Array,
    room: Array,
    totals: Array,
    signs: Array | None = None,
    extremes: Array | None = None,
    winners: Array | None = None,
) -> None:
    """`add_powers`, and `pick_winners` if there are `signs`, of unwritten `gather_rows`."""
    least, zero, one = spread(floor, gain), spread(0, gain), spread(1, gain)
    room[:] = 0
    for i in range(len(offsets)):
        for c in range(0, values.shape[1], LANES):
            factor, offset = load(gain, 0, c), load(offsets, i, c)
            pivot = _row(values, places, 0, c, factor, load(offsets, 0, c), least)
            sign = one if signs is None else load(signs, 0, c)
            best = sign * _row(values, places, starts[i], c, factor, offset, least)
            sums = squares = winner = slot = zero
            for r in range(starts[i], starts[i + 1]):
                row = _row(values, places, r, c, factor, offset, least)
                step, value = row - pivot, row * sign
                steps = step * spread(weights[np.uint64(r)], gain)
                sums, squares = sums + steps, squares + steps * step
                winner = where_greater(value, best, slot, winner)
                best, slot = where_greater(value, best, value, best), slot + one
            _note_powers(room, c, pivot, sums, squares)
            if signs is not None:
                store(extremes, i, c, best * sign)
                store(winners, i, c, winner)
    _total_powers(weights, room, totals)


@kernel
def unreduce_gathered(
    floor: float,
    starts: Array,
    places: Array,
    weights: Array,
    values: Array,
    gain: Array,
    offsets: Array,
    slope: Array,
    constant: Array,
    d_values: Array,
    d_gain: Array,
    d_offsets: Array,
    d_extremes: Array | None = None,
    winners: Array | None = None,
) -> None:
    """`moment_terms`, `reward_winners` if there are any, and `ungather_rows`, in one walk."""
    least, zero, one = spread(floor, gain), spread(0, gain), spread(1, gain)
    for i in range(len(offsets)):
        for c in range(0, values.shape[1], LANES):
            factor, offset = load(gain, 0, c), load(offsets, i, c)
            rise, base, d_factor, d_offset = load(slope, 0, c), load(constant, 0, c), zero, zero
            reward = zero if d_extremes is None else load(d_extremes, i, c)
            ahead = zero if winners is None else load(winners, i, c)
            for r in range(starts[i], starts[i + 1]):
                at, row = places[np.uint64(r)], _row(values, places, r, c, factor, offset, least)
                term = (row * rise + base) * spread(weights[np.uint64(r)], gain)
                if winners is not None:
                    term = where_greater(one, ahead * ahead, term + reward, term)
                passed, ahead = where_greater(row, least, term, zero), ahead - one
                d_factor, d_offset = d_factor + passed * load(values, at, c), d_offset + passed
                store(d_values, at, c, load(d_values, at, c) + passed * factor)
            store(d_gain, 0, c, load(d_gain, 0, c) + d_factor)
            store(d_offsets, i, c, d_offset)


@inline_kernel
def _row(values: Array, places: Array, r: int, c: int, gain: Any, offset: Any, least: Any) -> Any:
    row = load(values, places[np.uint64(r)], c) * gain + offset
    return where_greater(least, row, least, row)
