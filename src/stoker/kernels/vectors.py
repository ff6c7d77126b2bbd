"""SIMD operations on a few values or one cache line, which LLVM compiles for any CPU.

The `stream_*` functions use non-temporal stores, which bypass the CPU's caches. Their target must
be aligned to 64 bytes. Call `native.fence` after the last of them.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from stoker.kernels.native import primitive

_BYTE, _INT = ir.IntType(8), ir.IntType(32)

LANES = 32  # the bytes that `weigh` works on at once
WEIGHT_BITS = 22  # the binary places of its weights, as in Pillow


def _load(builder: Any, address: Any, item: Any, count: int) -> Any:
    kind = ir.VectorType(item, count)
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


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
        _store(builder, args[0], _shuffle(builder, window, [index - low for index in indices]))

    return types.void(types.int64, types.int64, step), emit


@primitive
def split_quads(_: Any, target: Any, step: Any, source: Any) -> Any:
    """Of 16 groups of four bytes, write the first, second and third to rows `step` apart."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, words = args[0], _load(builder, args[2], _INT, 16)
        for _ in range(3):
            _store(builder, row, builder.trunc(words, ir.VectorType(_BYTE, 16)))
            row, words = builder.add(row, args[1]), builder.lshr(words, words.type([8] * 16))

    return types.void(types.int64, types.int64, types.int64), emit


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


@primitive
def transpose_tile(_: Any, target: Any, target_step: Any, source: Any, source_step: Any) -> Any:
    """Transpose 16 rows of 16 bytes. The steps are the distances between rows."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row_at(start: Any, step: Any, number: int) -> Any:
            return builder.add(start, builder.mul(step, step.type(number)))

        rows = [_load(builder, row_at(args[2], args[3], n), _BYTE, 16) for n in range(16)]
        halves = [
            ir.VectorType(_INT, 16)([first + at // 2 + at % 2 * 16 for at in range(16)])
            for first in (0, 8)
        ]
        for _ in range(4):  # four perfect shuffles make a transposition
            rows = [
                builder.shuffle_vector(rows[n], rows[n + 8], h) for n in range(8) for h in halves
            ]
        for number, row in enumerate(rows):
            _store(builder, row_at(args[0], args[1], number), row)

    return types.void(*[types.int64] * 4), emit


@primitive
def weigh(_: Any, target: Any, source: Any, step: Any, weights: Any, taps: Any) -> Any:
    """Write the weighted sum of `taps` runs of `LANES` bytes, rounded and clipped to bytes.

    The runs lie `step` apart, and `weights` is the address of an int32 for each.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sums = ir.VectorType(_INT, LANES)
        total = cgutils.alloca_once_value(builder, sums([1 << WEIGHT_BITS - 1] * LANES))
        with cgutils.for_range(builder, args[4]) as loop:
            run = _load(
                builder, builder.add(args[1], builder.mul(loop.index, args[2])), _BYTE, LANES
            )
            place = builder.add(args[3], builder.mul(loop.index, loop.index.type(4)))
            weight = _shuffle(builder, _load(builder, place, _INT, 1), [0] * LANES)
            product = builder.mul(builder.zext(run, sums), weight)
            builder.store(builder.add(builder.load(total), product), total)
        value = builder.ashr(builder.load(total), sums([WEIGHT_BITS] * LANES))
        for comparison, limit in (("<", sums([0] * LANES)), (">", sums([255] * LANES))):
            value = builder.select(builder.icmp_signed(comparison, value, limit), limit, value)
        _store(builder, args[0], builder.trunc(value, ir.VectorType(_BYTE, LANES)))

    return types.void(*[types.int64] * 5), emit
