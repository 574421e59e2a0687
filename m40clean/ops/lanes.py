"""Sixteen neighbouring columns of a matrix as one value, for CPU kernels.

The compiler's own vectors pay for alias checks and remainders in every row, which costs more than
the arithmetic of a row of 32. `Lanes` stay in registers, and LLVM splits them to suit the
processor. A matrix is C-contiguous float32 or float64, or uint16 for the bits of bfloat16.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from m40clean.ops.jit import Array, exact_kernel

LANES = 16

_INT32 = ir.IntType(32)


class Lanes(types.Type):
    """They add, subtract and multiply lane by lane."""

    def __init__(self, matrix: types.Array) -> None:
        self.dtype = types.float64 if matrix.dtype == types.float64 else types.float32
        super().__init__(f"Lanes({self.dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, _vector(manager.lookup(lanes.dtype).get_value_type()))


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """The lanes from `matrix[row, column]` on; those past the row's end are 0."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, is_whole, mask = _locate(context, builder, signature, arguments)
        kind = _vector(context.get_value_type(matrix.dtype))
        found = cgutils.alloca_once(builder, kind)
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(pointer, align=1), found)
            with part:
                operands = pointer, _INT32(1), mask, kind(None)
                builder.store(_masked(builder, "load", kind, kind, operands), found)
        if matrix.dtype != types.uint16:
            return builder.load(found)
        bits = builder.shl(builder.zext(builder.load(found), _vector(_INT32)), _integers(16))
        return builder.bitcast(bits, _vector(ir.FloatType()))

    return Lanes(matrix)(matrix, types.intp, types.intp), emit


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """The reverse of `load`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, is_whole, mask = _locate(context, builder, signature, arguments)
        kind, value = _vector(context.get_value_type(matrix.dtype)), arguments[3]
        if matrix.dtype == types.uint16:
            bits = builder.add(builder.bitcast(value, _vector(_INT32)), _integers(0x8000))
            value = builder.trunc(builder.lshr(bits, _integers(16)), kind)
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(value, pointer, align=1)
            with part:
                _masked(builder, "store", kind, ir.VoidType(), (value, pointer, _INT32(1), mask))

    return types.void(matrix, types.intp, types.intp, lanes), emit


@intrinsic
def spread(_: Any, number: Any, like: Any) -> Any:
    """`number` in every lane, in the type that `load` gives for the matrix `like`."""
    lanes = Lanes(like)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeated(builder, arguments[0])

    return lanes(lanes.dtype, like), emit


@intrinsic
def where_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return then(left, right, then, otherwise), emit


@intrinsic
def bits_greater(_: Any, left: Any, right: Any) -> Any:
    """A uint16 with a 1 for each lane that is greater in `left`; the first is the lowest bit."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(">", *arguments), ir.IntType(LANES))

    return types.uint16(left, right), emit


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The place of the lowest 1 in a uint64, or 64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), emit


@exact_kernel
def aligned(rows: int, width: int, like: Array) -> Array:
    """A matrix of zeros in the type of `like`, which starts with a cache line."""
    room = np.zeros(rows * width + LANES, like.dtype)
    start = -np.int64(room.ctypes.data) // room.itemsize % LANES
    return room[start : start + rows * width].reshape(rows, width)


def linear_map(matrix: Sequence[Sequence[float]]) -> Any:
    """A function for kernels, from a tuple of lanes to `matrix` times it. Zeros cost nothing."""

    @intrinsic
    def apply(_: Any, given: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values, sums = cgutils.unpack_tuple(builder, arguments[0]), []
            for factors in matrix:
                terms = (
                    builder.fmul(value, value.type([float(factor)] * LANES), flags=["contract"])
                    for factor, value in zip(factors, values, strict=True)
                    if factor
                )
                sums.append(reduce(partial(builder.fadd, flags=["contract"]), terms))
            return context.make_tuple(builder, signature.return_type, sums)

        return types.UniTuple(given.dtype, len(matrix))(given), emit

    return apply


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return left(left, right), emit

    def on_lanes(left: Any, right: Any) -> Any:
        return apply(left, right)

    @overload(operation)
    def choose(left: Any, right: Any) -> Any:
        return on_lanes if isinstance(left, Lanes) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


def _locate(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any, Any]:
    """The lanes' address, whether all lie inside the row, and which do."""
    kind, (value, row, column) = signature.args[0], arguments[:3]
    assert kind.ndim == 2 and kind.layout == "C"
    matrix = context.make_array(kind)(context, builder, value)
    width = builder.extract_value(matrix.shape, 1)
    first = builder.gep(matrix.data, [builder.add(builder.mul(row, width), column)])
    pointer = builder.bitcast(first, _vector(context.get_value_type(kind.dtype)).as_pointer())
    left = builder.trunc(builder.sub(width, column), _INT32)
    mask = builder.icmp_signed("<", _vector(_INT32)(list(range(LANES))), _repeated(builder, left))
    return pointer, builder.icmp_signed(">=", left, _INT32(LANES)), mask


def _masked(builder: Any, access: str, kind: Any, result: Any, operands: tuple[Any, ...]) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    name = f"llvm.masked.{access}.v{LANES}{kind.element.intrinsic_name}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_vector(value.type)(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, _integers(0))


def _integers(number: int) -> Any:
    return _vector(_INT32)([number] * LANES)


def _vector(element: Any) -> Any:
    return ir.VectorType(element, LANES)
