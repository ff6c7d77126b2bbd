"""The settings of the process: from `configure`, else from the environment, else by default."""

import functools
import os
import re
from pathlib import Path

from stoker.runtime import machine
from stoker.runtime.launchers import local_ranks


def configure(
    *,
    memory: int | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    mmap: bool | None = None,
    disk: int | str | None = None,
) -> None:
    """Change settings for this process and those that it starts. `None` leaves one as it is.

    Args:
        memory: The budget for caches and read-ahead, in bytes or as text such as `"8GB"`.
        cache_dir: The folder for what Stoker keeps on disk.
        mmap: `False` reads every file with system calls. That is slower, but survives a file that
            is truncated in the middle of a read.
        disk: The cap on the cache folder, in the same form as `memory`.
    """
    # The environment holds the settings, so that spawned workers have them too.
    if memory is not None:
        os.environ["STOKER_MEMORY"] = str(_parse_size(str(memory), "memory"))
    if disk is not None:
        os.environ["STOKER_DISK"] = str(_parse_size(str(disk), "disk"))
    if cache_dir is not None:
        os.environ["STOKER_CACHE_DIR"] = os.path.abspath(os.path.expanduser(cache_dir))
    if mmap is not None:
        os.environ["STOKER_MMAP"] = str(int(mmap))


def memory() -> int:
    """Return this process's budget in bytes: by default, its share of half the free memory."""
    text = os.environ.get("STOKER_MEMORY")
    if text:
        return _parse_size(text, "STOKER_MEMORY")
    return _default_memory() // local_ranks()  # a script may start its ranks after opening a table


def disk() -> int | None:
    """The cap on the cache folder, if the user has set one."""
    text = os.environ.get("STOKER_DISK")
    return _parse_size(text, "STOKER_DISK") if text else None


def cache_dir() -> Path:
    import platformdirs

    chosen = os.environ.get("STOKER_CACHE_DIR") or platformdirs.user_cache_dir("stoker")
    return Path(chosen).expanduser()


def may_map() -> bool:
    """Return whether files may be read through memory maps."""
    return _is_on("STOKER_MMAP")


def may_optimize() -> bool:
    """Return whether datasets and transforms may be run in other ways than as they are written."""
    return _is_on("STOKER_OPTIMIZE")


def _is_on(name: str) -> bool:
    return os.environ.get(name, "1").lower() not in ("0", "false", "no")


def size_text(size: float) -> str:
    """A number of bytes for people to read."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


@functools.cache
def _default_memory() -> int:
    return machine.free_memory() // 2


@functools.cache
def _parse_size(text: str, name: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise ValueError(f"{name} must be a number of bytes or a size such as '8GB', not {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
