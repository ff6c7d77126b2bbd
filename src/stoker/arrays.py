"""Names for the array types that all layers use, and arithmetic on arrays of indices."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]

SECTION = 1 << 16  # values at a time, where a temporary for all would take too much memory


def ints(values: ArrayLike) -> Ints:
    """The one form in which kernels take indices, so that each is compiled once."""
    return np.ascontiguousarray(values, np.int64)


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def offsets_of(lengths: ArrayLike) -> Ints:
    """Where each piece starts if the pieces lie end to end, and then where the last one ends."""
    lengths = ints(lengths)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def distinct(values: Ints) -> Ints:
    """`np.unique` by sorting, which is several times quicker than its hash table."""
    ordered = np.sort(values, axis=None)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])] if len(ordered) else ordered


def groups(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct label, with the ascending positions at which it stands."""
    if len(labels):
        # NumPy sorts 16-bit ints by radix, which is several times faster.
        is_narrow = len(labels) > 512 and labels.min() >= 0 and labels.max() < 1 << 16
        order = np.argsort(labels.astype(np.uint16) if is_narrow else labels, kind="stable")
        cuts = np.flatnonzero(np.diff(labels[order])) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(order)]):
            yield int(labels[order[start]]), order[start:stop]


def slices(count: int, size: int) -> list[slice]:
    """`range(count)` cut into slices of `size`, or of one if that is more."""
    size = max(size, 1)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def sections_of(values: Array) -> Iterator[Ints]:
    """Some ints as int64, a section at a time, so that a large narrow array is never widened."""
    return (ints(values[section]) for section in slices(len(values), SECTION))


def narrow_type(largest: float) -> DType:
    """The type of an array with an int for each document, of which there may be billions."""
    return np.dtype(np.int32 if largest < 2**31 else np.int64)


def histogram(values: Array, size: int) -> Ints:
    """As `np.bincount`, which would first copy narrow values to int64."""
    counts = np.zeros(size, np.int64)
    for section in sections_of(values):
        np.add.at(counts, section, 1)
    return counts


def casts_exactly(array: Array, dtype: DType) -> bool:
    """Whether no number changes. Comparing across types would round large ints on both sides."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
        same = (cast.astype(array.dtype) == array) & ((cast < 0) == (array < 0))
    return bool((same | (array != array) & (cast != cast)).all())


def spread(length: int) -> list[int]:
    """Return a few of so many rows, from the start and from all over, as a sample of them."""
    return sorted({*range(min(length, 4)), *(step * (length - 1) // 4 for step in range(5))})
