"""Triton kernels for `dense_operators`, which has their meaning and shapes.

A program takes some groups and channels, and walks along their slots. A tensor that is None
leaves its step out when the kernel is compiled.
"""

import triton
import triton.language as tl


@triton.jit
def _source(
    counts: tl.tensor,
    gain: tl.tensor,
    offsets: tl.tensor,
    total: int,
    slots: tl.constexpr,
    channels: int,
    by_group: tl.constexpr,
    exact: tl.constexpr,
    group_block: tl.constexpr,
    channel_block: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's share of the groups, and what all slots of those have in common."""
    blocks = tl.cdiv(channels, channel_block)
    share = (tl.program_id(0) // blocks).to(tl.int64)
    group = (share * group_block + tl.arange(0, group_block))[:, None, None]
    first = tl.program_id(0) % blocks * channel_block
    channel = (first + tl.arange(0, channel_block))[None, None, :]
    if counts is None:
        count = tl.where(group < total, slots, 0)
    else:
        count = tl.load(counts + group, group < total, 0)
    scale = tl.full((1, 1, channel_block), 1, exact)
    shift = tl.zeros((1, 1, channel_block), exact)
    if gain is not None:
        scale = tl.load(gain + channel, channel < channels, 0.0)
        if by_group:
            real = (group < total) & (channel < channels)
            shift = tl.load(offsets + group * channels + channel, real, 0.0)
        else:
            shift = tl.load(offsets + channel, channel < channels, 0.0)
    return share, group, channel, count, scale, shift


@triton.jit
def _place(places: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    place = row
    if places is not None:
        place = tl.load(places + row, live, 0).to(tl.int64)
    return place


@triton.jit
def _weight(slot: tl.tensor, count: tl.tensor, slots: tl.constexpr) -> tl.tensor:
    """How many slots a live one stands for: the first, for the padding too."""
    return tl.where(slot == 0, slots - count + 1, 1)


@triton.jit
def _total(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 1, keep_dims=True), 0, keep_dims=True)


@triton.jit
def forward(
    values: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    gain: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    signs: tl.tensor,
    rows: tl.tensor,
    pivot: tl.tensor,
    sums: tl.tensor,
    extremes: tl.tensor,
    winners: tl.tensor,
    total: int,
    channels: int,
    stride: int,
    slots: tl.constexpr,
    rectified: tl.constexpr,
    by_group: tl.constexpr,
    exact: tl.constexpr,
    group_block: tl.constexpr,
    slot_block: tl.constexpr,
    channel_block: tl.constexpr,
    unroll: tl.constexpr,
) -> None:
    share, group, channel, count, scale, shift = _source(
        counts,
        gain,
        offsets,
        total,
        slots,
        channels,
        by_group,
        exact,
        group_block,
        channel_block,
    )
    real = channel < channels
    if sums is not None:
        # Sums are taken around the first output, so that a small spread survives a large mean.
        first = 0 if places is None else tl.load(places).to(tl.int64)
        centre = tl.load(values + first * channels + channel, real, 0.0) * scale
        if gain is not None:
            centre += tl.load(offsets + channel, real, 0.0)
        if rectified:
            centre = tl.maximum(centre, 0.0)
        if factors is not None:
            centre *= tl.load(factors + channel, real, 0.0)
        tl.store(pivot + channel, centre, channel < tl.where(share == 0, channels, 0))
        linear = tl.zeros((group_block, slot_block, channel_block), exact)
        squares = tl.zeros((group_block, slot_block, channel_block), exact)
    if signs is not None:
        sign = tl.load(signs + channel, real, 0.0)
        best = tl.full((group_block, slot_block, channel_block), float("-inf"), exact)
        winner = tl.zeros((group_block, slot_block, channel_block), tl.int32)
    for start in tl.range(0, slots, slot_block, loop_unroll_factor=unroll):
        slot = start + tl.arange(0, slot_block)[None, :, None]
        row, live = group * slots + slot, slot < count
        value = tl.load(values + _place(places, row, live) * channels + channel, live & real, 0.0)
        output = value * scale + shift
        if rectified:
            output = tl.maximum(output, 0.0)
        if factors is not None:
            output *= tl.load(factors + row * channels + channel, live & real, 0.0)
        if rows is not None:
            inside = (group < total) & (slot < slots) & (channel < stride)
            tl.store(rows + row * stride + channel, output.to(rows.dtype.element_ty), inside)
        if sums is not None:
            weighed = (output - centre) * _weight(slot, count, slots).to(exact)
            weighed = tl.where(live, weighed, 0.0)
            linear += weighed
            squares += weighed * (output - centre)
        if signs is not None:
            better = live & (output * sign > best)
            best = tl.where(better, output * sign, best)
            winner = tl.where(better, slot, winner)
    if sums is not None:
        tl.store(sums + 2 * share * channels + channel, _total(linear), real)
        tl.store(sums + (2 * share + 1) * channels + channel, _total(squares), real)
    if signs is not None:
        top, own = tl.max(best, 1, keep_dims=True), group * channels + channel
        tl.store(extremes + own, tl.where(sign < 0, -top, top), (group < total) & real)
        earliest = tl.min(tl.where(best == top, winner, slots), 1, keep_dims=True)
        tl.store(winners + own, earliest, (group < total) & real)


@triton.jit
def backward(
    values: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    gain: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    d_rows: tl.tensor,
    mean: tl.tensor,
    d_mean: tl.tensor,
    d_variance: tl.tensor,
    winners: tl.tensor,
    d_extremes: tl.tensor,
    d_values: tl.tensor,
    d_factors: tl.tensor,
    d_gain: tl.tensor,
    d_offsets: tl.tensor,
    total: int,
    channels: int,
    stride: int,
    slots: tl.constexpr,
    rectified: tl.constexpr,
    by_group: tl.constexpr,
    exact: tl.constexpr,
    group_block: tl.constexpr,
    slot_block: tl.constexpr,
    channel_block: tl.constexpr,
    unroll: tl.constexpr,
) -> None:
    share, group, channel, count, scale, shift = _source(
        counts,
        gain,
        offsets,
        total,
        slots,
        channels,
        by_group,
        exact,
        group_block,
        channel_block,
    )
    real, own = channel < channels, group * channels + channel
    if mean is not None:
        centre = tl.load(mean + channel, real, 0.0)
        constant = tl.load(d_mean + channel, real, 0.0) / total / slots
        slope = 2 * tl.load(d_variance + channel, real, 0.0) / total / slots
    if winners is not None:
        winner = tl.load(winners + own, (group < total) & real, 0)
        reward = tl.load(d_extremes + own, (group < total) & real, 0.0)
    of_gain = tl.zeros((group_block, slot_block, channel_block), exact)
    of_offsets = tl.zeros((group_block, slot_block, channel_block), exact)
    for start in tl.range(0, slots, slot_block, loop_unroll_factor=unroll):
        slot = start + tl.arange(0, slot_block)[None, :, None]
        row, live = group * slots + slot, slot < count
        inside = (group < total) & (slot < slots) & real
        source = _place(places, row, live) * channels + channel
        value = tl.load(values + source, live & real, 0.0).to(exact)
        made = value * scale + shift
        if rectified:
            made = tl.maximum(made, 0.0)
        output = made
        if factors is not None:
            factor = tl.load(factors + row * channels + channel, live & real, 0.0)
            output = made * factor
        gradient = tl.zeros((group_block, slot_block, channel_block), exact)
        if d_rows is not None:
            gradient = tl.load(d_rows + row * stride + channel, live & real, 0.0).to(exact)
        if mean is not None:
            weight = tl.where(live, _weight(slot, count, slots), 0).to(exact)
            gradient += weight * (constant + slope * (output - centre))
        if winners is not None:
            gradient += tl.where(slot == winner, reward, 0.0)
        if factors is not None:
            passed = (gradient * made).to(d_factors.dtype.element_ty)
            tl.store(d_factors + row * channels + channel, passed, inside)
            gradient *= factor
        if rectified:
            gradient = tl.where(made > 0, gradient, 0.0)
        of_gain += gradient * value
        of_offsets += gradient
        passed_on = (gradient * scale).to(d_values.dtype.element_ty)
        if places is None:
            tl.store(d_values + source, passed_on, inside)
        else:
            tl.atomic_add(d_values + source, passed_on, live & real, sem="relaxed")
    if gain is not None:
        tl.store(d_gain + share * channels + channel, _total(of_gain), real)
    if by_group:
        tl.store(d_offsets + own, tl.sum(of_offsets, 1, keep_dims=True), (group < total) & real)
    else:
        tl.store(d_offsets + share * channels + channel, _total(of_offsets), real)
