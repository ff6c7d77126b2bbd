"""The user's Python on each kind of worker, and caches in memory and on disk."""

import os
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import stoker
from stoker.runtime import settings
from stoker.storage import cache_folder
from tests.support import Counted, counting, ids, numbers, run_script, same

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}]


def noisy(row, rng):
    return {"i": row["i"], "own": rng.random(), "pid": os.getpid(), "thread": threading.get_ident()}


def test_map_runs_where_the_design_says_and_draws_alike_everywhere():
    table = counting(40).map(noisy, rng=True)
    runs = [list(stoker.DataLoader(table, 4, True, seed=0, **options)) for options in WORKERS]
    assert ids(runs[0], "own") == ids(runs[1], "own") == ids(runs[2], "own")
    assert len(set(ids(runs[0], "own"))) == 40
    assert set(ids(runs[0], "thread")) == {threading.get_ident()}
    assert len(set(ids(runs[1], "pid")) - {os.getpid()}) == 2
    assert threading.get_ident() not in ids(runs[2], "thread")


def test_generators_are_independent_and_can_spawn():
    table = counting(2000).map(
        lambda row, rng: {"x": [rng.random(), *(r.random() for r in rng.spawn(2))]}, rng=True
    )
    [batch] = stoker.DataLoader(table, 2000, seed=0)
    assert len(batch["x"].unique()) == 6000 and abs(batch["x"].mean() - 0.5) < 0.02


def test_with_a_seed_global_generators_replay_and_the_users_own_are_untouched():
    table = counting(12).map(lambda row: {"x": np.random.rand() + torch.rand(()).item()})
    before = torch.get_rng_state()
    runs = [ids(stoker.DataLoader(table, 3, seed=5, num_workers=n), "x") for n in (0, 1, 2)]
    assert runs[0] == runs[1] == runs[2] and len(set(runs[0])) == 12
    same(torch.get_rng_state(), before)


def test_batched_map_gets_whole_private_batches():
    x, scratch = numbers(10, 2), np.zeros(4)

    def change(batch):
        batch["x"] += 1
        scratch[:] = batch["x"][0, 0]
        return {
            "x": batch["x"],
            "n": [len(batch["x"])] * len(batch["x"]),
            "s": scratch[: len(batch["x"])],
        }

    batches = list(
        stoker.DataLoader(
            stoker.open({"x": x}).map(change, batched=True).select([..., "_index"]), 4
        )
    )
    assert ids(batches, "n") == [4] * 8 + [2] * 2 and ids(batches, "_index") == list(range(10))
    assert (
        ids(batches, "x") == (numbers(10, 2) + 1).tolist() and ids(batches, "s")[0] == x[0, 0] + 1
    )


def test_an_empty_table_goes_through_the_same_steps():
    parts = [counting(n).map(lambda row: {"z": row["i"] * 2.0}) for n in (0, 2)]
    assert stoker.concat(parts)["z"][:].tolist() == [0, 2] and parts[0]["z"][:].shape == (0,)


def test_results_that_change_in_kind_are_errors():
    cases = {
        "row 3.*float64.*int64": lambda row: {"v": 0.5 if row["i"] == 3 else 0},
        "row 3.*returned w here": lambda row: {"w" if row["i"] == 3 else "v": 0},
        r"row 1.*\(2,\).*\(1,\).*pad": lambda row: {"v": [0] * (row["i"] + 1)},
    }
    for pattern, function in cases.items():
        with pytest.raises(stoker.DataError, match=pattern):
            counting(5).map(function)[:]
    with pytest.raises(stoker.DataError, match="keep the number of rows"):
        counting(5).map(lambda batch: {"i": batch["i"][:1]}, batched=True)[:]
    same(counting(3).map(lambda row: {"v": 1 if row["i"] else 0.5})["v"][1:], np.ones(2))


@pytest.mark.parametrize("options", WORKERS)
def test_an_error_in_map_keeps_its_type_and_place(options):
    iterator = iter(
        stoker.DataLoader(counting(6).map(lambda row: {"i": 1 // int(row["i"] - 3)}), 2, **options)
    )
    next(iterator)
    with pytest.raises(ZeroDivisionError) as caught:
        next(iterator)
    assert "row 3" in str(caught.getrepr()) and ids(iterator) == [1, 0]


def test_wide_chunks_are_decoded_once_for_all_worker_processes():
    source = Counted(numbers(200, 4), (50, 4))
    table = stoker.open({"x": source}).map(dict)
    source.reads.clear()
    assert sorted(ids(stoker.DataLoader(table, 8, True, num_workers=2), "x")) == sorted(
        source.array.tolist()
    )
    assert len(source.reads) == 4


@pytest.mark.parametrize("options", WORKERS)
def test_a_collate_fn_gets_the_rows(options):
    loader = stoker.DataLoader(
        stoker.open({"run": [[1], [2, 3]]}),
        2,
        collate_fn=lambda rows: [len(row["run"]) for row in rows],
        **options,
    )
    assert list(loader) == [[1, 2]]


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


@pytest.mark.parametrize(("disk", "memory"), [(False, "1GB"), (False, 0), (True, "1GB")])
def test_a_cache_gives_the_same_rows(disk, memory):
    stoker.configure(memory=memory)
    table = counting(300).map(varied).join({"words": [["a"] * (n % 3) for n in range(300)]})
    cached = table.cache(disk=disk)
    for row in (299, 0, 4):
        same(cached[row], table[row])
    assert cached["_index"][7] == 7 and bool(cache_folder.entries()) == disk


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


def cached_sum(path, source, disk=True):
    namespace = {"np": np, "__name__": "user"}
    exec(source, namespace)
    return int(stoker.open(path).map(namespace["f"]).cache(disk=disk)["data"][:].sum())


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


BUILD = """
    import os, signal, sys, time, numpy as np, stoker
    def work(row):
        if row["i"] == 300:
            print("built", flush=True)
            os.kill(os.getpid(), signal.SIGTERM) if sys.argv[1] == "die" else time.sleep(2)
        return {"i": row["i"] * 2}
    print(stoker.open({"i": np.arange(400)}).map(work).cache(disk="v1")["i"][:].sum())
"""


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
