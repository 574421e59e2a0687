"""Triton kernels for the primitives of `points`, which has their meaning and shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional


def farthest_points(points: Tensor, count: int) -> Tensor:
    batch, size, _ = points.shape
    picks = torch.empty(batch, count, dtype=torch.int32, device=points.device)
    # Fused multiply-adds would round, and so break ties, differently from the CPU.
    _farthest_points[(batch,)](
        points.contiguous(),
        picks,
        size,
        count=count,
        block=triton.next_power_of_2(size),
        num_warps=2,
        enable_fp_fusion=False,
    )
    return picks


def ball_query(points: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    batch, count, _ = centres.shape
    size = points.shape[1]
    groups = torch.empty(batch, count, slots, dtype=torch.int32, device=points.device)
    _ball_query[(batch, triton.cdiv(count, 16))](
        points.contiguous(),
        centres.contiguous(),
        groups,
        radius * radius,
        count,
        size=size,
        slots=slots,
        slot_block=triton.next_power_of_2(slots),
        centre_block=16,
        point_block=128,
        enable_fp_fusion=False,
    )
    return groups


def nearest_graph(features: Tensor, k: int) -> Tensor:
    batch, size, _ = features.shape
    graph = torch.empty(batch, size, k, dtype=torch.int32, device=features.device)
    _nearest_by_products[(batch * size,)](
        features @ features.mT,
        features.square().sum(2).contiguous(),
        graph,
        size,
        k=k,
        block=triton.next_power_of_2(size),
        num_warps=1,
    )
    return graph


def gathered_max(values: Tensor, groups: Tensor) -> Tensor:
    batch, count, slots = groups.shape
    _, size, width = values.shape
    maxima = values.new_empty(batch, count, width)
    _gathered_max[(triton.cdiv(batch * count, 16), triton.cdiv(width, 64))](
        values.contiguous(),
        groups.contiguous(),
        maxima,
        batch * count,
        count,
        size,
        slots=slots,
        width=width,
        group_block=16,
        channel_block=64,
    )
    return maxima


def grouped_max(
    values: Tensor,
    shifts: Tensor,
    groups: Tensor,
    weight: Tensor,
    middle: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    batch, count, slots = groups.shape
    outputs, inputs = len(weight), values.shape[2]
    hidden = len(middle[0]) if middle else 0
    maxima = torch.empty(batch, count, outputs, dtype=weight.dtype, device=values.device)
    slot_block = _tile(slots)
    group_block = max(128 // slot_block, 1)
    # Larger float32 tiles spill registers, and exceed the shared memory of most GPUs.
    wide = weight.dtype == torch.float32
    output_block = min(_tile(outputs), 128)
    _grouped_max[(triton.cdiv(batch * count, group_block), triton.cdiv(outputs, output_block))](
        values.contiguous(),
        shifts.contiguous(),
        groups.contiguous(),
        weight.contiguous(),
        *(tensor.contiguous() for tensor in middle or (weight, weight)),
        maxima,
        batch * count,
        count,
        values.shape[1],
        slots=slots,
        inputs=inputs,
        hidden=hidden,
        outputs=outputs,
        slot_block=slot_block,
        group_block=group_block,
        input_block=16 if wide and hidden else 32,
        hidden_block=32 if wide else _tile(hidden),
        output_block=output_block,
        num_warps=8,
        num_stages=2 if wide else 3,
    )
    return maxima


def related_max(
    points: Tensor,
    centres: Tensor,
    groups: Tensor,
    layers: tuple[Tensor, Tensor, Tensor],
    values: Tensor,
    shifts: Tensor,
    floor: float,
) -> Tensor:
    batch, count, slots = groups.shape
    outputs, hidden = layers[1].shape
    maxima = shifts.new_empty(shifts.shape)
    _related_max[(batch * count,)](
        *(tensor.contiguous() for tensor in (points, centres, groups, *layers, values, shifts)),
        maxima,
        floor,
        count,
        points.shape[1],
        slots=slots,
        hidden=hidden,
        outputs=outputs,
        slot_block=_tile(slots),
        hidden_block=_tile(hidden),
        output_block=16 if outputs <= 16 else 32,
        num_warps=4,
        num_stages=1,
    )
    return maxima


def product_max(values: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32:
        # Exact float32 gets no tensor cores, so the library's own product serves.
        return (values @ weight.T).amax(1)
    batch, size, inputs = values.shape
    maxima = values.new_empty(batch, len(weight))
    if inputs % 64:
        values, weight = (functional.pad(t, (0, -inputs % 64)) for t in (values, weight))
    _product_max[(batch * triton.cdiv(len(weight), 128),)](
        values.contiguous(),
        weight.contiguous(),
        maxima,
        size=size,
        inputs=values.shape[2],
        outputs=len(weight),
        point_block=64,
        input_block=128 if inputs == 128 else 64,
        output_block=128,
        num_warps=4,
        num_stages=3,
    )
    return maxima


def _tile(size: int) -> int:
    """The least side that holds `size` and that `tl.dot` accepts."""
    return max(triton.next_power_of_2(size), 16)


@triton.jit
def _farthest_points(
    points: tl.tensor, picks: tl.tensor, size: int, count: tl.constexpr, block: tl.constexpr
) -> None:
    cloud = tl.program_id(0).to(tl.int64)
    points += cloud * size * 3
    index = tl.arange(0, block)
    real = index < size
    x = tl.load(points + index * 3, real, 0.0)
    y = tl.load(points + index * 3 + 1, real, 0.0)
    z = tl.load(points + index * 3 + 2, real, 0.0)
    gaps = tl.where(real, float("inf"), -1.0)
    pick = tl.full((), 0, tl.int32)
    for step in range(count):
        tl.store(picks + cloud * count + step, pick)
        dx = x - tl.load(points + pick * 3)
        dy = y - tl.load(points + pick * 3 + 1)
        dz = z - tl.load(points + pick * 3 + 2)
        gaps = tl.minimum(gaps, dx * dx + dy * dy + dz * dz)
        pick = tl.argmax(gaps, 0, tie_break_left=True).to(tl.int32)


@triton.jit
def _ball_query(
    points: tl.tensor,
    centres: tl.tensor,
    groups: tl.tensor,
    squared_radius: float,
    count: int,
    size: tl.constexpr,
    slots: tl.constexpr,
    slot_block: tl.constexpr,
    centre_block: tl.constexpr,
    point_block: tl.constexpr,
) -> None:
    cloud = tl.program_id(0).to(tl.int64)
    points += cloud * size * 3
    centre = tl.program_id(1) * centre_block + tl.arange(0, centre_block)
    real = (centre < count)[:, None]
    row = (cloud * count + centre)[:, None]
    cx = tl.load(centres + row * 3, real, 0.0)
    cy = tl.load(centres + row * 3 + 1, real, 0.0)
    cz = tl.load(centres + row * 3 + 2, real, 0.0)
    found = tl.zeros((centre_block,), tl.int32)
    first = tl.full((centre_block,), size, tl.int32)
    for start in range(0, size, point_block):
        index = (start + tl.arange(0, point_block))[None, :]
        dx = tl.load(points + index * 3, index < size, 0.0) - cx
        dy = tl.load(points + index * 3 + 1, index < size, 0.0) - cy
        dz = tl.load(points + index * 3 + 2, index < size, 0.0) - cz
        inside = (dx * dx + dy * dy + dz * dz < squared_radius) & (index < size) & real
        slot = found[:, None] + tl.cumsum(inside.to(tl.int32), 1) - 1
        hit = tl.broadcast_to(index, (centre_block, point_block))
        tl.store(groups + row * slots + slot, hit, inside & (slot < slots))
        found += tl.sum(inside.to(tl.int32), 1)
        first = tl.minimum(first, tl.min(tl.where(inside, index, size), 1))
    spare = tl.arange(0, slot_block)[None, :]
    padding = tl.broadcast_to((first % size)[:, None], (centre_block, slot_block))
    tl.store(
        groups + row * slots + spare, padding, real & (spare >= found[:, None]) & (spare < slots)
    )


@triton.jit
def _slot_products(
    values: tl.tensor,
    shifts: tl.tensor,
    weight: tl.tensor,
    column: tl.tensor,
    columns: tl.constexpr,
    inputs: tl.constexpr,
    input_block: tl.constexpr,
) -> tl.tensor:
    """`relu(value - shift) @ weight.T`, for `(rows, 1)` pointers and `(1, n)` column numbers."""
    products = tl.zeros((values.shape[0], column.shape[1]), tl.float32)
    for start in range(0, inputs, input_block):
        channel = start + tl.arange(0, input_block)
        real = channel < inputs
        value = tl.load(values + channel[None, :], real[None, :], 0.0)
        shift = tl.load(shifts + channel[None, :], real[None, :], 0.0)
        factors = tl.load(
            weight + column * inputs + channel[:, None], real[:, None] & (column < columns), 0.0
        )
        active = tl.maximum(value - shift, 0.0).to(factors.dtype)
        products = tl.dot(active, factors, products, input_precision="ieee")
    return products


@triton.jit
def _grouped_max(
    values: tl.tensor,
    shifts: tl.tensor,
    groups: tl.tensor,
    weight: tl.tensor,
    middle_weight: tl.tensor,
    middle_bias: tl.tensor,
    maxima: tl.tensor,
    total: int,
    count: int,
    size: int,
    slots: tl.constexpr,
    inputs: tl.constexpr,
    hidden: tl.constexpr,
    outputs: tl.constexpr,
    slot_block: tl.constexpr,
    group_block: tl.constexpr,
    input_block: tl.constexpr,
    hidden_block: tl.constexpr,
    output_block: tl.constexpr,
) -> None:
    first_group = tl.program_id(0).to(tl.int64) * group_block
    row = tl.arange(0, group_block * slot_block)
    # Rows past the end repeat the last group or slot, which changes no maximum.
    group = tl.minimum(first_group + row // slot_block, total - 1)
    source = group // count * size + tl.load(
        groups + group * slots + tl.minimum(row % slot_block, slots - 1)
    )
    output = (tl.program_id(1) * output_block + tl.arange(0, output_block))[None, :]
    values, shifts = values + source[:, None] * inputs, shifts + group[:, None] * inputs
    if hidden:
        products = tl.zeros((group_block * slot_block, output_block), tl.float32)
        for start in range(0, hidden, hidden_block):
            unit = start + tl.arange(0, hidden_block)
            real = unit < hidden
            between = _slot_products(
                values, shifts, middle_weight, unit[None, :], hidden, inputs, input_block
            )
            between = tl.maximum(between + tl.load(middle_bias + unit, real, 0.0)[None, :], 0.0)
            last = tl.load(
                weight + output * hidden + unit[:, None], real[:, None] & (output < outputs), 0.0
            )
            products = tl.dot(between.to(last.dtype), last, products, input_precision="ieee")
    else:
        products = _slot_products(values, shifts, weight, output, outputs, inputs, input_block)
    best = tl.max(tl.reshape(products, (group_block, slot_block, output_block)), 1)
    target = (first_group + tl.arange(0, group_block))[:, None]
    tl.store(
        maxima + target * outputs + output,
        best.to(maxima.dtype.element_ty),
        (target < total) & (output < outputs),
    )


@triton.jit
def _related_max(
    points: tl.tensor,
    centres: tl.tensor,
    groups: tl.tensor,
    mix: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    values: tl.tensor,
    shifts: tl.tensor,
    maxima: tl.tensor,
    floor: float,
    count: int,
    size: int,
    slots: tl.constexpr,
    hidden: tl.constexpr,
    outputs: tl.constexpr,
    slot_block: tl.constexpr,
    hidden_block: tl.constexpr,
    output_block: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64)
    # Slots past the end repeat the last, which changes no maximum.
    slot = tl.minimum(tl.arange(0, slot_block), slots - 1)
    source = group // count * size + tl.load(groups + group * slots + slot)
    first = group // count * size + tl.load(groups + group * slots)
    unit = tl.arange(0, hidden_block)
    real = unit < hidden
    start = tl.load(mix + 7 * hidden + unit, real, 0.0)
    squares = tl.zeros((slot_block,), tl.float32)
    mixed = tl.zeros((slot_block, hidden_block), tl.float32)
    for axis in tl.static_range(3):
        centre = tl.load(centres + group * 3 + axis)
        offset = tl.load(points + source * 3 + axis) - centre
        squares += offset * offset
        mixed += offset[:, None] * tl.load(mix + (1 + axis) * hidden + unit, real, 0.0)[None, :]
        first_offset = tl.load(points + first * 3 + axis) - centre
        start += first_offset * tl.load(mix + (4 + axis) * hidden + unit, real, 0.0)
    mixed += tl.sqrt(squares)[:, None] * tl.load(mix + unit, real, 0.0)[None, :]
    active = tl.maximum(mixed + start[None, :], 0.0).to(weight.dtype.element_ty)
    for begin in range(0, outputs, output_block):
        output = begin + tl.arange(0, output_block)
        wanted = output < outputs
        columns = tl.load(
            weight + output[None, :] * hidden + unit[:, None], real[:, None] & wanted[None, :], 0.0
        )
        factors = tl.dot(active, columns, input_precision="ieee")
        factors += tl.load(bias + output, wanted, 0.0)[None, :]
        value = tl.load(values + source[:, None] * outputs + output[None, :], wanted[None, :], 0.0)
        value -= tl.load(shifts + group * outputs + output, wanted, 0.0)[None, :]
        best = tl.max(factors * tl.maximum(value, floor), 0)
        tl.store(maxima + group * outputs + output, best, wanted)


@triton.jit
def _product_max(
    values: tl.tensor,
    weight: tl.tensor,
    maxima: tl.tensor,
    size: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    point_block: tl.constexpr,
    input_block: tl.constexpr,
    output_block: tl.constexpr,
) -> None:
    blocks = tl.cdiv(outputs, output_block)
    cloud = (tl.program_id(0) // blocks).to(tl.int64)
    output = tl.program_id(0) % blocks * output_block + tl.arange(0, output_block)
    # Outputs and points past the end repeat the last, which changes no maximum.
    weight += tl.minimum(output, outputs - 1)[:, None] * inputs
    values += cloud * size * inputs
    best = tl.full((output_block,), float("-inf"), tl.float32)
    for first in range(0, size, point_block):
        point = tl.minimum(first + tl.arange(0, point_block), size - 1)[None, :]
        products = tl.zeros((output_block, point_block), tl.float32)
        for start in range(0, inputs, input_block):
            channel = start + tl.arange(0, input_block)
            columns = tl.load(values + point * inputs + channel[:, None])
            products = tl.dot(tl.load(weight + channel[None, :]), columns, products)
        best = tl.maximum(best, tl.max(products, 1))
    tl.store(maxima + cloud * outputs + output, best.to(maxima.dtype.element_ty), output < outputs)


@triton.jit
def _nearest_by_products(
    products: tl.tensor,
    squares: tl.tensor,
    graph: tl.tensor,
    size: int,
    k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, block)
    real = index < size
    # A row's own square is left out: it does not change the order.
    distances = tl.load(squares + row // size * size + index, real, float("inf"))
    distances -= 2 * tl.load(products + row * size + index, real, 0.0)
    for rank in range(k):
        pick = tl.argmin(distances, 0, tie_break_left=True).to(tl.int32)
        tl.store(graph + row * k + rank, tl.minimum(pick, size - 1))
        distances = tl.where(index == pick, float("inf"), distances)


@triton.jit
def _gathered_max(
    values: tl.tensor,
    groups: tl.tensor,
    maxima: tl.tensor,
    total: int,
    count: int,
    size: int,
    slots: tl.constexpr,
    width: tl.constexpr,
    group_block: tl.constexpr,
    channel_block: tl.constexpr,
) -> None:
    group = (tl.program_id(0).to(tl.int64) * group_block + tl.arange(0, group_block))[:, None]
    channel = (tl.program_id(1) * channel_block + tl.arange(0, channel_block))[None, :]
    real = (group < total) & (channel < width)
    best = tl.full((group_block, channel_block), float("-inf"), tl.float32)
    for slot in range(slots):
        source = group // count * size + tl.load(groups + group * slots + slot, group < total, 0)
        best = tl.maximum(best, tl.load(values + source * width + channel, real, 0.0))
    tl.store(maxima + group * width + channel, best, real)
