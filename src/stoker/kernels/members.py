"""Reads the same pieces from many small files, each a zip archive or else one member by itself.

Most files take one read. It puts the largest piece straight into its row, on the guess that it
lies where it did in the file before, and what stands before and after it into two buffers.

Unlike other kernels, this one checks every offset that it finds in a file.
"""

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.kernels.files import LSEEK, PREAD, PREADV, reopen
from stoker.kernels.native import call, inline, kernel, move, start_of

PLAIN, ZIP, ZIP_WITH_FOLDER = range(3)
_MARGIN = 4096  # bytes of each of the two buffers
_END, _ENTRY, _LOCAL = 0x06054B50, 0x02014B50, 0x04034B50
_SLASH = 47

# The two buffers, a local header, the archive's end, each member's offset, and three `iovec`s.
_Scratch = tuple[Array, Array, Array, Ints, Ints]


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
def _fetch(libc: Ints, descriptor: int, vector: Ints, piece: tuple[int, int, int]) -> bool:
    """Take bytes from those that have been read if they are among them, and else from the file."""
    target, offset, size = piece
    if offset + size > vector[0, 1] + vector[1, 1] + vector[2, 1]:
        return descriptor >= 0 and bool(
            call(libc[PREAD], (descriptor, target, size, offset)) == size
        )
    for i in range(3):
        low, high = max(offset, 0), min(offset + size, vector[i, 1])
        if low < high:
            move(target, vector[i, 0] + low, high - low)
            target += high - low
        offset -= vector[i, 1]
    return True


@inline
def _read_start(libc: Ints, descriptor: int, vector: Ints) -> int:
    """Fill three `iovec`s and cut them to what they got. Returns the file's size, or -1."""
    left = size = call(libc[PREADV], (descriptor, start_of(vector), 3, 0))
    for i in range(3):
        vector[i, 1] = min(vector[i, 1], max(left, 0))
        left -= vector[i, 1]
    if vector[2, 1] == _MARGIN:
        size = call(libc[LSEEK], (descriptor, 0, 2))
    return size  # type: ignore[no-any-return]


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


def read(
    libc: Ints, paths: Array, starts: Ints, kind: int, names: Array, members: Ints, pieces: Ints
) -> Array:
    """Read the pieces of the file whose path is at `starts[i]`, if its members are as expected.

    A member is the start and the length of its name in `names`, and its size. A piece is a member,
    an offset in it, a size, and the address of an array in which it becomes row `i`. There is at
    least one piece. Returns for each file whether it was read.
    """
    done, unloaded = np.zeros(len(starts), bool), np.empty((0, 2), np.int64)
    scratch = _scratch(names, members)
    _read(libc, paths, starts, unloaded, kind, names, members, pieces, scratch, done)
    return done


def extract(loaded: Ints, kind: int, names: Array, members: Ints, pieces: Ints) -> Array:
    """Like `read`, for files in memory. Each row of `loaded` is an address and a size."""
    done, no_files = np.zeros(len(loaded), bool), (ints([]), np.empty(0, np.uint8), ints([]))
    _read(*no_files, loaded, kind, names, members, pieces, _scratch(names, members), done)
    return done


def _scratch(names: Array, members: Ints) -> _Scratch:
    margins, local = np.empty(2 * _MARGIN, np.uint8), np.empty(30, np.uint8)
    tail = np.empty(len(names) + 384 * len(members) + 128, np.uint8)
    return margins, local, tail, np.zeros(len(members), np.int64), np.zeros((3, 2), np.int64)


@kernel
def _read(
    libc: Ints,
    paths: Array,
    starts: Ints,
    loaded: Ints,
    kind: int,
    names: Array,
    members: Ints,
    pieces: Ints,
    scratch: _Scratch,
    done: Array,
) -> None:
    margins, local, tail, headers, vector = scratch
    vector[0, 0], vector[2, 0] = start_of(margins), start_of(margins) + _MARGIN
    largest, guess, descriptor = 0, _MARGIN, -1
    for piece in range(len(pieces)):
        if pieces[piece, 2] > pieces[largest, 2]:
            largest = piece
    for i in range(len(done)):
        if len(loaded):
            size = loaded[i, 1]
            vector[0, 0], vector[0, 1] = loaded[i, 0], size
        else:
            descriptor = reopen(libc, descriptor, start_of(paths) + starts[i])
            vector[0, 1], vector[2, 1] = min(guess, _MARGIN), _MARGIN
            vector[1, 0] = pieces[largest, 3] + i * pieces[largest, 2]
            vector[1, 1] = pieces[largest, 2] if guess < _MARGIN else 0
            size = _read_start(libc, descriptor, vector)
        good = size > 0 and (kind != PLAIN or size == members[0, 2])
        if good and kind != PLAIN:
            count = min(size, len(tail))
            good = _fetch(libc, descriptor, vector, (start_of(tail), size - count, count))
            good = good and _directory(tail, count, size, kind, names, members, headers)
        member, start = -1, 0
        for piece in range(len(pieces)):
            if good and kind != PLAIN and pieces[piece, 0] != member:
                member = pieces[piece, 0]
                good = _fetch(libc, descriptor, vector, (start_of(local), headers[member], 30))
                good = good and _number(local, 0, 4) == _LOCAL
                start = headers[member] + 30 + _number(local, 26, 2) + _number(local, 28, 2)
            offset, length = start + pieces[piece, 1], pieces[piece, 2]
            if good and piece == largest:
                guess = offset
                if offset == vector[0, 1] and length == vector[1, 1]:
                    continue
                vector[1, 1] = vector[2, 1] = 0  # the row is about to be overwritten
            target = pieces[piece, 3] + i * length
            good = good and _fetch(libc, descriptor, vector, (target, offset, length))
        done[i] = good
    reopen(libc, descriptor, 0)
