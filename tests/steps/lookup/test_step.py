"""`lookup`, against plain Python."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.formats.helpers import json_lines
from tests.support import same


@given(
    st.lists(st.lists(st.text("abé\0", max_size=3), max_size=5), min_size=1, max_size=9),
    st.sampled_from([None, 1, 3]),
)
def test_lookup_and_pad_equal_plain_python(tmp_path_factory, rows, length):
    rows.append(["a"])
    (path := tmp_path_factory.mktemp("words") / "a.jsonl").write_text(
        json_lines({"w": row} for row in rows), "utf-8"
    )
    vocab, width = {"a": 5, "": 6, "é": 7, "ab": 8, "a\0": 9}, length or max(map(len, rows))
    expected = torch.tensor(
        [([vocab.get(word, 1) for word in row] + [-1] * width)[:width] for row in rows]
    )
    for source in (stoker.open(path), stoker.open({"w": rows}), stoker.stream(path)):
        [batch] = stoker.DataLoader(
            source.lookup("w", vocab, unknown=1).pad("w", length, -1, "mask"), 99
        )
        same(batch, {"w": expected, "mask": expected != -1})


@given(st.lists(st.text("ab\0", max_size=3), unique=True, min_size=2), st.integers(0, 40))
def test_lookup_tells_long_words_apart(endings, length):
    words = ["x" * length + ending for ending in endings]
    found = stoker.open({"w": words}).lookup("w", words[1:], unknown=-1)["w"][:]
    assert found.tolist() == list(range(-1, len(words) - 1))


def test_lookup_names_an_unknown_word(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        json_lines([{"w": ["a"], "y": "cat"}, {"w": ["a", "zz"], "y": "dog"}])
    )
    same(stoker.open(path).lookup("y", ["dog", "cat"])["y"][:], np.array([1, 0]))
    with pytest.raises(stoker.DataError, match="a.jsonl, row 1, field 'w': 'zz'.*unknown="):
        stoker.open(path).lookup("w", ["a"])[:]
    with pytest.raises(stoker.DataError, match="lookup"):
        stoker.open(path).pad("w")


def test_lookup_of_numbers_missing_values_and_categories():
    frame = pd.DataFrame(
        {
            "n": [2**60 + 1, 7, 2**60],
            "f": [7, np.nan, 0.5],
            "t": ["b", None, "c"],
            "c": pd.Categorical(["b", None, "c"]),
            "r": [[7, 7], [], [8]],
        }
    )
    table, vocab = stoker.open(frame), [2**60, 7, None, "b"]
    found = table.lookup(list(frame.columns), vocab, unknown=-1)[:]
    assert [found[name].tolist() for name in "nftc"] == [[-1, 1, 0], [1, 2, -1], *[[3, 2, -1]] * 2]
    assert [row.tolist() for row in found["r"]] == [[1, 1], [], [-1]]
    assert table.lookup("f", frame["f"].unique())["f"][:].tolist() == [0, 1, 2]
    for name in "tc":
        with pytest.raises(stoker.DataError, match="row 1.*Add None"):
            table.lookup(name, ["b", "c"])[:]
    with pytest.raises(stoker.DataError, match="expected text"):
        table.lookup("n", ["7"], unknown=0)


def test_codes_stand_for_their_names_in_keys_and_maps():
    text = stoker.open(pd.DataFrame({"id": pd.Categorical(["1", "0", "1"], ["1", "0"])}))
    assert text.join({"y": [10, 11]}, on="id", key=int)["y"][:].tolist() == [11, 10, 11]
    other = stoker.open({"id": np.array([0, 1]), "y": np.array([10, 11])})
    assert text.join(other, on="id", key=int)["y"][:].tolist() == [11, 10, 11]
    table = stoker.open(pd.DataFrame({"c": pd.Categorical([30, 10, 20])}))
    for batched in (False, True):
        assert table.map(dict, batched).lookup("c", [30, 20, 10])["c"][:].tolist() == [0, 2, 1]
        assert table.map(lambda x: {"c": x["c"] + 1}, batched).fields["c"].names is None


def test_python_floats_find_narrower_ones():
    table = stoker.open({"x": np.array([0.1, 0.3, np.inf], "f4")})
    vocab = [0.1, 0.3, float(np.float32(0.3)), 1e300]
    assert table.lookup("x", vocab, unknown=9)["x"][:].tolist() == [0, 2, 9]
