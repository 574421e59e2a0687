"""The networks' primitives on tensors. Each runs the kernel of its input's device.

No gradient flows through any of them. Those that return values are for inference.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from m40clean.ops import cpu, cpu_graph
from m40clean.ops.jit import Array
from m40clean.ops.linear import linear
from m40clean.ops.threads import each_cloud

# Products of this many bytes stay in a core's own cache between the three steps.
_CHUNK_BYTES = 1 << 20
_LIBRARY = torch.library.Library("m40clean", "DEF")


def farthest_points(points: Tensor, count: int) -> Tensor:
    """`(b, count)` int32 farthest-point indices into `(b, n, 3)` points, from index 0."""
    return torch.ops.m40clean.farthest_points(points.detach().float(), count)


def ball_query(points: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    """`(b, m, slots)` int32: the first points strictly inside the ball around each centre.

    Spare slots repeat the first hit, or hold 0 if there is none.
    """
    points, centres = points.detach().float(), centres.detach().float()
    return torch.ops.m40clean.ball_query(points, centres, radius, slots)


def nearest_graph(features: Tensor, k: int) -> Tensor:
    """`(b, n, k)` int32: each of `(b, n, c)` points' nearest, itself included; `k` is up to `n`."""
    return torch.ops.m40clean.nearest_graph(features.detach().float(), k)


def grouped_max(
    values: Tensor,
    shifts: Tensor,
    groups: Tensor,
    weight: Tensor,
    middle: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`(b, m, d)`: over each group's slots, the maximum of `weight @ relu(value - shift)`.

    `values` `(b, n, c)` and `shifts` `(b, m, c)` are float32, `groups` come from `ball_query`,
    and `weight` `(d, c)` sets the precision: float32 or bfloat16. `middle` is the weight and
    bias of one more layer with a ReLU, which comes before `weight`.
    """
    if values.is_cuda:
        return _cuda().grouped_max(values, shifts, groups, weight, middle)
    batch, count, slots = groups.shape
    outputs, inputs = len(weight), values.shape[2]
    step = max(_CHUNK_BYTES // (slots * outputs * weight.itemsize), 1)
    rows, maxima = weight.new_zeros(step * slots, inputs), weight.new_empty(batch, count, outputs)
    row_bits = _bits(rows)
    arrays = (tensor.contiguous().numpy() for tensor in (values, shifts, groups))
    for value, shift, group, best in zip(*arrays, _bits(maxima), strict=True):
        for start in range(0, count, step):
            part = slice(start, start + step)
            ends = np.empty(len(group[part]), np.int64)
            cpu.gather_slots(value, shift[part], group[part], row_bits, ends)
            hidden = rows[: rounded_up(ends[-1])]
            if middle is not None:
                hidden = linear(hidden, *middle).relu_()
            cpu.segment_max(_bits(linear(hidden, weight)), ends, best[part])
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
    """`(b, m, d)`: over each group's slots, the maximum of `factor * max(value - shift, floor)`.

    `layers` are `mix` `(8, h)`, `weight` `(d, h)` and `bias`, and a slot's factor is
    `weight @ relu([length, offset, first offset, 1] @ mix) + bias`, by its offset from the centre.
    `values` are `(b, n, d)` and `shifts` `(b, m, d)`. All is float32 but `weight`, which sets the
    precision of its product.
    """
    if values.is_cuda:
        return _cuda().related_max(points, centres, groups, layers, values, shifts, floor)
    (mix, weight, bias), (_, count, slots) = (part.contiguous() for part in layers), groups.shape
    step = max(_CHUNK_BYTES // (8 * slots * max(weight.shape)), 1)
    rows, maxima = mix.new_zeros(step * slots, mix.shape[1]), shifts.new_empty(shifts.shape)
    tensors = points, centres, groups, values, shifts
    arrays = (tensor.contiguous().numpy() for tensor in tensors)
    for cloud, around, group, value, shift, best in zip(*arrays, _bits(maxima), strict=True):
        for start in range(0, count, step):
            part = slice(start, start + step)
            ends = np.empty(len(group[part]), np.int64)
            cpu.relate_slots(cloud, around[part], group[part], mix.numpy(), rows.numpy(), ends)
            factors = linear(rows[: rounded_up(ends[-1])].to(weight.dtype), weight).float()
            by_slot = value, shift[part], group[part], ends
            cpu.scale_slots(floor, factors.numpy(), bias.numpy(), *by_slot)
            cpu.segment_max(_bits(factors), ends, best[part])
    return maxima


def gathered_max(values: Tensor, groups: Tensor) -> Tensor:
    """`(b, m, c)`: the maximum of float32 `values` `(b, n, c)` over `groups` `(b, m, slots)`."""
    if values.is_cuda:
        return _cuda().gathered_max(values, groups)
    maxima = values.new_empty(*groups.shape[:2], values.shape[2])
    for arrays in zip(*(t.contiguous().numpy() for t in (values, groups, maxima)), strict=True):
        cpu.gathered_max(*arrays)
    return maxima


def product_max(values: Tensor, weight: Tensor) -> Tensor:
    """`(b, d)`: over the points of `values` `(b, n, c)`, the maximum of `weight @ value`."""
    if values.is_cuda:
        return _cuda().product_max(values, weight)
    step = max(_CHUNK_BYTES // (len(weight) * weight.itemsize), 1)
    maxima = weight.new_empty(len(values), -(-values.shape[1] // step), len(weight))
    for cloud, best in zip(values, _bits(maxima), strict=True):
        for number, part in enumerate(cloud.split(step)):
            products = linear(part, weight)
            cpu.segment_max(_bits(products), np.array([len(part)]), best[number : number + 1])
    return maxima.amax(1)


def _farthest_points(points: Tensor, count: int) -> Tensor:
    picks = np.empty((len(points), count), np.int32)
    each_cloud(cpu.farthest_points, _planar(points), picks)
    return torch.from_numpy(picks)


def _ball_query(points: Tensor, centres: Tensor, radius: float, slots: int) -> Tensor:
    groups = np.empty((*centres.shape[:2], slots), np.int32)
    squares = np.full(len(points), radius * radius, np.float32)
    each_cloud(cpu.ball_query, _planar(points), _planar(centres), squares, groups)
    return torch.from_numpy(groups)


def _nearest_graph(features: Tensor, k: int) -> Tensor:
    graph = np.empty((*features.shape[:2], k), np.int32)
    each_cloud(cpu_graph.nearest_graph, features.contiguous().numpy(), graph)
    return torch.from_numpy(graph)


def _register(
    schema: str, on_cpu: Callable[..., Tensor], shape: Callable[..., tuple[int, ...]]
) -> None:
    """Make an index primitive an operator, which `torch.compile` calls without looking inside."""
    name = _LIBRARY.define(f"{schema} -> Tensor")
    _LIBRARY.impl(name, on_cpu, "CPU")
    _LIBRARY.impl(name, lambda *arguments: getattr(_cuda(), name)(*arguments), "CUDA")
    _LIBRARY.impl(name, lambda x, *rest: x.new_empty(shape(x, *rest), dtype=torch.int32), "Meta")


_register("farthest_points(Tensor points, int count)", _farthest_points, lambda x, m: (len(x), m))
_register(
    "ball_query(Tensor points, Tensor centres, float radius, int slots)",
    _ball_query,
    lambda _, centres, radius, slots: (*centres.shape[:2], slots),
)
_register("nearest_graph(Tensor features, int k)", _nearest_graph, lambda x, k: (*x.shape[:2], k))


def rounded_up(rows: int, step: int = 64) -> int:
    """To a multiple of `step`. Products need it: oneDNN compiles a kernel for each size."""
    return -(-int(rows) // step) * step


def _planar(points: Tensor) -> Array:
    return points.transpose(1, 2).contiguous().numpy()


def _bits(tensor: Tensor) -> Array:
    return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32).numpy()


def _cuda() -> ModuleType:
    # Triton comes with the CUDA builds of torch only.
    return import_module("m40clean.ops.cuda")
