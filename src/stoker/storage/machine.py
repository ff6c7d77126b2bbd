"""What this process may use of the machine, given its cgroup and the other local ranks."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_REMOTE = ("nfs", "cifs", "smb", "fuse", "lustre", "gpfs", "ceph", "beegfs", "9p", "afs", "weka")


def local_ranks() -> int:
    """How many ranks share this machine, as their launcher says."""
    for name in _LOCAL_RANKS:
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    return 1


def cpus() -> int:
    """The number of CPUs that this rank should keep busy."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    shared = min(allowed, _cpu_quota())
    # A launcher that pins each rank to CPUs of its own has done the dividing already.
    if shared == allowed and allowed * local_ranks() <= machine:
        return allowed
    return max(int(shared) // local_ranks(), 1)


def free_memory() -> int:
    """This rank's share of the bytes that neither the machine nor a cgroup has given away."""
    free = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            stat = _words(folder / "memory.stat")
            usage = dict(zip(stat[::2], stat[1::2], strict=False))
            # The page cache counts as used too, but gives way when memory is needed.
            free = min(free, int(limit[0]) - int(usage.get("anon") or usage.get("total_rss", "0")))
    return max(free, 0) // local_ranks()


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
