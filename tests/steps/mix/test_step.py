"""Mixtures of tables and of streams."""

import json
import pickle
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.support import counting, ids, stoker_threads


def tables(sizes):
    return [stoker.open({"i": np.arange(size) + 10_000 * n}) for n, size in enumerate(sizes)]


def streams(folder, sizes):
    for n, size in enumerate(sizes):
        lines = (json.dumps({"i": 10_000 * n + i}) for i in range(size))
        (folder / f"{n}.jsonl").write_text("\n".join(lines))
        yield stoker.stream(folder / f"{n}.jsonl")


def check(found, sizes, weights):
    found, shares = np.array(found), np.array(weights) / sum(weights)
    for n, size in enumerate(sizes):
        is_own = found // 10_000 == n
        drift = np.cumsum(is_own) - shares[n] * np.arange(1, len(found) + 1)
        assert abs(drift).max() <= 1.5
        own = found[is_own]
        assert len(set(own)) == (size if weights[n] else 0)
        assert all(len(set(p)) == len(p) for p in np.split(own, range(size, len(own), size)))
    assert Counter(found)[found[-1]] == 1  # it is no longer than it must be


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 9)), min_size=1, max_size=6))
def test_shares_hold_and_rows_come_in_passes(sources):
    sizes, weights = zip((5, 1), *sources, strict=True)
    mixed = stoker.mix(tables(sizes), weights)
    check(found := mixed["i"][:], sizes, weights)
    assert mixed["_source"][:].tolist() == (found // 10_000).tolist()
    assert sorted(ids(stoker.DataLoader(mixed, 7, True))) == sorted(found)


def test_each_pass_and_seed_has_its_own_order_and_that_is_pinned():
    passes = stoker.mix([counting(20)], [1], 40)["i"][:].reshape(2, 20).tolist()
    assert passes[0] != passes[1] != list(range(20))
    assert stoker.mix([counting(20)], [1], seed=1)["i"][:].tolist() != passes[0]
    assert stoker.mix(tables([4, 3, 2]), [3, 2, 1])["i"][:].tolist() == [
        0,
        10001,
        20000,
        1,
        10000,
        2,
        3,
        10002,
        20001,
    ]


@pytest.mark.parametrize("strides", [(4, 4, 4), (4, 4, 5)])
def test_token_files_are_read_as_one_table_if_their_steps_agree(tmp_path, strides):
    parts = []
    for number, stride in enumerate(strides):
        (np.arange(50 + 9 * number, dtype="u2") + 1000 * number).tofile(tmp_path / f"{number}.bin")
        table = stoker.open(tmp_path / f"{number}.bin", dtype="u2").select({"x": "data"})
        parts.append(table.window({"x": range(5)}, stride=stride).cast({"x": "i8"}))
    mixed = stoker.mix([*parts, parts[0]], [3, 2, 1, 1])
    assert (mixed._step._fused is None) == (strides[2] == 5)
    found, apart = (mixed.select([..., "_source", name])[:] for name in ("_row", "_index"))
    assert found["_row"].tolist() == apart["_index"].tolist()
    expected = 1000 * (found["_source"][:, None] % 3) + found["_row"][:, None] + np.arange(5)
    assert found["x"].tolist() == apart["x"].tolist() == expected.tolist()


def test_ten_billion_rows_take_no_memory():
    mixed = pickle.loads(pickle.dumps(stoker.mix(tables([100, 7]), [3, 1], rows=10**10)))
    next(iter(stoker.DataLoader(mixed, 8)))
    tracemalloc.start()
    batch = next(iter(stoker.DataLoader(mixed.select("_source"), 4000, shuffle=True)))
    assert tracemalloc.get_traced_memory()[1] < 20e6
    tracemalloc.stop()
    assert abs(batch["_source"].float().mean() - 0.25) < 0.05
    assert mixed["_source"][-400:].sum() == 100


def test_names_passes_and_rows_left_out(caplog):
    web, code = tables([100, 10])
    mixed = stoker.mix({"web": web, "code": code}, {"code": 1, "web": 2}, rows=60)
    assert "60 of the 100 rows of source 'web' (60%)" in caplog.text
    assert mixed.select("_source").fields["_source"].names == ["web", "code"]
    assert "'code': 33.3% of the mixture, 2.00 passes" in stoker.DataLoader(mixed).explain()
    with pytest.raises(ValueError, match="contents"):
        other = stoker.DataLoader(stoker.mix([web, code], [1, 1], rows=60))
        other.load_state_dict(stoker.DataLoader(mixed).state_dict())
    with pytest.raises(ValueError, match="Split each source"):
        mixed.split([0.5, 0.5])
    with pytest.raises(ValueError, match="on each of its sources"):
        mixed.window({"i": [0, 1]})


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        (tables([2, 2]), [1, -1], "weight 1 is -1"),
        (tables([2, 2]), [0, 0], "all be zero"),
        (tables([2, 2]), [1], "one for each source"),
        (tables([2, 2]), [1, 1e-300], "so small"),
        (tables([2, 0]), [1, 1], "source 1 has no rows"),
        ([counting(2), counting(2).select({"j": "i"})], [1, 1], "has the fields j"),
        ([counting(2), counting(2).cast({"i": "f4"})], [1, 1], "float32.*cast"),
        ([counting(2), [1, 2]], [1, 1], "must all be tables"),
        ([], [], "no sources"),
    ],
)
def test_impossible_arguments(sources, weights, message):
    with pytest.raises((ValueError, TypeError, stoker.DataError), match=message):
        stoker.mix(sources, weights)


@pytest.mark.parametrize("sizes", [(2048, 1024, 1), (900, 5, 40)])
def test_streams_mix_as_tables_do(tmp_path, sizes):
    first, second, third = streams(tmp_path, sizes)
    mixed = stoker.mix([first.shuffle(50), second.map(dict), third], weights := [4, 2, 1])
    loader = stoker.DataLoader(mixed.select([..., "_source"]), 100, seed=0)
    batches = list(loader)
    check(found := ids(batches), sizes, weights)
    assert ids(batches, "_source") == [i // 10_000 for i in found]
    assert len(found) == len(stoker.mix(tables(sizes), weights)) == len(list(mixed))
    loader.set_epoch(0)
    next(running := iter(loader)), next(running)
    resumed = stoker.DataLoader(mixed, 100, seed=0)
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == found[200:]
    del running
    assert not stoker_threads()
    with pytest.raises(ValueError, match="steps"):
        other = stoker.DataLoader(stoker.mix([first, second, third], weights), 100, seed=0)
        other.load_state_dict(loader.state_dict())


def test_streams_on_ranks_with_rows_and_without_end(tmp_path, caplog):
    first, second = streams(tmp_path, [600, 300])
    mixed = stoker.mix([first, second], [2, 1], rows=301)
    found = [
        ids(stoker.DataLoader(mixed, 10, shard="exact", rank=rank, world_size=2)) for rank in (0, 1)
    ]
    assert len(set(found[0] + found[1])) == 301 and "after only the first" in caplog.text
    endless = stoker.mix([first.repeat(), stoker.mix([second], [1])], [1, 1])
    assert sum(row["i"] >= 10_000 for row in islice(endless, 5000)) == 2500
    with pytest.raises(stoker.DataError, match="1.jsonl.*cannot be mixed"):
        list(stoker.mix([first, second.filter(lambda row: False)], [1, 1]))
