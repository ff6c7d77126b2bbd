"""Ranks that repeat a stream give its rows equally often, whatever the sizes of its files."""

import gzip
import json
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.formats.text import records
from stoker.streams import shards as stream_shards
from tests.support import ids


def write(folder, lengths, widths=None, first=0):
    folder.mkdir(exist_ok=True)
    for number, length in enumerate(lengths):
        text = "x" * (widths[number] if widths else 0)
        rows = [{"i": n, "text": text, "ids": [n + 1] * 2} for n in range(first, first + length)]
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        first += length
    return folder


def reader(path):
    with open(path) as file:
        yield from map(json.loads, file)


def on_ranks(stream, world, rows=None, field="i", **options):
    """What all ranks give, if each gives `rows` rows or as many as it has."""
    options = {"shard": "exact", "world_size": world} | options
    loaders = [stoker.DataLoader(stream, 1, rank=rank, **options) for rank in range(world)]
    return np.ravel([x for loader in loaders for x in ids(islice(loader, rows), field)])


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 30), min_size=2, max_size=6).filter(lambda sizes: sum(sizes) > 8),
    st.integers(2, 4),
    st.booleans(),
    st.sampled_from([None, reader]),
)
def test_a_round_of_passes_gives_each_row_equally_often(
    tmp_path_factory, monkeypatch, lengths, world, is_small, own_reader
):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 199)
    monkeypatch.setattr(stream_shards, "_COUNTED_BYTES", 10**6 * is_small)
    lengths = lengths + [3] * (world - len(lengths))
    stream = stoker.stream(write(tmp_path_factory.mktemp("s"), lengths), reader=own_reader)
    counts = np.bincount(on_ranks(stream.repeat(), world, sum(lengths)))
    assert counts.tolist() == [world] * sum(lengths)


@pytest.mark.parametrize("lengths", [[90, 10], [40, 40, 40], [5, 100, 15]])
def test_no_row_comes_again_before_all_have_come(tmp_path, lengths):
    stream, rows = stoker.stream(write(tmp_path, lengths)).shuffle(7), sum(lengths)
    for found in (
        on_ranks(stream.repeat(), 2, rows // 2),
        on_ranks(stream, 2, shard="equal", num_batches=rows // 2),
        on_ranks(stream, 2),
    ):
        assert sorted(found) == list(range(rows))


def test_files_of_one_size_with_other_numbers_of_rows(tmp_path):
    stream = stoker.stream(write(tmp_path, [90, 10], [0, 340]))
    assert sorted(on_ranks(stream.repeat(), 2, 50)) == list(range(100))
    (tmp_path / "0.jsonl.gz").write_bytes(gzip.compress((tmp_path / "0.jsonl").read_bytes()))
    stream = stoker.stream([tmp_path / "0.jsonl.gz", tmp_path / "1.jsonl"])
    assert sorted(on_ranks(stream.repeat(), 2, 50)) == list(range(100))


@pytest.mark.parametrize("lengths", [[50, 50], [100]])
@pytest.mark.parametrize("kept", [55, 20])
def test_a_filter_that_makes_shards_uneven(tmp_path, lengths, kept):
    stream = stoker.stream(write(tmp_path, lengths))
    for each in (stream.filter(lambda row: row["i"] < kept).repeat(), stream.repeat()):
        counts = np.bincount(on_ranks(each.filter(lambda row: row["i"] < kept), 2, 2 * kept))
        assert counts.tolist() == [4] * kept


def test_packed_rows(tmp_path):
    packed = stoker.stream(write(tmp_path, [90, 10])).pack("ids", 2).repeat()
    assert set(np.bincount(on_ranks(packed, 2, 100, "ids"))[1:]) == {4}


def test_a_mixture(tmp_path):
    first = stoker.stream(write(tmp_path / "a", [90, 10]))
    second = stoker.stream(write(tmp_path / "b", [20, 80], first=100))
    assert sorted(on_ranks(stoker.mix([first, second], [1, 1]), 2)) == list(range(200))
    counts = np.bincount(on_ranks(stoker.mix([first, second], [3, 1], rows=400), 2))
    assert counts.tolist() == [3] * 100 + [1] * 100


def test_the_workers_of_pytorchs_loader(tmp_path):
    stream = stoker.stream(write(tmp_path, [90, 10]), ["i"]).repeat()
    batches = islice(torch.utils.data.DataLoader(stream, 10, num_workers=2), 10)
    assert sorted(ids(batches)) == list(range(100))


def test_a_state_keeps_the_shards_that_it_was_saved_with(tmp_path):
    stream = stoker.stream(write(tmp_path, [18, 2]))

    def resumed(state):
        loader = stoker.DataLoader(stream, 2, shard="equal", num_batches=8, rank=1, world_size=2)
        loader.load_state_dict(state or loader.state_dict())
        return loader

    next(batches := iter(first := resumed(None)))
    state = first.state_dict()
    assert ids(resumed(state)) == ids(batches) == [*range(12, 20), *range(6)]
    del state["evens_shards"]
    assert ids(resumed(resumed(state).state_dict())) == [18, 19] * 7
