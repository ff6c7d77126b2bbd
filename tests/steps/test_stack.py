"""`stack`, against NumPy."""

import numpy as np
import pandas as pd
import pytest
import torch

import stoker
from tests.steps.helpers import count_reads
from tests.support import numbers, same


@pytest.mark.parametrize("memory", ["1GB", "1"])
def test_stack(tmp_path, monkeypatch, memory):
    monkeypatch.setenv("STOKER_MEMORY", memory)
    monkeypatch.setattr(stoker.steps.stack, "_LEAST_CHUNK", 500)
    matrix, names = numbers(300, 4), list("abcd")
    frame = pd.DataFrame(matrix, columns=names).astype({"b": "i2"}).assign(y=range(300))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=70)
    for table in (stoker.open(frame), stoker.open(tmp_path), stoker.open(frame).map(dict)):
        stacked = table.stack("x", names)
        assert list(stacked.fields) == ["y", "x"]
        for batch in stoker.DataLoader(stacked, 32, True):
            same(batch["x"].numpy(), matrix[batch["y"]])
        same(stacked["x"][5:9, ::-2], matrix[5:9, ::-2])
        same(stacked.window({"x": range(3)})["x"][[69, 4]], np.stack([matrix[69:72], matrix[4:7]]))
        assert table.stack("x", ["d", "a", "d"], torch.float16)[:]["x"].dtype == "f2"
    streamed = next(iter(stoker.DataLoader(stoker.stream(tmp_path).stack("x", names), 9)))
    same(streamed["x"].numpy(), matrix[:9])


def test_stack_reads_its_columns_once(monkeypatch):
    table = stoker.open({"a": np.arange(99), "b": np.ones(99, "i1")}).stack("x", ["a", "b"])
    table[3]
    reads = count_reads(monkeypatch)
    assert table[[7, 98]]["x"].tolist() == [[7, 1], [98, 1]] and not reads


def test_stack_refuses_to_change_a_value():
    table = stoker.open(
        {"n": [1, 2**53 + 1, 3], "f": [0.5] * 3, "t": ["a"] * 3, "v": np.ones((3, 2))}
    )
    stacked = table.stack("x", ["n", "f"])
    assert stacked[[2, 0]]["x"].tolist() == [[3, 0.5], [1, 0.5]]
    with pytest.raises(stoker.DataError, match="row 1, field 'n'.*would round"):
        stacked[1]
    with pytest.raises(stoker.DataError, match="row 1, field 'n'.*does not fit int32"):
        table.stack("x", ["f", "n"], "i4")[:]
    for name, words in (("t", "lookup"), ("v", "one fixed shape")):
        with pytest.raises(stoker.DataError, match=words):
            table.stack("x", ["f", name])
