"""`lookup`, against plain Python."""

import numpy as np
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
        json_lines({"w": row} for row in rows)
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
