"""What this process may use of the machine, given its cgroup and the other local ranks."""

import errno
import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from stoker.runtime.launchers import local_ranks

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

# The errors by which a file system says that it has no file locks.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # the last is Linux's own ENOTSUPP

_REMOTE = ("nfs", "cifs", "smb", "fuse", "lustre", "gpfs", "ceph", "beegfs", "9p", "afs", "weka")


def cpus() -> int:
    """The number of CPUs that this rank should keep busy."""
    machine = range(os.cpu_count() or 1)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(machine)
    # What is divided is the job's CPUs. The launcher may have cut the affinity mask from those.
    job = _cpuset() if allowed <= _cpuset() else machine
    return max(min(len(allowed), int(min(len(job), _cpu_quota())) // local_ranks()), 1)


def free_memory() -> int:
    """Return the bytes that are available within the limits of the machine and of all cgroups."""
    free = psutil.virtual_memory().available
    for folder, limit in _memory_limits():
        stat = _words(folder / "memory.stat")
        usage = dict(zip(stat[::2], stat[1::2], strict=False))
        # The page cache gives way when memory is needed. Shared memory, which cgroups count as a
        # part of it, does not.
        used = int(usage.get("anon") or usage.get("total_rss", "0"))
        used += int(usage.get("total_shmem") or usage.get("shmem", "0"))
        free = min(free, limit - used)
    return max(free, 0)


def total_memory() -> int:
    """Return the most bytes that this process could allocate, if nothing else were running."""
    limits = [psutil.virtual_memory().total, *(limit for _, limit in _memory_limits())]
    total = min(limits)
    with suppress(RuntimeError):  # on Windows, if its performance counters are off
        total += psutil.swap_memory().total
    if hasattr(psutil, "RLIMIT_AS") and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        total = min(total, cap - psutil.Process().memory_info().vms)  # as set by `ulimit -v`
    return int(total)


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for folder in _cgroups("memory"):
        # Above `memory.high` a process is not killed, but is slowed to a crawl.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _words(folder / name)) and limit[0].isdigit():
                yield folder, int(limit[0])


def file_system(path: str) -> str:
    """The type of the mount that a file is on, such as "ext4", or "" if that is not known."""
    path = os.path.realpath(path)
    for point, kind in _mounts():
        if path.startswith(point.rstrip(os.sep) + os.sep):
            return kind
    return "smb" if path.startswith("\\\\") else ""


def is_remote(path: str) -> bool:
    """Whether a file is on a network or FUSE mount, where a failed read of a map is fatal."""
    kind = file_system(path)
    return any(name in kind for name in _REMOTE)


@functools.cache
def _mounts() -> list[tuple[str, str]]:
    """Mount points and their types, innermost and latest first."""
    mounts = [(m.mountpoint, m.fstype) for m in reversed(psutil.disk_partitions(all=True))]
    return sorted(mounts, key=lambda mount: -len(mount[0]))


@functools.cache
def _cpu_quota() -> float:
    quota = math.inf
    for folder in _cgroups("cpu"):
        old = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        limit = _words(folder / "cpu.max") or old
        if len(limit) == 2 and limit[0].isdigit():
            quota = min(quota, math.ceil(int(limit[0]) / int(limit[1])))
    return quota


@functools.cache
def _cpuset() -> frozenset[int]:
    """The CPUs of the innermost cgroup that has a set of them, such as a SLURM job's."""
    for folder in _cgroups("cpuset"):
        if words := _words(folder / "cpuset.cpus.effective") or _words(folder / "cpuset.cpus"):
            runs = [list(map(int, run.split("-"))) for run in words[0].split(",")]
            return frozenset(cpu for run in runs for cpu in range(run[0], run[-1] + 1))
    return frozenset()


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its parents, in both versions of cgroups."""
    for line in _words(CGROUP_MEMBERSHIP):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for part in (group, *group.parents):
                yield CGROUP_ROOT / (controller if controllers else "") / part


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
