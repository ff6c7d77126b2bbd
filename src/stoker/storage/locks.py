"""A file lock that lets one process build a cache entry while the others wait for it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stoker.runtime import machine
from stoker.runtime.threads import check_stopped


class _NoLocks(Exception):
    """The file system has no `flock`, as Lustre and NFS may be mounted."""


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Hold an entry's lock inside `with`. Yields False if the file system has no locks."""
    import filelock

    lock = None
    with suppress(_NoLocks):
        while lock is None:
            check_stopped()
            # The wait is cut into short ones, so that a request to stop is noticed.
            with suppress(filelock.Timeout):
                lock = _acquire(Path(f"{folder}.lock"), timeout=0.2)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            lock.release()


def _acquire(path: Path, timeout: float) -> Any:
    import filelock

    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=timeout)
    except (NotImplementedError, OSError) as error:
        if isinstance(error, NotImplementedError) or error.errno in machine.NO_LOCKS:
            raise _NoLocks from error
        raise
    return lock
