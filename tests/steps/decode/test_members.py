"""`decode` of a shard's text, numbers, JSON and arrays."""

import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import stoker
from tests.formats.helpers import write_tar
from tests.support import same


def saved(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def shard(folder, **columns):
    rows = enumerate(zip(*columns.values(), strict=True))
    members = [(f"{n}.{x}", data) for n, row in rows for x, data in zip(columns, row, strict=True)]
    return write_tar(folder / "a.tar", members)


@pytest.mark.parametrize("opener", [stoker.open, stoker.stream])
def test_members_become_values(tmp_path, opener):
    texts, documents = ["é\n", "", "b"], [{"a": [1]}, None, {"b": 2**70}]
    path = shard(
        tmp_path,
        txt=[each.encode() for each in texts],
        cls=[b"7", b"12\n", b"-1"],
        json=[json.dumps(each).encode() for each in documents],
        **{"depth.NPY": [saved(np.full((2, 3), n, ">f4")) for n in range(3)]},
    )
    names = {"caption": "txt", "label": "cls", "json": "json", "depth": "depth.npy"}
    [batch] = stoker.DataLoader(opener(path, names).decode(list(names)), 3)
    assert (batch["caption"], batch["json"]) == (texts, documents)
    same(batch["label"].numpy(), np.array([7, 12, -1]))
    same(batch["depth"].numpy(), np.arange(3, dtype="f4").repeat(6).reshape(3, 2, 3))


@given(st.lists(arrays.array_shapes(min_dims=2, max_dims=2, min_side=0), min_size=1), st.booleans())
def test_arrays_of_any_shapes_and_order(shapes, fortran):
    rows = [np.arange(a * b, dtype="i2").reshape(a, b) + n for n, (a, b) in enumerate(shapes)]
    files = [saved(np.asfortranarray(each) if fortran else each) for each in rows]
    table = stoker.open({"npy": files}).decode("npy", ragged=True)
    same(list(table["npy"][:]), rows)


@pytest.mark.parametrize(
    ("name", "good", "bad", "words"),
    [
        ("txt", b"a", b"\xff", "UTF-8"),
        ("cls", b"1", b"0x10", "whole number"),
        ("cls", b"1", b"9" * 30, "whole number"),
        ("cls", b"1", b"", "whole number"),
        ("json", b"{}", b"{", "JSON"),
        ("npy", saved(np.ones(2)), saved(np.ones(2))[:-1], "truncated"),
        ("npy", saved(np.ones(2)), saved(np.ones(2, "i8")), "int64"),
        ("npy", saved(np.ones(2)), saved(np.ones(3)), "ragged=True"),
        ("npy", saved(np.ones(2)), saved(np.array([None])), "Python objects"),
    ],
)
def test_a_bad_member_is_named(tmp_path, name, good, bad, words):
    table = stoker.open(shard(tmp_path, **{name: [good, bad, good]})).decode(name)
    with pytest.raises(stoker.DataError, match=f"a.tar, row 1, field '{name}'.*{words}"):
        table[:]
