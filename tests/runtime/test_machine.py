"""Ranks under each launcher, and systems that lack what Linux has."""

import errno
import gc
import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import stoker
from stoker.runtime import launchers, machine, settings
from stoker.storage import cache_folder
from tests.support import counting, run_script

linux = pytest.mark.skipif(sys.platform != "linux", reason="imitates other systems on Linux")


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ("", 1),
        ("WORLD_SIZE=8 RANK=3", 1),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=8 LOCAL_RANK=0", 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=3", 3),
        ("MPI_LOCALNRANKS=6", 6),
        ("SLURM_NTASKS_PER_NODE=4", 4),
        ("SLURM_PROCID=8 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3", 3),
        ("SLURM_PROCID=5 SLURM_NODEID=1 SLURM_TASKS_PER_NODE=4(x2),3", 4),
        ("SLURM_PROCID=0 SLURM_TASKS_PER_NODE=16 ENVIRONMENT=BATCH", 1),
        ("LOCAL_RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", 2),
        ("LOCAL_RANK=1 WORLD_SIZE=32 NODE_RANK=2 MASTER_ADDR=node0", 8),
    ],
)
def test_local_ranks(monkeypatch, environment, ranks):
    whole = settings.memory()
    monkeypatch.setattr(launchers, "_gpus", lambda: 8)
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in environment.split()))
    assert (launchers.local_ranks(), settings.memory()) == (ranks, whole // ranks)


@pytest.mark.parametrize(
    ("mask", "job", "cpus"),
    [(64, 64, 16), (16, 64, 16), (32, 64, 16), (16, 16, 4), (4, 16, 4)],
    ids=["unbound", "bound", "bound to a socket", "in a job", "bound in a job"],
)
def test_an_affinity_mask_is_divided_once(monkeypatch, mask, job, cpus):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(mask)), raising=False)
    monkeypatch.setattr(machine, "_cpuset", lambda: frozenset(range(job)))
    monkeypatch.setattr(machine, "_cpu_quota", lambda: 64)
    assert machine.cpus() == cpus


def test_a_cgroups_high_mark_and_cpuset(tmp_path, monkeypatch):
    files = {"self": "0::/", "memory.max": "max", "memory.high": "900", "memory.stat": "anon 100"}
    for name, text in (files | {"cpuset.cpus.effective": "0-2,7"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "self")
    assert (machine.free_memory(), machine._cpuset.__wrapped__()) == (800, {0, 1, 2, 7})


@pytest.mark.parametrize(
    ("membership", "limit", "stat"),
    [
        ("0::/", "memory.max", "anon 100 file 500 shmem 300"),
        ("4:memory:/", "memory/memory.limit_in_bytes", "shmem 7 total_rss 100 total_shmem 300"),
    ],
)
def test_a_cgroups_shared_memory_is_used(tmp_path, monkeypatch, membership, limit, stat):
    (tmp_path / "memory").mkdir()
    (tmp_path / "self").write_text(membership)
    (tmp_path / limit).write_text("900")
    (tmp_path / limit).with_name("memory.stat").write_text(stat)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "self")
    assert machine.free_memory() == 500


@linux
@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_lightnings_ranks_share_the_machine(tmp_path, strategy):
    code = f"""
        import lightning
        from stoker.runtime import settings
        whole = settings.memory()
        def report(fabric):
            fabric.print(round(whole / settings.memory()), flush=True)
        lightning.Fabric(accelerator="cpu", devices=2, strategy="{strategy}").launch(report)
    """
    assert run_script(tmp_path, code, env={"GLOO_SOCKET_IFNAME": "lo"}).stdout.split()[-1] == "2"


@linux
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_flock(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)
    assert [counting(3).cache(disk=True)[2]["i"] for _ in range(2)] == [2, 2]
    [entry] = cache_folder.entries()
    assert cache_folder.remove(entry) and not cache_folder.entries()

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [7]
    real = h5py.File.__init__
    monkeypatch.setattr(
        h5py.File, "__init__", lambda *a, **k: real(*a, **k) if k or len(a) < 3 else refuse()
    )
    assert stoker.open(tmp_path / "a.h5")[0]["x"] == 7


@linux
def test_no_mapped_cache_file_has_to_be_deleted(tmp_path, monkeypatch):
    def unlink_as_on_windows(path, *arguments, real=os.unlink, **options):
        if str(path) in Path("/proc/self/maps").read_text():
            raise PermissionError(errno.EACCES, "in use")
        real(path, *arguments, **options)

    monkeypatch.setattr(os, "unlink", unlink_as_on_windows)
    np.save(tmp_path / "0.npy", np.ones(2)), (tmp_path / "1.npy").touch()

    def table():  # a cache with bad rows is rebuilt each time
        return stoker.open(tmp_path, rows="file").cache(disk=True)

    held = table()
    assert held[0]["data"][0] == table()[0]["data"][0] == held[0]["data"][0] == 1
    assert not cache_folder.remove(cache_folder.entries()[0])
    del held
    gc.collect()
    assert table()[0]["data"][0] == 1
    gc.collect()
    assert cache_folder.remove(cache_folder.entries()[0])
