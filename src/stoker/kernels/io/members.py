"""Reads the same pieces from many small files, which are zip archives or plain files.

A plain file counts as an archive with one member. Most files take one `preadv`. It reads the
largest piece straight into its row of the output, on the guess that the piece has the same offset
as in the previous file, and the bytes before and after it into two buffers.

Unlike other kernels, this one checks every offset that it finds in a file.
"""

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.kernels.io.files import LSEEK, PREAD, PREADV, reopen
from stoker.kernels.native import call, inline, kernel, move, start_of

PLAIN, ZIP, ZIP_WITH_FOLDER = range(3)
_MARGIN = 4096  # bytes of each of the two buffers
# Zip's signatures: the end of the central directory, an entry in it, and a member's local header.
_END, _ENTRY, _LOCAL = 0x06054B50, 0x02014B50, 0x04034B50
_SLASH = 47

# The two buffers, a local header, the archive's end, each member's offset, and three `iovec`s.
_Scratch = tuple[Array, Array, Array, Ints, Ints]


@inline
def _read_uint(data: Array, at: int, width: int) -> int:
    """Read a little-endian unsigned integer of `width` bytes."""
    value = 0
    for i in range(width):
        value |= np.int64(data[at + i]) << 8 * i  # type: ignore[assignment]
    return value


@inline
def _bytes_equal(first: Array, at: int, second: Array, start: int, count: int) -> bool:
    differences = 0
    for i in range(count):
        differences |= first[at + i] ^ second[start + i]
    return differences == 0


@inline
def _fetch(libc: Ints, descriptor: int, iovecs: Ints, piece: tuple[int, int, int]) -> bool:
    """Copy a byte range to its target: from `iovecs` if they hold it, or else from the file."""
    target, offset, size = piece
    if offset + size > iovecs[0, 1] + iovecs[1, 1] + iovecs[2, 1]:
        return descriptor >= 0 and bool(
            call(libc[PREAD], (descriptor, target, size, offset)) == size
        )
    for i in range(3):
        low, high = max(offset, 0), min(offset + size, iovecs[i, 1])
        if low < high:
            move(target, iovecs[i, 0] + low, high - low)
            target += high - low
        offset -= iovecs[i, 1]
    return True


@inline
def _read_start(libc: Ints, descriptor: int, iovecs: Ints) -> int:
    """Fill three `iovec`s and cut them to what they got. Returns the file's size, or -1."""
    left = size = call(libc[PREADV], (descriptor, start_of(iovecs), 3, 0))
    for i in range(3):
        iovecs[i, 1] = min(iovecs[i, 1], max(left, 0))
        left -= iovecs[i, 1]
    # If the last buffer is full, the file may go on. 2 is SEEK_END.
    if iovecs[2, 1] == _MARGIN:
        size = call(libc[LSEEK], (descriptor, 0, 2))
    return size  # type: ignore[no-any-return]


@inline
def _check_directory(
    tail: Array, count: int, size: int, kind: int, names: Array, members: Ints, headers: Ints
) -> bool:
    """Return whether a zip's central directory lists exactly the expected members, uncompressed.

    `tail` holds the last `count` bytes of the file, which has `size` bytes. The offset of each
    member's local header is written to `headers`.
    """
    # The end record is the last 22 bytes, unless the archive has a comment, and then it is
    # rejected. It has the number of entries at byte 10, and the directory's offset at 16.
    end = count - 22
    if end < 0 or _read_uint(tail, end, 4) != _END or _read_uint(tail, end + 10, 2) != len(members):
        return False
    at = _read_uint(tail, end + 16, 4) - (size - count)
    # An entry is 46 bytes, and then a name, an extra field and a comment, whose lengths are at
    # bytes 28, 30 and 32. The member's size is at 24, and the offset of its local header at 42.
    first, folder = at + 46, 0
    for member in range(len(members)):
        if at < 0 or at + 46 > end or _read_uint(tail, at, 4) != _ENTRY:
            return False
        length, name = _read_uint(tail, at + 28, 2), at + 46
        if name + length > end:
            return False
        if member == 0 and kind == ZIP_WITH_FOLDER:
            while folder < length and (folder == 0 or tail[name + folder - 1] != _SLASH):
                folder += 1
        if not (
            length == folder + members[member, 1]
            and _bytes_equal(tail, name, tail, first, folder)
            and _bytes_equal(tail, name + folder, names, members[member, 0], members[member, 1])
            and _read_uint(tail, at + 8, 2) & 1 == 0  # not encrypted
            and _read_uint(tail, at + 10, 2) == 0  # not compressed
            and _read_uint(tail, at + 24, 4) == members[member, 2]
        ):
            return False
        headers[member] = _read_uint(tail, at + 42, 4)
        at = name + length + _read_uint(tail, at + 30, 2) + _read_uint(tail, at + 32, 2)
    return True


def read(
    libc: Ints, paths: Array, starts: Ints, kind: int, names: Array, members: Ints, pieces: Ints
) -> Array:
    """Read the pieces of each file whose members are as expected. Return which files were read.

    The path of file `i` is at `paths[starts[i]:]`. A row of `members` is the start and the length
    of a name in `names`, and the member's size. A row of `pieces` is a member, an offset in it, a
    size, and the address of an array in which the piece becomes row `i`. There is at least one
    piece.
    """
    done, unloaded = np.zeros(len(starts), bool), np.empty((0, 2), np.int64)
    scratch = _scratch(names, members)
    _read(libc, paths, starts, unloaded, kind, names, members, pieces, scratch, done)
    return done


def extract(loaded: Ints, kind: int, names: Array, members: Ints, pieces: Ints) -> Array:
    """Do the same as `read` for files in memory. Each row of `loaded` is an address and a size."""
    done, no_files = np.zeros(len(loaded), bool), (ints([]), np.empty(0, np.uint8), ints([]))
    _read(*no_files, loaded, kind, names, members, pieces, _scratch(names, members), done)
    return done


def _scratch(names: Array, members: Ints) -> _Scratch:
    margins, local = np.empty(2 * _MARGIN, np.uint8), np.empty(30, np.uint8)
    # Room for each entry with a folder name and extra fields. A longer directory is rejected.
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
    margins, local, tail, headers, iovecs = scratch
    iovecs[0, 0], iovecs[2, 0] = start_of(margins), start_of(margins) + _MARGIN
    largest, guess, descriptor = 0, _MARGIN, -1
    for piece in range(len(pieces)):
        if pieces[piece, 2] > pieces[largest, 2]:
            largest = piece
    for i in range(len(done)):
        if len(loaded):
            size = loaded[i, 1]
            iovecs[0, 0], iovecs[0, 1] = loaded[i, 0], size
        else:
            descriptor = reopen(libc, descriptor, start_of(paths) + starts[i])
            iovecs[0, 1], iovecs[2, 1] = min(guess, _MARGIN), _MARGIN
            iovecs[1, 0] = pieces[largest, 3] + i * pieces[largest, 2]
            iovecs[1, 1] = pieces[largest, 2] if guess < _MARGIN else 0
            size = _read_start(libc, descriptor, iovecs)
        ok = size > 0 and (kind != PLAIN or size == members[0, 2])
        if ok and kind != PLAIN:
            count = min(size, len(tail))
            ok = _fetch(libc, descriptor, iovecs, (start_of(tail), size - count, count))
            ok = ok and _check_directory(tail, count, size, kind, names, members, headers)
        member, start = -1, 0
        for piece in range(len(pieces)):
            if ok and kind != PLAIN and pieces[piece, 0] != member:
                member = pieces[piece, 0]
                ok = _fetch(libc, descriptor, iovecs, (start_of(local), headers[member], 30))
                ok = ok and _read_uint(local, 0, 4) == _LOCAL
                # A local header is 30 bytes, a name and an extra field. Their lengths are at 26 and
                # 28, and may differ from those in the directory.
                start = headers[member] + 30 + _read_uint(local, 26, 2) + _read_uint(local, 28, 2)
            offset, length = start + pieces[piece, 1], pieces[piece, 2]
            if ok and piece == largest:
                guess = offset
                # If the guess was right, the piece is already in its row.
                if offset == iovecs[0, 1] and length == iovecs[1, 1]:
                    continue
                iovecs[1, 1] = iovecs[2, 1] = 0  # the row is about to be overwritten
            target = pieces[piece, 3] + i * length
            ok = ok and _fetch(libc, descriptor, iovecs, (target, offset, length))
        done[i] = ok
    reopen(libc, descriptor, 0)
