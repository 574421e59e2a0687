"""The CPU kernel of `nearest_graph`.

A point ranks the others by a score, `|other|² / 2 - point · other`, which sorts like the distance.
The arithmetic is IEEE, so that broken features still give indices in range.
"""

import numpy as np

from m40clean.ops.cpu_products import ROWS, added
from m40clean.ops.jit import Array, exact_kernel, f32
from m40clean.ops.lanes import (
    LANES,
    aligned,
    bits_greater,
    load,
    lowest_bit,
    spread,
    store,
    where_greater,
)

_WORD = 64
# The points are dealt into a multiple of so many sets, whose minima bound the nearest.
_SETS = 32
# So many points' scores stay in a core's own cache.
_BAND = 6 * ROWS
_WORST = f32(1e38)
_LANE_NUMBERS = np.arange(LANES, dtype=f32)[None]


@exact_kernel
def nearest_graph(features: Array, nearest: Array) -> None:
    """Fill `nearest` `(n, k)` for `features` `(n, c)`, nearest first; ties go to the lowest."""
    (count, width), k = features.shape, nearest.shape[1]
    padded = -(-count // _WORD) * _WORD
    # For each `LANES` points, a row for each channel, negated, and one for half the squared norms.
    panels = aligned(padded // LANES * (width + 1), LANES, features)
    for j in range(padded):
        top, square = j // LANES * (width + 1), f32(0)
        for c in range(width):
            value = features[j, c] if j < count else f32(0)
            panels[top + c, j % LANES], square = -value, square + value * value
        panels[top + width, j % LANES] = square / 2 if j < count else _WORST
    # The spare lanes keep the rows from sharing their places in the cache.
    scores, band = aligned(_BAND, padded + LANES, features), aligned(_BAND, width, features)
    values, ranks = aligned(1, padded, features), aligned(1, padded, features)
    bits = np.empty(padded // LANES, np.uint16)
    words, candidates = bits.view(np.uint64), np.empty(padded + _WORD, np.uint32)
    for first in range(0, count, _BAND):
        rows = min(_BAND, count - first)
        for row in range(rows):
            for c in range(width):
                band[row, c] = features[first + row, c]
        _score(band, panels, scores)
        for row in range(rows):
            bound = spread(_bound(scores, row, k, values, ranks), scores)
            for part in range(len(bits)):
                bits[part] = ~bits_greater(load(scores, row, part * LANES), bound)
            found = _set_bits(words, candidates)
            for number in range(found):
                values[0, number] = scores[row, candidates[number]]
            _rank(values, found, ranks)
            for number in range(found):
                if ranks[0, number] < k:
                    nearest[first + row, np.uint32(ranks[0, number])] = candidates[number]


@exact_kernel
def _score(band: Array, panels: Array, scores: Array) -> None:
    """Fill `scores` for the points of `band`."""
    width, worst = band.shape[1], spread(_WORST, scores)
    for panel in range(len(panels) // (width + 1)):
        top = panel * (width + 1)
        for row in range(0, _BAND, ROWS):
            start = load(panels, top + width, 0)
            totals = start, start, start, start, start, start
            for channel in range(width):
                totals = added(totals, band, row, channel, load(panels, top + channel, 0))
            for step, sums in enumerate(totals):
                store(scores, row + step, panel * LANES, where_greater(worst, sums, sums, worst))


@exact_kernel
def _bound(scores: Array, row: int, k: int, minima: Array, ranks: Array) -> np.float32:
    """The `k`-th least of some disjoint sets' minima: `k` scores reach it, and few more do."""
    sets = -(-k // _SETS) * _SETS
    for start in range(0, sets, LANES):
        least = load(scores, row, start)
        for column in range(start + sets, scores.shape[1] - LANES, sets):
            score = load(scores, row, column)
            least = where_greater(least, score, score, least)
        store(minima, 0, start, least)
    _rank(minima, sets, ranks)
    chosen = 0
    for number in range(sets):
        chosen += number * (ranks[0, number] == k - 1)
    return minima[0, chosen]


@exact_kernel
def _rank(values: Array, count: int, ranks: Array) -> None:
    """Fill `ranks` with the places of the first `count` of `values` `(1, n)` in a stable sort."""
    zero, one = spread(0, values), spread(1, values)
    for start in range(0, count, LANES):
        own, rank = load(values, 0, start), zero
        later = load(_LANE_NUMBERS, 0, 0) + spread(start, values)
        for number in range(count):
            other, tie = spread(values[0, number], values), where_greater(later, zero, one, zero)
            rank = rank + where_greater(own, other, one, where_greater(other, own, zero, tie))
            later = later - one
        store(ranks, 0, start, rank)


@exact_kernel
def _set_bits(words: Array, places: Array) -> int:
    """List where `words` have a 1, and return how many."""
    found = 0
    for number in range(len(words)):
        word = words[number]
        while True:
            # Few words have more than four, so the branch is foreseen.
            for _ in range(4):
                places[np.uint64(found)] = number * _WORD + lowest_bit(word)
                found += word != 0
                word &= word - np.uint64(1)
            if not word:
                break
    return found
