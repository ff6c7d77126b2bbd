"""Plans over many documents: their memory, and who computes them."""

import gc
import tracemalloc
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import stoker
from stoker.order.by_length import LengthGrouping
from stoker.query import lengths as reading
from stoker.runtime import budget, settings
from stoker.steps.pack.placement import WholeDocuments
from stoker.storage import cache_folder, shared_arrays
from tests.support import same

JOBS = {
    "pack": lambda table, **o: stoker.DataLoader(table.pack("ids", 12), 32, True, seed=0, **o),
    "split": lambda table, **o: stoker.DataLoader(
        table.pack("ids", 12, True), 32, True, seed=0, **o
    ),
    "by length": lambda table, **o: stoker.DataLoader(
        table.pad("ids"), 32, True, seed=0, by_length="ids", **o
    ),
    "by number": lambda table, **o: stoker.DataLoader(
        table.pad("ids"), 32, True, seed=0, by_length="n", **o
    ),
}


def corpus(path, count, seed=0):
    lengths = np.random.default_rng(seed).integers(0, 9, count)
    offsets = np.append(0, np.cumsum(lengths)).astype("i4")
    ids = pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype="i4"))
    table = pa.table({"ids": ids, "n": lengths / 8})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    return stoker.open(path, ragged="ids")


def head(loader):
    return list(islice(loader, 3))


@pytest.fixture
def shares_few(monkeypatch):
    monkeypatch.setattr(shared_arrays, "_FEWEST_ROWS", 100)


@pytest.mark.parametrize("job", JOBS)
def test_the_peak_for_each_document(tmp_path, job):
    peaks = []
    for count in (100, 10**6, 2 * 10**6):
        table = corpus(tmp_path / f"{count}.arrow", count)
        stoker.configure(disk=0, memory="100MB")
        tracemalloc.start()
        assert len(head(JOBS[job](table, threads=1))) >= 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 10**6 <= 20


@pytest.mark.parametrize("job", JOBS)
def test_a_plan_in_memory_counts_in_the_budget(tmp_path, job):
    stoker.configure(memory="1GB")
    table, before = corpus(tmp_path / "a.arrow", 10**5), budget.free()
    next(iter(loader := JOBS[job](table, threads=1)))
    assert before - budget.free() >= 8 * 10**5
    del loader
    gc.collect()
    assert budget.free() == before


@pytest.mark.parametrize("job", ["pack", "split", "by length"])
def test_other_ranks_and_runs_map_the_first_ones_plan(tmp_path, job, shares_few, monkeypatch):
    corpus(path := tmp_path / "a.arrow", 5000)

    def rank(number):
        table = stoker.open(path, ragged="ids")
        return head(JOBS[job](table, shard="equal", rank=number, world_size=2))

    stoker.configure(disk=0)
    expected = [rank(0), rank(1)]
    assert not cache_folder.entries()
    stoker.configure(disk="1GB")
    same(rank(0), expected[0])
    for owner, name in ((reading, "Plan"), (WholeDocuments, "_fit"), (LengthGrouping, "_sort")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("it is computed again"))
    same(rank(1), expected[1])


@pytest.mark.parametrize("job", JOBS)
def test_a_plan_is_not_used_for_other_data_or_when_it_is_damaged(tmp_path, job, shares_few):
    def both_ways(table):
        found = head(JOBS[job](table))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STOKER_DISK", "0")
            same(found, head(JOBS[job](table)))

    for seed in (1, 2):
        with corpus(tmp_path / "a.arrow", 5000, seed) as table:
            both_ways(table), both_ways(table.subset(slice(None, None, -1)))
    gc.collect()
    for path in settings.cache_dir().glob("*/*.bin"):
        path.write_bytes(path.read_bytes()[::-1])
    both_ways(table)


def test_the_sorted_rows_of_past_epochs_are_deleted(tmp_path, shares_few):
    loader = JOBS["by length"](corpus(tmp_path / "a.arrow", 500).select([..., "_index"]))
    for _ in range(6):
        assert sorted(row for batch in loader for row in batch["_index"].tolist()) == [*range(500)]
    assert 1 <= sum("sorted" in entry.about for entry in cache_folder.entries()) <= 2


def test_without_a_cache_folder_the_plan_is_in_memory(tmp_path, shares_few):
    table = corpus(tmp_path / "a.arrow", 5000)
    expected = head(JOBS["pack"](table))
    stoker.configure(cache_dir=tmp_path / "a.arrow" / "no folder", disk="1GB")
    same(head(JOBS["pack"](table)), expected)
