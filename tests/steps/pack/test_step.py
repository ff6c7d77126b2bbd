"""Packing, of tables and of streams. Every token is numbered, so that each can be traced."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.streams import packing as stream_packing
from tests.support import documents, same


def pieces_of(batch):
    """The pieces of packed rows, after checking their ids and their padding."""
    found = []
    names = ("ids", "position_ids", "segment_ids")
    for tokens, positions, segments in zip(*(np.asarray(batch[n]) for n in names), strict=True):
        used = np.count_nonzero(segments)
        assert used and not tokens[used:].any() and not positions[used:].any()
        assert segments[0] == 1 and set(np.diff(segments[:used])) <= {0, 1}
        for segment in range(1, segments.max() + 1):
            found.append(tokens[segments == segment].tolist())
            assert positions[segments == segment].tolist() == list(range(len(found[-1])))
    return found


def write_lines(path, table):
    path.write_text("".join(json.dumps({"ids": row.tolist()}) + "\n" for row in table["ids"][:]))
    return path


def check(pieces, table, split):
    whole = [row.tolist() for row in table["ids"][:] if len(row)]
    if not split:
        assert sorted(pieces) == whole
        return
    assert [token for piece in pieces for token in piece] == [t for row in whole for t in row]
    assert {row[0] for row in whole} <= {piece[0] for piece in pieces}


@given(st.lists(st.integers(0, 12), min_size=1, max_size=40), st.integers(1, 16), st.booleans())
def test_every_token_comes_once(lengths, length, split):
    table = documents([1, *lengths])
    length = length if split else max(length, *lengths)
    packed = table.pack("ids", length, split)
    assert packed[:]["ids"].shape == (len(packed), length)
    check(pieces_of(packed[:]), table, split)
    assert not split or len(packed) == -(-(1 + sum(lengths)) // length)


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=20), min_size=2, max_size=2),
    st.booleans(),
    st.lists(st.integers(1, 3), min_size=2, max_size=2),
    st.integers(0, 4),
)
def test_every_token_comes_once_under_mixing_ranks_and_resume(lengths, split, worlds, stop):
    parts = [documents(own, 1 + 1000 * n).pack("ids", 9, split) for n, own in enumerate(lengths)]
    table = stoker.mix(parts, [len(part) for part in parts])

    def loaders(world):
        options = {"seed": 3, "shard": "exact", "world_size": world}
        return [stoker.DataLoader(table, 2, True, rank=rank, **options) for rank in range(world)]

    batches, before = [], loaders(worlds[0])
    stop = min(stop, len(before[0]) - 1)
    for loader in before:
        batches += [batch for _, batch in zip(range(stop), loader, strict=False)]
    for loader in loaders(worlds[1]):
        loader.load_state_dict(before[0].state_dict())
        batches += list(loader)
    tokens = sorted(t for batch in batches for piece in pieces_of(batch) for t in piece)
    assert tokens == [1 + 1000 * n + t for n, own in enumerate(lengths) for t in range(sum(own))]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_streams_pack_within_a_buffer(tmp_path, monkeypatch, split, workers):
    monkeypatch.setattr(stream_packing, "_MOST_ROWS", 40)
    table = documents(np.random.default_rng(0).lognormal(2.5, 0.8, 1500).clip(0, 128))
    stream = stoker.stream(write_lines(tmp_path / "a.jsonl", table)).map(dict)
    packed = stream.pack("ids", 50 if split else 128, split)
    loader = stoker.DataLoader(packed, 7, num_workers=workers)
    batches = list(loader)
    check([piece for batch in batches for piece in pieces_of(batch)], table, split)
    assert (torch.cat([batch["segment_ids"] for batch in batches]) == 0).float().mean() < 0.02
    next(running := iter(loader)), next(running)
    (resumed := stoker.DataLoader(packed, 7)).load_state_dict(loader.state_dict())
    same(list(resumed), batches[2:])
    same(next(iter(packed.cast({"ids": "int16"})))["ids"], batches[0]["ids"][0].short().numpy())


def test_typical_documents_leave_little_padding():
    lengths = np.random.default_rng(0).lognormal(5.3, 0.8, 2000).clip(4, 2048)
    packed = documents(lengths).pack("ids", 2048)
    assert (packed["segment_ids"][:] == 0).mean() < 0.01
    assert "pack (0." in stoker.DataLoader(packed).explain()


@pytest.mark.parametrize("workers", [0, 2])
def test_aligned_fields_have_their_own_fill(workers, caplog):
    table = documents([3, 2, 4]).map(
        lambda r: {**r, "y": -r["ids"], "v": np.outer(r["ids"], [1.0, 2])}
    )
    packed = table.pack(["ids", "y", "v"], 6, value={"ids": 0, "y": -100, "v": 0})
    assert ".cache()" in caplog.text
    [batch] = stoker.DataLoader(packed.select([..., "_row", "_index"]), 2, num_workers=workers)
    assert batch["y"].tolist() == [[-1, -2, -3, -100, -100, -100], [-4, -5, -6, -7, -8, -9]]
    assert batch["v"][..., 1].tolist() == (batch["ids"] * 2).tolist()
    assert batch["_row"].tolist() == batch["_index"].tolist() == [0, 1]
    assert packed["y"][1, 2:4].tolist() == [-6, -7] and packed[[]]["v"].shape == (0, 6, 2)


@pytest.mark.parametrize("name", ["labels", "completion_mask"])
def test_what_decides_the_loss_is_not_left_out_unasked(name):
    rows = {"input_ids": [[5, 6], [7]], name: [[0, 1], [1]], "attention_mask": [[1, 1], [1]]}
    table = stoker.open(rows | {"label": [0, 1]})
    with pytest.raises(stoker.DataError, match=f"{name}.*Pack it too.*select"):
        table.pack("input_ids", 3)
    assert table.pack(["input_ids", name], 3)[name][0].tolist() == [0, 1, 1]
    assert table.select("input_ids").pack("input_ids", 3)["input_ids"][0].tolist() == [5, 6, 7]


def test_what_cannot_be_packed(tmp_path, caplog):
    path = write_lines(tmp_path / "a.jsonl", documents([2, 9, 3]))
    for source in (stoker.open(path), stoker.stream(path)):
        with pytest.raises(stoker.DataError, match=r"a.jsonl.*row 1.*is 9.*split=True.*filter"):
            list(source.pack("ids", 8))
    table = stoker.open(pa.table({"a": [[1], [2, 3]], "b": [[1], [2]], "n": [1, 2]}))
    with pytest.raises(stoker.DataError, match="row 1.*must align"):
        table.pack(["a", "b"], 8)
    assert "it has no n." in caplog.text
    with pytest.raises(stoker.DataError, match="lists of numbers"):
        table.pack("n", 8)
    with pytest.raises(ValueError, match="leave out .pad"):
        table.pad("a", 4).pack("a", 8)
    with pytest.raises(ValueError, match="cannot hold -100"):
        table.cast({"a": "u2"}).pack("a", 8, value=-100)
    shortened = documents([9] * 9).map(
        lambda r, rng: {"ids": r["ids"][: rng.integers(1, 9)]}, rng=True, ragged="ids"
    )
    with pytest.raises(ValueError, match="different draws"):
        shortened.pack("ids", 9, split=True)
    with pytest.raises(stoker.DataError, match="when it was packed"):
        list(stoker.DataLoader(shortened.pack("ids", 9)))


def test_a_state_knows_the_packing():
    table = documents([4] * 8)
    state = stoker.DataLoader(table.pack("ids", 8)).state_dict()
    with pytest.raises(ValueError, match="contents"):
        stoker.DataLoader(table.pack("ids", 9)).load_state_dict(state)


def test_a_stream_packs_and_mixes_after_steps_that_run_no_python(tmp_path):
    stream = stoker.stream(write_lines(tmp_path / "a.jsonl", table := documents([3, 2] * 300)))
    packed = stream.select(["ids"]).cast({"ids": "i4"}).pack("ids", 5)
    check([p for batch in stoker.DataLoader(packed, 64) for p in pieces_of(batch)], table, False)
    [batch] = stoker.DataLoader(stoker.mix([stream.pad("ids", 4)] * 2, [1, 1], rows=2), 2)
    assert batch["ids"].tolist() == [[1, 2, 3, 0]] * 2


def test_late_floats_in_a_stream_are_not_cut_to_ints(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"ids": [1, 2, 3]}\n' * 300_000 + '{"ids": [1.5]}')
    with pytest.raises(stoker.DataError, match="expected tokens of int64"):
        list(stoker.DataLoader(stoker.stream(path).pack("ids", 4096, split=True), 64))
