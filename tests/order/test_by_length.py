"""Batches of rows of like length."""

import json
import pickle

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.batch import serializing
from stoker.formats.columns.frames.columns import ArrowChunks
from tests.support import documents, ids

LENGTHS = np.random.default_rng(0).lognormal(4, 0.8, 4000).clip(1, 500).astype(int)


def padded(lengths, **options):
    return documents(lengths).pad("ids", mask="mask", **options).select([..., "_index"])


def rows_of(loader):
    return [batch["_index"].tolist() for batch in loader]


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=70),
    st.sampled_from([(4, None), (1, 24), (3, 50), (1, None)]),
    st.lists(st.integers(1, 4), min_size=3, max_size=3),
    st.sampled_from(["equal", "exact"]),
    st.booleans(),
)
def test_each_row_once_across_ranks_and_resumes(lengths, limits, worlds, shard, shuffle):
    table, (size, tokens) = padded([1, *lengths], multiple=4), limits
    options = {"by_length": "ids", "max_tokens": tokens, "shard": shard}
    found, state, could_split = [], None, True
    for turn, world in enumerate(worlds):
        steps = set()
        for rank in range(world):
            loader = stoker.DataLoader(table, size, shuffle, rank=rank, world_size=world, **options)
            if state:
                loader.load_state_dict(state)
            length = len(loader)
            batches = [b for _, b in zip(range(2 if turn < 2 else 99), loader, strict=False)]
            assert turn or len(batches) == min(length, 2)
            assert all(not tokens or batch["ids"].numel() <= tokens for batch in batches)
            assert all(len(batch["ids"]) <= size for batch in batches if size > 1 or not tokens)
            found += ids(batches, "_index")
            steps.add(len(batches))
            could_split &= any(len(batch["ids"]) > 1 for batch in batches[-1:])
            if rank == 0:
                saved = json.loads(json.dumps(loader.state_dict()))
        assert len(steps) == 1 or (shard == "exact" and not could_split)
        if (state := saved)["epoch"]:
            break
    assert set(found) == set(range(len(table)))
    assert len(found) == len(table) or (shard == "equal" and not could_split)


@pytest.mark.parametrize("options", [{"batch_size": 16}, {"max_tokens": 1024}])
def test_little_padding_new_batches_in_random_order_and_like_work(options):
    def loader(rank):
        ranks = {"shard": "equal", "rank": rank, "world_size": 2}
        return stoker.DataLoader(padded(LENGTHS), shuffle=True, by_length="ids", **options, **ranks)

    first, second = loader(0), list(loader(1))
    length, one, two = len(first), list(first), list(first)
    assert length == len(one) == len(two) == len(second) == len(first)
    assert LENGTHS.sum() / sum(batch["ids"].numel() for batch in one + second) > 0.96
    before = set(map(frozenset, rows_of(one)))
    assert sum(frozenset(rows) in before for rows in rows_of(two)) < 0.05 * length
    widths = np.array([[batch["ids"].shape[1] for batch in rank] for rank in (one, second)])
    assert abs(np.corrcoef(widths[0], range(length))[0, 1]) < 0.3
    assert np.corrcoef(*widths)[0, 1] > 0.99
    assert list(loader(0).batch_sampler) == rows_of(one)
    assert rows_of(pickle.loads(pickle.dumps(first))) == rows_of(first)


def test_a_resumed_epoch_has_the_same_batches_and_the_order_is_pinned():
    def loader(**options):
        return stoker.DataLoader(padded(LENGTHS[:12]), 3, True, by_length="ids", **options)

    assert rows_of(loader(seed=0)) == [[11, 8, 4], [10, 9, 1], [2, 3, 6], [5, 7, 0]]
    whole, resumed = loader(), loader(num_workers=2)
    next(running := iter(whole))
    resumed.load_state_dict(state := whole.state_dict())
    assert rows_of(resumed) == rows_of(running)
    with pytest.raises(ValueError, match="max_tokens: saved None, current 999"):
        loader(max_tokens=999).load_state_dict(state)


def test_drop_last_drops_other_rows_in_each_epoch():
    loader = stoker.DataLoader(
        padded(LENGTHS[:50]), 8, True, drop_last=True, by_length="ids", seed=0
    )
    epochs = [rows_of(loader) for _ in range(2)]
    assert {len(rows) for rows in epochs[0]} == {8} and len(loader) == len(epochs[0]) == 6
    assert set(np.ravel(epochs[0])) != set(np.ravel(epochs[1]))


def test_lengths_come_from_offsets_through_later_steps(monkeypatch):
    table = documents(LENGTHS[:99])
    cached = table.map(dict).cache()
    cached[0]
    chains = [
        table.cast({"ids": "i4"}).pad("ids").select({"x": "ids"}).subset(np.s_[::-1]),
        cached.subset(np.s_[::-1]).select({"x": "ids"}).pad("x", 500).map(dict),
    ]
    with monkeypatch.context() as patch:
        patch.delattr(ArrowChunks, "take"), patch.delattr(serializing.SerializedField, "take")
        loaders = [stoker.DataLoader(chain, 9, by_length="x") for chain in chains]
    for loader in loaders:
        lengths = torch.cat([batch["x"].count_nonzero(1) for batch in loader])
        assert lengths.tolist() == sorted(LENGTHS[:99], reverse=True)


class Own(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return {"ids": [index] * LENGTHS[index]}


@pytest.mark.parametrize("kind", ["own", "hugging face"])
def test_other_datasets(kind):
    dataset = Own() if kind == "own" else datasets.Dataset.from_list([Own()[n] for n in range(30)])
    options = {"by_length": "ids", "max_tokens": 400, "collate_fn": list}
    batches = list(stoker.DataLoader(dataset, shuffle=True, **options))
    assert sorted(row["ids"][0] for batch in batches for row in batch) == list(range(30))
    assert max(len(b) * max(len(row["ids"]) for row in b) for b in batches) <= 400
    assert len(batches) < 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by_length": "ids", "max_tokens": 7}, "row 1.*with padding is 8, more than max_tokens=7"),
        ({"by_length": "_file"}, "have a length"),
        ({"by_length": "idz"}, "'ids'"),
        ({"max_tokens": 9}, "name it in by_length"),
        ({"by_length": "ids", "max_tokens": 0}, "must be positive"),
        ({"by_length": "ids", "num_batches": 3}, "excludes"),
        ({"by_length": "ids", "sampler": [0]}, "excludes"),
        ({"by_length": "ids", "batch_size": None}, "needs a batch_size"),
    ],
)
def test_impossible_arguments(options, message):
    with pytest.raises((ValueError, stoker.DataError), match=message):
        stoker.DataLoader(padded([2, 7], multiple=2), **options)


@pytest.mark.parametrize("unit", [1, 0.001])
@pytest.mark.parametrize("make", [list, datasets.Dataset.from_list, "table"])
def test_a_field_of_numbers_gives_the_lengths(make, unit):
    def loader(lengths, **options):
        rows = [{"duration": int(n) * unit} for n in lengths]
        data = stoker.open(datasets.Dataset.from_list(rows)) if make == "table" else make(rows)
        return stoker.DataLoader(data, by_length="duration", **options)

    found = torch.cat([batch["duration"] for batch in loader(LENGTHS[:50], batch_size=4)])
    assert found.tolist() == [int(n) * unit for n in sorted(LENGTHS[:50], reverse=True)]
    sizes = [len(batch["duration"]) for batch in loader([3 / unit] * 7, max_tokens=9)]
    assert sizes == [3, 3, 1]
    with pytest.raises(stoker.DataError, match="row 1.*no length"):
        loader([1, -1], batch_size=2)


@given(st.lists(st.integers(0, 9), max_size=60), st.sampled_from([1, 10**7, 10**12]))
def test_without_a_shuffle_rows_come_as_a_stable_sort_gives_them(lengths, scale):
    table = stoker.open({"n": np.array(lengths, np.int64) * scale}).select([..., "_index"])
    found = ids(stoker.DataLoader(table, 4, by_length="n"), "_index")
    assert found == sorted(range(len(lengths)), key=lambda row: -lengths[row])
