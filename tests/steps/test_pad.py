"""`pad`, to one length or to a batch's longest row."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.steps.helpers import count_reads
from tests.support import same


def test_pad_of_several_fields():
    table = stoker.open({"ids": [[1, 2, 3], [4]], "labels": [[5, 6, 7], [8]], "other": [[1], [2]]})
    padded = table.pad(["ids", "labels"], mask="m", side="left", multiple=4)
    batch = padded[:]
    assert batch["ids"].tolist() == [[0, 1, 2, 3], [0, 0, 0, 4]]
    assert batch["labels"].tolist() == [[-100, 5, 6, 7], [-100, -100, -100, 8]]
    same(batch["m"], batch["ids"] > 0)
    assert table.pad("ids", 2, side="left")["ids"][:].tolist() == [[1, 2], [0, 4]]
    with pytest.raises(stoker.DataError, match="row 0, field 'other'.*one mask"):
        table.pad(["ids", "other"], mask="m")[:]


@pytest.mark.parametrize("side", ["left", "right"])
def test_batches_that_are_read_together_are_each_padded_to_their_own_longest(monkeypatch, side):
    rows = [list(range(1, n % 37 + 2)) for n in range(999)]
    table = stoker.open({"i": np.arange(999), "r": rows}).pad("r", mask="m", side=side)
    reads = count_reads(monkeypatch)
    batches = list(stoker.DataLoader(table, 5, True))
    assert len(reads) < 20
    for batch in batches:
        own = [torch.tensor(rows[i]) for i in batch["i"]]
        same(batch["r"], torch.nn.utils.rnn.pad_sequence(own, True, padding_side=side))
        same(batch["m"], batch["r"] > 0)


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=5),
    st.sampled_from([0, 1, 2, -1]),
    st.sampled_from([None, 4]),
    st.sampled_from(["left", "right"]),
)
def test_any_axis_is_padded_like_the_first(lengths, axis, length, side):
    rows = [np.arange(6 * n).reshape(n, 2, 3) for n in lengths]
    moved = stoker.open({"n": range(len(rows))}).map(
        lambda row: {"x": np.moveaxis(rows[row["n"]], 0, axis)}
    )
    plain = stoker.open({"x": rows}, ragged="x")
    options = {"length": length, "value": -1, "mask": "mask", "side": side}
    loaders = (
        stoker.DataLoader(table.pad("x", axis=at, **options), 2)
        for table, at in ((moved, axis), (plain, 0))
    )
    for found, expected in zip(*loaders, strict=True):
        same(found["x"], expected["x"].movedim(1, axis % 3 + 1))
        same(found["mask"], expected["mask"])


def test_an_axis_that_rows_lack_is_refused():
    with pytest.raises(ValueError, match="no axis 1"):
        stoker.open({"x": [[1], [2, 3]]}).pad("x", axis=1)
