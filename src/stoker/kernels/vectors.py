"""SIMD operations on 16 values or one cache line, which LLVM compiles for any CPU.

The `stream_*` functions use non-temporal stores, which bypass the CPU's caches. Their target must
be aligned to 64 bytes. Call `native.fence` after the last of them.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from stoker.kernels.native import primitive

_BYTE, _INT = ir.IntType(8), ir.IntType(32)


def _load(builder: Any, address: Any, item: Any, count: int) -> Any:
    kind = ir.VectorType(item, count)
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store_nontemporal(builder: Any, address: Any, value: Any) -> None:
    store = builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=64)
    store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))


def _shuffle(builder: Any, vector: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(indices))(indices))


@primitive
def move_stepping(_: Any, target: Any, source: Any, step: Any) -> Any:
    """Gather 16 bytes that lie `step` apart into `target`. `step` is a constant of either sign."""
    indices = [at * step.literal_value for at in range(16)]
    low, high = min(indices), max(indices)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        window = _load(builder, builder.add(args[1], args[1].type(low)), _BYTE, high - low + 1)
        value = _shuffle(builder, window, [index - low for index in indices])
        builder.store(value, builder.inttoptr(args[0], value.type.as_pointer()), align=1)

    return types.void(types.int64, types.int64, step), emit


@primitive
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy one cache line of 64 bytes with a non-temporal store."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _store_nontemporal(builder, args[0], _load(builder, args[1], ir.IntType(64), 8))

    return types.void(types.int64, types.int64), emit


@primitive
def stream_scaled(_: Any, target: Any, source: Any, coefficients: Any) -> Any:
    """Convert 16 bytes to float32 and scale them, with a non-temporal store.

    `coefficients` is `(coarse, fine, shift)`, and `x` becomes `x * coarse + (x * fine + shift)`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        floats = ir.VectorType(ir.FloatType(), 16)
        coarse, fine, shift = (
            _shuffle(builder, builder.insert_element(floats(None), value, _INT(0)), [0] * 16)
            for value in cgutils.unpack_tuple(builder, args[2])
        )
        x = builder.uitofp(_load(builder, args[1], _BYTE, 16), floats)
        rest = builder.fadd(builder.fmul(x, fine), shift)
        _store_nontemporal(builder, args[0], builder.fadd(builder.fmul(x, coarse), rest))

    return types.void(types.int64, types.int64, types.UniTuple(types.float32, 3)), emit
