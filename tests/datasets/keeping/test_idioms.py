"""Slow idioms are made quicker, and nothing else about them changes."""

import functools
import traceback
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker.datasets.keeping import idioms
from stoker.datasets.keeping.rows import Experience, Rows
from stoker.datasets.lifting.scouting import scout
from tests.datasets.keeping.comparing import fingerprint
from tests.datasets.lifting import corpus
from tests.datasets.lifting.comparing import check
from tests.support import numbers, same

pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list")


def quickened(collate_fn):
    return Rows(Experience(), None, scout).collate_with(collate_fn)


@pytest.fixture
def stacked(monkeypatch):
    """The lengths of the lists of arrays that have been stacked."""

    def stack(rows):
        lengths.append(len(rows))
        return original(rows)

    lengths, original = [], idioms._stacked
    monkeypatch.setattr(idioms, "_stacked", stack)
    return lengths


def convert(rows):
    return torch.tensor(rows)


def outcome(function, rows):
    try:
        result = function(rows)
    except Exception as error:
        return repr(error)
    return result, result.stride()


def test_a_dtype_that_a_reader_has_built_is_as_good_as_numpys_own():
    rows = list(numbers(2, 600, dtype="f4").view(np.dtype("f4").newbyteorder("<")))
    same(idioms._stacked(rows).call(), convert(rows))


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u2", "i4", "i8", "u8", "f2", "f4", "f8", "c8"])
def test_types(dtype):
    rows = list(numbers(2, 600, dtype=dtype))
    same(outcome(quickened(convert), rows), outcome(convert, rows))


@pytest.mark.parametrize(
    "rows",
    [
        [],
        list(numbers(2, 30, 20).transpose(0, 2, 1)),
        list(numbers(2, 2, 3, 10, 10).transpose(0, 1, 4, 2, 3)),
        list(numbers(2, 10, 20, 3).transpose(0, 3, 1, 2)),
        list(numbers(2, 600)[:, ::-1]),
        list(numbers(2, 600, dtype=">f4")),
        [numbers(600), numbers(600, dtype="f8")],
        [numbers(600), numbers(601)],
        [numbers(600), numbers(600).tolist()],
        [np.array(1.0)] * 1100,
    ],
    ids=lambda _: "",
)
def test_unusual_rows(rows):
    same(outcome(quickened(convert), rows), outcome(convert, rows))


def test_a_default_device_and_a_patch_are_obeyed(monkeypatch):
    rows = list(numbers(2, 600))
    with torch.device("meta"):
        assert quickened(convert)(rows).is_meta
    monkeypatch.setattr(torch, "tensor", len)
    assert quickened(convert)(rows) == 2


class Collator:
    def by_key(self, samples, scale=2, *, keys=("x",)):
        self.calls = helper(samples)
        return {key: torch.as_tensor([each[key] for each in samples]) * scale for key in keys}


def helper(samples):
    return len(samples)


def test_a_method_with_defaults_and_comprehensions(stacked):
    collator, samples = Collator(), [{"x": row} for row in numbers(3, 600)]
    found = quickened(collator.by_key)(samples)
    assert stacked == [3] and collator.calls == 3
    same(found, collator.by_key(samples))


def test_a_function_without_such_calls_is_left_alone():
    assert quickened(helper) is helper


def test_errors_and_warnings_name_the_users_line():
    with pytest.raises(ValueError, match="expected sequence") as raised:
        quickened(convert)([[1], [2, 3]])
    assert traceback.extract_tb(raised.tb)[-1].line == "return torch.tensor(rows)"
    with warnings.catch_warnings(record=True, action="always") as seen:
        quickened(convert)(torch.ones(2))
    assert [each.filename for each in seen] == [__file__]


def first_fields(samples):
    return torch.as_tensor([sample[0] for sample in samples] * 200)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_stacks_whether_or_not_it_lifts(tmp_path, stacked, workers):
    corpus.write_files(tmp_path)
    check(lambda: corpus.Counting(tmp_path), collate_fn=first_fields, num_workers=workers)
    assert workers or stacked == [800, 800, 800, 400] * 2


NUMBERS = [st.integers(-(2**31), 2**31), st.integers(), st.floats(), st.booleans()]
LISTS = st.lists(st.sampled_from(NUMBERS), min_size=1, max_size=2).flatmap(
    lambda kinds: st.lists(st.one_of(kinds), min_size=1, max_size=4)
)
DTYPES = [None, torch.int64, torch.int32, torch.float32, torch.float64, torch.uint8, torch.float16]


def convert_in_all_ways(data, dtype):
    if dtype is torch.uint8:
        return torch.LongTensor(data)
    return torch.FloatTensor(data) if dtype is torch.float16 else torch.tensor(data, dtype=dtype)


@given(LISTS, st.sampled_from(DTYPES), st.booleans())
def test_lists_of_numbers(items, dtype, is_nested):
    def result(function):
        try:
            return fingerprint(tensor := function(data)), tensor.untyped_storage().resizable()
        except Exception as error:
            return repr(error)

    data = [items * 64] * 2 if is_nested else items * 128
    function = functools.partial(convert_in_all_ways, dtype=dtype)
    assert quickened(function) is not function
    assert result(quickened(function)) == result(function)


@pytest.mark.parametrize("order", "CF")
def test_a_shuffle_of_rows_draws_as_numpy_does(order):
    ours, theirs = (np.array(numbers(99, 3, 2), order=order) for _ in range(2))
    generators = np.random.RandomState(0), np.random.RandomState(0)
    idioms._shuffle(np.random.RandomState.shuffle, generators[0], ours).call()
    generators[1].shuffle(theirs)
    same([ours, generators[0].rand()], [theirs, generators[1].rand()])
