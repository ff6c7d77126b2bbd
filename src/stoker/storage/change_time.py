"""Gives a file's size and times, with the time of its last change, which no copy can preserve."""

import errno
import os
import stat
import sys
import time
from contextlib import suppress

_FINE_TICK, _COARSE_TICK = 20 * 10**6, 3 * 10**9  # nanoseconds. FAT has times in steps of 2 s.

if sys.platform == "win32":  # where `st_ctime` is the time of creation
    import _winapi
    import ctypes

    _READ_ATTRIBUTES, _SHARE_ALL, _ALSO_FOLDERS = 0x80, 7, 0x02000000
    _BASIC_INFO, _STANDARD_INFO = 0, 1
    _UNIX_EPOCH = 116_444_736_000_000_000  # in Windows' ticks of 100 ns

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _create, _query = _kernel.CreateFileW, _kernel.GetFileInformationByHandleEx
    _handle, _word = ctypes.c_ssize_t, ctypes.c_uint32
    _create.argtypes = [ctypes.c_wchar_p, _word, _word, _handle, _word, _word, _handle]
    _create.restype, _query.argtypes = _handle, [_handle, ctypes.c_int, ctypes.c_void_p, _word]

    def version_of(path: str) -> tuple[int, int, int]:
        """Return the size, and the times of the last write and the last change in nanoseconds."""
        file = _create(
            path, _READ_ATTRIBUTES, _SHARE_ALL, 0, _winapi.OPEN_EXISTING, _ALSO_FOLDERS, 0
        )
        if file == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        times, sizes = (ctypes.c_int64 * 5)(), (ctypes.c_int64 * 3)()
        try:
            if not (
                _query(file, _BASIC_INFO, times, 40) and _query(file, _STANDARD_INFO, sizes, 24)
            ):
                raise ctypes.WinError(ctypes.get_last_error())
        finally:
            _winapi.CloseHandle(file)
        written, changed = times[2], times[3] or times[2]  # FAT keeps no time of change
        return sizes[1], (written - _UNIX_EPOCH) * 100, (changed - _UNIX_EPOCH) * 100

else:

    def version_of(path: str) -> tuple[int, int, int]:
        """Return the size, and the times of the last write and the last change in nanoseconds."""
        try:
            status = os.stat(path)
        except ValueError as error:  # a name from a damaged file may have a NUL
            raise OSError(errno.ENOENT, str(error)) from error
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def settled_version_of(path: str) -> tuple[int, ...] | None:
    """Return what tells an ordinary file's content from any other, or None if nothing does."""
    try:
        status = os.stat(path)
        size, written, changed = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if sys.platform == "win32":
            size, written, changed = version_of(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode) or not size or not is_settled(changed, status.st_ino):
        return None
    return status.st_dev, status.st_ino, size, written, changed


def is_settled(changed: int, inode: int) -> bool:
    """Whether a file's next change will show in its times.

    They advance in ticks, so a file that has only just changed could change again unnoticed.
    """
    tick = _FINE_TICK if changed % 10**9 else _COARSE_TICK
    return abs(time.time_ns() - changed) >= tick and inode not in _mapped_for_writing(changed)


_mapped: tuple[int, set[int]] = 0, set()  # up to which time of change they are known, and which


def _mapped_for_writing(changed: int) -> set[int]:
    """Return the inodes that this process can write to through a map, as far as Linux tells.

    Only the first write to a page changes a file's times, so an older file needs no new look.
    """
    global _mapped
    if changed > _mapped[0]:
        now, inodes = time.time_ns(), set[int]()
        with suppress(OSError), open("/proc/self/maps", "rb") as maps:
            inodes = {int(line.split()[4]) for line in maps if b" rw-s " in line}
        _mapped = max(now - _FINE_TICK, changed), inodes
    return _mapped[1]
