"""The cores and the memory that a process may use."""

import os

import pytest

from stoker.runtime import machine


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
