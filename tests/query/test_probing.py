"""Which results of `map` are ragged: as learnt from a few rows, or as `ragged=` says."""

import json

import numpy as np
import pytest
import torch

import stoker
from tests.support import counting, same

LENGTHS = [3, 3, 5, 1]


def whole(source, name="ids"):
    return next(iter(stoker.DataLoader(source, 10_000)))[name]


def jsonl(folder, rows):
    (path := folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenize(row):
    return {"ids": [1] * len(row["text"])}


CASES = {
    "nested": (
        lambda n: {"messages": [{"role": "user", "content": "a" * n}]},
        lambda t: t.map(lambda row: tokenize({"text": row["messages"][0]["content"]})),
    ),
    "turns": (
        lambda n: {"messages": [{"content": "a" * (60 // n)}] * n},
        lambda t: t.map(lambda row: tokenize({"text": row["messages"]})),
    ),
    "after a map": (
        lambda n: {"text": "a" * n},
        lambda t: t.map(lambda row: {"text": row["text"].upper()}).map(tokenize),
    ),
    "after a map of lists": (
        lambda n: {"text": "a" * n},
        lambda t: t.map(lambda row: {"words": list(row["text"])}).map(
            lambda row: tokenize({"text": row["words"]})
        ),
    ),
    "bytes": (
        lambda n: {"text": "a" * n},
        lambda t: t.map(lambda row: {"text": row["text"].encode()}).map(tokenize),
    ),
    "sizes that cancel": (
        lambda n: {"text": "a" * n, "b": "b" * (9 - n)},
        lambda t: t.map(tokenize),
    ),
    "missing text": (
        lambda n: {"text": "a" * n, "note": None if n == 3 else "x"},
        lambda t: t.map(tokenize),
    ),
    "batched": (
        lambda n: {"chat": {"text": "a" * n}},
        lambda t: t.map(lambda b: {"ids": [tokenize(c)["ids"] for c in b["chat"]]}, batched=True),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("opener", [stoker.open, stoker.stream])
def test_a_result_that_follows_any_input_is_ragged(tmp_path, opener, name):
    row, steps = CASES[name]
    source = steps(opener(jsonl(tmp_path, map(row, LENGTHS))))
    assert source.fields["ids"].shape == (None,) and list(map(len, whole(source))) == LENGTHS


def test_a_ragged_input_that_first_varies_late(tmp_path):
    rows = [{"text": "a" * (1 + n % 3), "r": [1] * (2 + n // 999)} for n in range(1000)]
    table = stoker.open(jsonl(tmp_path, rows)).map(lambda row: {"ids": row["r"] * 2})
    assert list(map(len, whole(table)[-2:])) == [2, 3]


def test_results_of_one_length_stay_tensors(tmp_path):
    path = jsonl(tmp_path, [{"text": "a" * n, "v": [0.5, 1], "r": [1] * n} for n in LENGTHS])
    for source in (stoker.open(path), stoker.stream(path)):
        source = source.map(
            lambda row: {"ids": [len(row["text"])] * 2, "v": row["v"], "r": row["r"][:1]}
        )
        assert all(isinstance(whole(source, name), torch.Tensor) for name in ("ids", "v", "r"))


def test_a_row_that_is_never_read_may_fail():
    table = stoker.open({"chat": [{"text": "abc"}, {"text": "a"}, {}, {"other": "x" * 9}]})
    table = table.map(lambda row: {"n": len(row["chat"]["text"])}).subset([0, 1])
    assert whole(table, "n").tolist() == [3, 1]


def test_ragged_settles_it_either_way():
    def repeated(row):
        return {"ids": [7] * (row["i"] + 1), "pair": [0, 0]}

    with pytest.raises(stoker.DataError, match=r"row 1, field 'ids'.*ragged=\['ids'\]"):
        whole(counting(3).map(repeated))
    table = counting(3).map(repeated, ragged="ids")
    assert list(map(len, whole(table))) == [1, 2, 3] and whole(table, "pair").shape == (3, 2)
    assert isinstance(whole(table.subset([1, 1])), list)

    runs = stoker.open({"ids": [[1, 2, 3], [4, 5]]}).map(dict)
    assert runs.map(lambda row: {"ids": row["ids"][:2]}).fields["ids"].shape == (None,)
    cut = runs.map(lambda row: {"ids": row["ids"][:2]}, ragged=[])
    same(whole(cut), torch.tensor([[1, 2], [4, 5]]))
    with pytest.raises(stoker.DataError, match="ragged="):
        whole(runs.map(dict, ragged=[]))
    for name, words in (("idz", "mean 'ids'"), ("i", "no length")):
        with pytest.raises(stoker.DataError, match=words):
            counting(3).map(lambda row: repeated(row) | row, ragged=[name])


@pytest.mark.parametrize("rows", [[1], [0, 1]])
def test_a_later_number_of_another_type_is_exact_or_an_error(rows):
    def table(first, second):
        return counting(2).map(lambda row: {"v": second if row["i"] else first})["v"]

    assert table(np.float64(0.1), np.float32(0.5))[rows][-1] == 0.5
    same(table(np.float32(0.1), 3)[rows][-1], np.float32(3))
    with pytest.raises(stoker.DataError, match="one type"):
        table(np.float64(0.5), np.int64(2**60 + 1))[rows]


def test_a_first_result_that_is_empty_does_not_make_floats():
    table = counting(3).map(lambda row: {"ids": [7] * row["i"], "words": ["a"] * row["i"]})
    same(whole(table.pad("ids")), torch.tensor([[0, 0], [7, 0], [7, 7]]))
    assert whole(table, "words") == [[], ["a"], ["a", "a"]]


def test_a_map_cannot_change_what_an_earlier_one_keeps():
    kept = {"seen": []}
    table = counting(2).map(lambda _: {"m": kept})
    table = table.map(lambda row: {"n": row["m"]["seen"].append(1) or len(row["m"]["seen"])})
    assert whole(table, "n").tolist() == [1, 1] and kept == {"seen": []}
