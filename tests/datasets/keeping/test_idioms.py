"""A collate_fn's `torch.tensor` of arrays is made quicker, and nothing else about it changes."""

import traceback
import warnings

import numpy as np
import pytest
import torch
from stoker.datasets.lifting.stacking import with_quick_stacking

import stoker
from stoker.datasets.lifting import stacking
from tests.datasets.lifting import corpus
from tests.datasets.lifting.comparing import check
from tests.support import numbers, same

pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list")


@pytest.fixture
def stacked(monkeypatch):
    """The lengths of the lists that have been stacked, without the single rows of checks."""

    def collate(rows):
        lengths.extend([len(rows)] * (len(rows) > 1))
        return stoker.collate(rows)

    lengths = []
    monkeypatch.setattr(stacking, "collate", collate)
    return lengths


def convert(rows):
    return torch.tensor(rows)


def outcome(function, rows):
    try:
        result = function(rows)
    except Exception as error:
        return repr(error)
    return result, result.stride()


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u2", "i4", "i8", "u8", "f2", "f4", "f8", "c8"])
def test_types(dtype):
    rows = list(numbers(2, 600, dtype=dtype))
    same(outcome(with_quick_stacking(convert), rows), outcome(convert, rows))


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
    same(outcome(with_quick_stacking(convert), rows), outcome(convert, rows))


def test_a_default_device_and_a_patch_are_obeyed(monkeypatch):
    rows = list(numbers(2, 600))
    with torch.device("meta"):
        assert with_quick_stacking(convert)(rows).is_meta
    monkeypatch.setattr(torch, "tensor", len)
    assert with_quick_stacking(convert)(rows) == 2


class Collator:
    def by_key(self, samples, scale=2, *, keys=("x",)):
        self.calls = helper(samples)
        return {key: torch.as_tensor([each[key] for each in samples]) * scale for key in keys}


def helper(samples):
    return len(samples)


def test_a_method_with_defaults_and_comprehensions(stacked):
    collator, samples = Collator(), [{"x": row} for row in numbers(3, 600)]
    found = with_quick_stacking(collator.by_key)(samples)
    assert stacked == [3] and collator.calls == 3
    same(found, collator.by_key(samples))


def test_a_function_without_such_calls_is_left_alone():
    assert with_quick_stacking(helper) is helper


def test_errors_and_warnings_name_the_users_line():
    with pytest.raises(ValueError, match="expected sequence") as raised:
        with_quick_stacking(convert)([[1], [2, 3]])
    assert traceback.extract_tb(raised.tb)[-1].line == "return torch.tensor(rows)"
    with warnings.catch_warnings(record=True, action="always") as seen:
        with_quick_stacking(convert)(torch.ones(2))
    assert [each.filename for each in seen] == [__file__]


def first_fields(samples):
    return torch.as_tensor([sample[0] for sample in samples] * 200)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_stacks_whether_or_not_it_lifts(root, stacked, workers):
    check(lambda: corpus.Counting(root), collate_fn=first_fields, num_workers=workers)
    assert workers or stacked == [800, 800, 800, 400] * 2
