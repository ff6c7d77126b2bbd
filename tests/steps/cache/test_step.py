"""Caches in memory and on disk."""

import os
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.runtime import settings
from stoker.storage import cache_folder
from tests.steps.helpers import WORKERS
from tests.support import counting, ids, run_script, same


def varied(row):
    n = int(row["i"])
    return {
        "i": n,
        "x": np.full((2, 2), n, "f2"),
        "run": np.arange(n % 3),
        "grid": np.ones((n % 2 + 1, n % 3 + 1)),
        "text": "é" * n,
        "blob": bytes(n),
        "record": {"n": [n]},
    }


def cached_sum(path, source, disk=True):
    namespace = {"np": np, "__name__": "user"}
    exec(source, namespace)
    with stoker.open(path).map(namespace["f"]).cache(disk=disk) as table:
        return int(table["data"][:].sum())


BUILD = """
    import os, signal, sys, time, numpy as np, stoker
    def work(row):
        if row["i"] == 300:
            print("built", flush=True)
            os.kill(os.getpid(), signal.SIGTERM) if sys.argv[1] == "die" else time.sleep(2)
        return {"i": row["i"] * 2}
    print(stoker.open({"i": np.arange(400)}).map(work).cache(disk="v1")["i"][:].sum())
"""


@pytest.mark.parametrize(("disk", "memory"), [(False, "1GB"), (False, 0), (True, "1GB")])
def test_a_cache_gives_the_same_rows(disk, memory):
    stoker.configure(memory=memory)
    table = counting(300).map(varied).join({"words": [["a"] * (n % 3) for n in range(300)]})
    cached = table.cache(disk=disk)
    for row in (299, 0, 4):
        same(cached[row], table[row])
    # Windows cannot unlink a temporary file while it is mapped.
    left = [
        x for x in cache_folder.entries() if sys.platform != "win32" or x.path.suffix != ".partial"
    ]
    assert cached["_index"][7] == 7 and bool(left) == disk


@pytest.mark.parametrize("options", WORKERS)
def test_later_epochs_skip_the_work(tmp_path, options):
    def work(row):
        with open(tmp_path / "log", "a") as log:
            log.write(".")
        return row

    loader = stoker.DataLoader(counting(600).map(work).cache(), 64, True, **options)
    assert sorted(ids(loader)) == list(range(600))
    calls = len((tmp_path / "log").read_text())
    assert sorted(ids(loader)) == list(range(600))
    assert len((tmp_path / "log").read_text()) == calls < 700


def test_a_disk_cache_is_kept_until_its_source_or_its_function_changes(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(4))
    source = "K = 2\ndef g(x): return np.add(x, K)\nf = lambda row: {'data': g(row['data']) * 1}"
    assert cached_sum(path, source) == 14
    [first] = cache_folder.entries()
    assert cached_sum(path, source) == 14 and [entry.path for entry in cache_folder.entries()] == [
        first.path
    ]
    for old, new, total in [("K = 2", "K = 3", 18), ("add", "multiply", 12), ("* 1", "* 2", 28)]:
        assert cached_sum(path, source.replace(old, new)) == total
    times = path.stat()
    np.save(path, np.arange(4) + 1)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert cached_sum(path, source) == 18


def test_it_does_not_guess_about_a_function_that_reads_elsewhere(tmp_path, caplog):
    np.save(path := tmp_path / "a.npy", np.zeros(1))
    source = f"f = lambda row: {{'data': np.load({str(tmp_path / 'k.npy')!r})}}"
    for value in (1, 2):
        np.save(tmp_path / "k.npy", value)
        assert cached_sum(path, source) == value
        assert cached_sum(path, source, "label") == 1
    assert "cannot tell" in caplog.text and cached_sum(path, source, "next label") == 2


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:9] + b"?" + data[10:], lambda data: b""]
)
@pytest.mark.parametrize("name", ["0.bin", "entry.json"])
def test_a_damaged_cache_is_rebuilt(damage, name):
    counting(50).cache(disk=True)[0]
    path = cache_folder.entries()[0].path / name
    path.write_bytes(damage(path.read_bytes()))
    assert counting(50).cache(disk=True)["i"][:].tolist() == list(range(50))


@pytest.mark.slow
def test_after_a_kill_two_processes_build_one_cache(tmp_path):
    assert run_script(tmp_path, BUILD, "die", check=False).stdout == "built\n"
    assert [entry.about for entry in cache_folder.entries()] == ["unfinished or damaged"]
    outputs = []

    def run(name):
        (folder := tmp_path / name).mkdir()
        outputs.append(run_script(folder, BUILD, "live").stdout)

    threads = [threading.Thread(target=run, args=(name,)) for name in "ab"]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    assert sorted(outputs) == ["159600\n", "built\n159600\n"]
    assert len(list(settings.cache_dir().glob("*/entry.json"))) == 1


@pytest.mark.parametrize("disk", [False, "v1"])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("values", [["a"] * 300 + [None, "b"], [[]] * 300 + [["a"], ["b", "c"]]])
def test_text_whose_last_rows_are_unlike_the_first(tmp_path, values, mapped, disk):
    stoker.configure(memory="50kB")  # so that the cache fills in slices
    pq.write_table(pa.table({"s": values}), tmp_path / "a.parquet", row_group_size=50)
    table = stoker.open(tmp_path / "a.parquet")
    table = table.map(lambda row: row) if mapped else table
    assert table["s"][:].tolist() == table.cache(disk)["s"][:].tolist() == values
