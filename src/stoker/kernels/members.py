"""Reads the same pieces from many small files, each a zip archive or else one member by itself.

Unlike other kernels, this one checks every offset that it finds in a file.
"""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.files import LSEEK, PREAD, reopen
from stoker.kernels.native import call, inline, kernel, move, start_of

PLAIN, ZIP, ZIP_WITH_FOLDER = range(3)
_HEAD = 2048  # bytes read at once from the start of a file: the first headers lie in them
_END, _ENTRY, _LOCAL = 0x06054B50, 0x02014B50, 0x04034B50
_SLASH = 47


@inline
def _number(data: Array, at: int, width: int) -> int:
    value = 0
    for i in range(width):
        value |= np.int64(data[at + i]) << 8 * i  # type: ignore[assignment]
    return value


@inline
def _same(first: Array, at: int, second: Array, start: int, count: int) -> bool:
    differences = 0
    for i in range(count):
        differences |= first[at + i] ^ second[start + i]
    return differences == 0


@inline
def _fetch(
    libc: Ints, descriptor: int, head: Array, known: int, piece: tuple[int, int, int]
) -> bool:
    target, offset, size = piece
    if offset + size <= known:
        move(target, start_of(head) + offset, size)
        return True
    return bool(call(libc[PREAD], (descriptor, target, size, offset)) == size)


@inline
def _directory(
    tail: Array, count: int, size: int, kind: int, names: Array, members: Ints, headers: Ints
) -> bool:
    """Check the archive's list of members, which is in its last `count` bytes."""
    end = count - 22
    if end < 0 or _number(tail, end, 4) != _END or _number(tail, end + 10, 2) != len(members):
        return False
    at = _number(tail, end + 16, 4) - (size - count)
    first, folder = at + 46, 0
    for member in range(len(members)):
        if at < 0 or at + 46 > end or _number(tail, at, 4) != _ENTRY:
            return False
        length, name = _number(tail, at + 28, 2), at + 46
        if name + length > end:
            return False
        if member == 0 and kind == ZIP_WITH_FOLDER:
            while folder < length and (folder == 0 or tail[name + folder - 1] != _SLASH):
                folder += 1
        if not (
            length == folder + members[member, 1]
            and _same(tail, name, tail, first, folder)
            and _same(tail, name + folder, names, members[member, 0], members[member, 1])
            and _number(tail, at + 8, 2) & 1 == 0  # not encrypted
            and _number(tail, at + 10, 2) == 0  # not compressed
            and _number(tail, at + 24, 4) == members[member, 2]
        ):
            return False
        headers[member] = _number(tail, at + 42, 4)
        at = name + length + _number(tail, at + 30, 2) + _number(tail, at + 32, 2)
    return True


@kernel
def read(
    libc: Ints,
    paths: Array,
    starts: Ints,
    kind: int,
    names: Array,
    members: Ints,
    pieces: Ints,
    done: Array,
) -> None:
    """Read the pieces of the file whose path is at `starts[i]`, if its members are as expected.

    A member is the start and the length of its name in `names`, and its size. A piece is a member,
    an offset in it, a size, and the address of an array in which it becomes row `i`.
    """
    head, local = np.empty(_HEAD, np.uint8), np.empty(30, np.uint8)
    tail = np.empty(len(names) + 384 * len(members) + 128, np.uint8)
    headers = np.zeros(len(members), np.int64)
    descriptor = -1
    for i in range(len(starts)):
        descriptor = reopen(libc, descriptor, start_of(paths) + starts[i])
        size = call(libc[LSEEK], (descriptor, 0, 2))
        known = call(libc[PREAD], (descriptor, head.ctypes.data, _HEAD, 0))
        good = known > 0 and (kind != PLAIN or size == members[0, 2])
        if good and kind != PLAIN:
            count = min(size, len(tail))
            ending = (start_of(tail), size - count, count)
            good = _fetch(libc, descriptor, head, known, ending)
            good = good and _directory(tail, count, size, kind, names, members, headers)
        member, start = -1, 0
        for piece in range(len(pieces)):
            if good and kind != PLAIN and pieces[piece, 0] != member:
                member = pieces[piece, 0]
                header = (start_of(local), headers[member], 30)
                good = _fetch(libc, descriptor, head, known, header)
                good = good and _number(local, 0, 4) == _LOCAL
                start = headers[member] + 30 + _number(local, 26, 2) + _number(local, 28, 2)
            length = pieces[piece, 2]
            wanted = (pieces[piece, 3] + i * length, start + pieces[piece, 1], length)
            good = good and _fetch(libc, descriptor, head, known, wanted)
        done[i] = good
    reopen(libc, descriptor, 0)
