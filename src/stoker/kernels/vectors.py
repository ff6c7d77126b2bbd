"""Operations on 16 values or a cache line at once, which LLVM fits to any CPU.

Those that stream write past the CPU's caches, to a target that is aligned to 64 bytes. Call
`native.fence` after the last of them.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from stoker.kernels.native import primitive

_BYTE, _INT = ir.IntType(8), ir.IntType(32)


def _load(builder: Any, address: Any, item: Any, count: int) -> Any:
    kind = ir.VectorType(item, count)
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _stream(builder: Any, address: Any, value: Any) -> None:
    store = builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=64)
    store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))


def _picked(builder: Any, vector: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(places))(places))


@primitive
def move_stepping(_: Any, target: Any, source: Any, step: Any) -> Any:
    """Copy the 16 bytes that lie a constant `step` apart, forwards or backwards."""
    places = [at * step.literal_value for at in range(16)]
    low, high = min(places), max(places)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        around = _load(builder, builder.add(args[1], args[1].type(low)), _BYTE, high - low + 1)
        value = _picked(builder, around, [place - low for place in places])
        builder.store(value, builder.inttoptr(args[0], value.type.as_pointer()), align=1)

    return types.void(types.int64, types.int64, step), emit


@primitive
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy 64 bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _stream(builder, args[0], _load(builder, args[1], ir.IntType(64), 8))

    return types.void(types.int64, types.int64), emit


@primitive
def stream_scaled(_: Any, target: Any, source: Any, line: Any) -> Any:
    """Turn 16 bytes `x` into float32: `x * line[0] + (x * line[1] + line[2])`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        floats = ir.VectorType(ir.FloatType(), 16)
        coarse, fine, shift = (
            _picked(builder, builder.insert_element(floats(None), value, _INT(0)), [0] * 16)
            for value in cgutils.unpack_tuple(builder, args[2])
        )
        x = builder.uitofp(_load(builder, args[1], _BYTE, 16), floats)
        rest = builder.fadd(builder.fmul(x, fine), shift)
        _stream(builder, args[0], builder.fadd(builder.fmul(x, coarse), rest))

    return types.void(types.int64, types.int64, types.UniTuple(types.float32, 3)), emit
