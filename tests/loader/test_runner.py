"""The threads, the budget and the buffers behind a loader over a table."""

import gc
import io
import os
import sys
import threading
import time
import tracemalloc
from collections import Counter
from itertools import repeat

import numpy as np
import pytest
import torch

import stoker
from stoker.runtime import machine, progress
from stoker.runtime.threads import current_pool, parallel_map
from tests.support import Counted, counting, ids, numbers, same, stoker_threads, write_h5

X = numbers(3000, 256)


@pytest.fixture(autouse=True)
def whole_budget():
    gc.collect()  # tables of earlier tests may still hold some


@pytest.fixture
def table(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"x": X}, chunks=(500, 32), compression="gzip")
    return stoker.open(path).select({"x": "x", "i": "_index"})


def check(batches, length=3000):
    assert sorted(ids(batches)) == list(range(length))
    for batch in batches:
        same(batch["x"].numpy(), X[batch["i"].numpy()])


@pytest.mark.parametrize("memory", [0, "500kB", "1GB"])
def test_all_batches_can_be_kept_and_depend_on_nothing_but_the_seed(table, memory):
    stoker.configure(memory=memory)
    runs = [list(stoker.DataLoader(table, 200, True, seed=3, threads=n)) for n in (1, None)]
    for batches in runs:
        check(batches)
    assert ids(runs[0]) == ids(runs[1]) == ids(stoker.DataLoader(counting(3000), 7, True, seed=3))


def test_a_view_keeps_its_memory_from_being_used_again(table):
    views = [
        (batch["x"][3:5, 1:].numpy()[1:], batch["i"][4].item())
        for batch in stoker.DataLoader(table, 100, True)
    ]
    list(stoker.DataLoader(table, 100, True))
    for view, row in views:
        same(view, X[row : row + 1, 1:])


def test_each_chunk_is_decoded_once_a_run_and_the_user_is_told_once(caplog):
    source = Counted(X, (300, 256))
    table = stoker.open({"x": source, "i": np.arange(3000)})
    source.reads.clear()  # of the one value that showed its type
    check(list(stoker.DataLoader(table, 32, True)))
    assert len(source.reads) == 10 and not caplog.text
    stoker.configure(memory=X.nbytes // 3)
    loader = stoker.DataLoader(table, 32, True)
    for _ in range(2):
        source.reads.clear()
        check(list(loader))
        assert 30 <= len(source.reads) <= 50
    assert caplog.text.count('cache(disk=True) or shuffle="block"') == 1


def test_a_block_shuffle_decodes_each_chunk_once_whatever_the_budget():
    source, orders = Counted(X, (50, 256)), []
    for memory in (X.nbytes // 6, "1GB"):
        stoker.configure(memory=memory)
        table = stoker.open({"x": source, "i": np.arange(3000)})
        source.reads.clear()
        batches = list(stoker.DataLoader(table, 32, "block", seed=0))
        check(batches)
        assert set(Counter(source.reads).values()) == {1}
        orders.append(ids(batches))
    assert orders[0] == orders[1]


def test_memory_stays_near_the_budget_when_some_batches_are_kept():
    x = np.zeros((40_000, 1024), "f4")
    stoker.configure(memory="24MB")
    loader = stoker.DataLoader(stoker.open({"x": Counted(x, (500, 1024))}), 64, True)
    next(iter(loader))
    tracemalloc.start()
    kept = [batch for number, batch in enumerate(loader) if number % 60 == 0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(kept) == 11 and peak < 60e6 < x.nbytes / 2


def test_leaving_a_loop_stops_the_threads(table):
    gc.collect()
    loader = stoker.DataLoader(table, 8, True)
    gc.disable()
    try:
        for _ in loader:
            assert stoker_threads(0)
            break
        assert not stoker_threads()
    finally:
        gc.enable()


def test_two_iterators_at_once(table):
    loader = stoker.DataLoader(table, 64, True, seed=0)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    check(first), check(second)
    assert ids(first) != ids(second)


@pytest.mark.posix
def test_a_fork_in_mid_epoch(table):
    iterator = iter(stoker.DataLoader(table, 16, True))
    begun = [next(iterator)]
    if (child := os.fork()) == 0:
        try:
            check(begun + list(iterator))
            check(list(stoker.DataLoader(table, 16, True)))
            os._exit(0)
        finally:
            os._exit(1)
    check(begun + list(iterator))
    assert os.waitpid(child, 0)[1] == 0


def test_the_iterator_goes_on_after_a_bad_batch():
    iterator = iter(stoker.DataLoader(counting(9), batch_sampler=[[0], [99], [-1, 2]]))
    assert ids([next(iterator)]) == [0]
    with pytest.raises(IndexError, match="99"):
        next(iterator)
    assert ids(iterator) == [8, 2]


def test_samplers_without_batching():
    assert [
        b["i"].tolist()
        for b in stoker.DataLoader(counting(9), None, sampler=[3, slice(0, 2), [8, 1]])
    ] == [3, [0, 1], [8, 1]]
    same(
        list(stoker.DataLoader(counting(2), None)), [{"i": torch.tensor(0)}, {"i": torch.tensor(1)}]
    )
    assert list(stoker.DataLoader(counting(0), 4)) == []


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(table, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "DELAY", 0)
    table[:]
    assert ("Decoding x" in screen.getvalue()) == terminal == bool(screen.getvalue())


def test_explain_and_stats(table):
    loader = stoker.DataLoader(table, 1000)
    assert "x: float32[256]: chunks of (500, 32), deflate" in loader.explain()
    assert "3.07 MB decoded for 1.02 MB delivered" in loader.explain()
    for _ in loader:
        time.sleep(0.01)
    stats = loader.stats()
    assert (stats["rows"], stats["batches"]) == (3000, 3) and 0 < stats["waiting"] < 1
    assert "rows/s" in str(stats)


@pytest.mark.timeout(60)
def test_ctrl_c_does_not_wait_for_another_threads_long_item(monkeypatch):
    monkeypatch.setattr(machine, "cpus", lambda: 2)
    main, begun = threading.current_thread(), threading.Event()

    def work(_):
        if threading.current_thread() is main:
            begun.wait()
            raise KeyboardInterrupt
        with current_pool() as pool:
            for _ in pool.prefetch(repeat(begun.set), 2):  # endless, unless it is stopped
                pass

    with pytest.raises(KeyboardInterrupt):
        parallel_map(work, [0, 1])
