"""Tables end to end."""

import pickle

import numpy as np
import pytest

import stoker
from tests.support import counting, ids, same
from tests.table.helpers import X


def test_concat(table):
    both = stoker.concat([table.subset([9, 8]), stoker.open({"y": [70], "x": X[:1]})]).select(
        [..., "_index"]
    )
    same(both[[2, 0]], {"x": X[[0, 9]], "y": np.array([70, 9]), "_index": np.array([0, 9])})
    with pytest.raises(stoker.DataError, match="table 1 has the fields i"):
        stoker.concat([table, counting(3)])
    with pytest.raises(stoker.DataError, match="float64"):
        stoker.concat([counting(3), stoker.open({"i": [0.5]})])


def test_concat_gives_the_common_string_width_whichever_rows_are_read():
    short, long = np.array([[b"a"], [b"b"]]), np.array([[b"long"], [b"er"]])
    table = stoker.concat([stoker.open({"x": short}), stoker.open({"x": long})])
    assert table.pad("x", 2, value=b"PAD")[:2]["x"].tolist() == [[b"a", b"PAD"], [b"b", b"PAD"]]


def test_concat_in_a_loop_keeps_its_rows_and_pickles():
    table = counting(1)
    for length in range(1200):
        table = stoker.concat([table, counting(length % 3 + 1)])
    expected = [0] + [row for length in range(1200) for row in range(length % 3 + 1)]
    assert ids(stoker.DataLoader(pickle.loads(pickle.dumps(table)), 100)) == expected
