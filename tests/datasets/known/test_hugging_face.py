"""A Hugging Face Dataset gives PyTorch's batches in each format, inside each wrapper."""

import datasets
import numpy as np
import pytest
from torch.utils import data

from tests.datasets.known.support import assert_as_pytorch, assert_same_epoch, is_known

ROWS = 6
WRAPPERS = {
    "bare": lambda inner: inner,
    "Subset": lambda inner: data.Subset(inner, [4, 0, -1]),
    "StackDataset": lambda inner: data.StackDataset(inner, inner),
    "ConcatDataset": lambda inner: data.ConcatDataset([inner, inner]),
    "Subset of one": lambda inner: data.Subset(data.ConcatDataset([inner, inner]), range(1, 9)),
    "one of Subsets": lambda inner: data.ConcatDataset([data.Subset(inner, [1, 2]), inner]),
    "one of stacks": lambda inner: data.ConcatDataset([data.StackDataset(a=inner)] * 2),
}


def numbers(**more):
    columns = {
        "double": 1700000001.5 + np.arange(ROWS),
        "half": np.arange(ROWS, dtype="f2"),
        "short": np.arange(ROWS, dtype="i2"),
        "flag": [True, False] * (ROWS // 2),
        "vector": [[0.1, row] for row in range(ROWS)],
    }
    return datasets.Dataset.from_dict(columns | more)


def with_types(samples):
    if isinstance(samples, dict):
        return {key: with_types(value) for key, value in samples.items()}
    if isinstance(samples, list | tuple):
        return list(map(with_types, samples))
    return f"{type(samples)} {getattr(samples, 'dtype', '')} {samples!r}"


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("style", [None, "numpy", "torch"])
def test_batches(style, wrapper):
    dataset = WRAPPERS[wrapper](numbers().with_format(style))
    assert is_known(dataset)
    assert_same_epoch(dataset)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("style", [None, "numpy", "torch"])
def test_the_samples_that_a_collate_fn_gets(style, wrapper):
    more = {"gaps": [1, None] * 3, "ragged": [[0.1] * n for n in range(ROWS)], "text": [*"abcdef"]}
    dataset = WRAPPERS[wrapper](numbers(**more).with_format(style))
    assert is_known(dataset, collate_fn=with_types)
    assert_same_epoch(dataset, collate_fn=with_types)


@pytest.mark.parametrize("style", [None, "numpy", "torch"])
def test_members_of_different_types(style):
    columns = [np.arange(ROWS, dtype="f4"), np.arange(ROWS) + 0.1, np.arange(ROWS, dtype="i2")]
    members = [datasets.Dataset.from_dict({"x": each}).with_format(style) for each in columns]
    assert_as_pytorch(lambda kind: list(kind(data.ConcatDataset(members), 2)))
