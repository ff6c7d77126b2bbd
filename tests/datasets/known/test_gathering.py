"""Batches that are gathered from tensors equal PyTorch's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import stoker
from stoker.datasets.plain import PlainFetcher
from tests.datasets.known.support import assert_as_pytorch, assert_same_epoch
from tests.support import same


def tensors(length, width=2, dtype=torch.float32):
    return data.TensorDataset(torch.rand(length, width).to(dtype), torch.arange(length))


@st.composite
def nested(draw, width, depth=2):
    shape = draw(st.sampled_from(["tensors", "subset", "concat"] if depth else ["tensors"]))
    if shape == "tensors":
        dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.bfloat16]))
        return tensors(draw(st.integers(1, 9)), width, dtype)
    if shape == "concat":
        members = draw(st.lists(nested(width, depth - 1), min_size=1, max_size=5))
        return data.ConcatDataset([tensors(0, width), *members])
    parent = draw(nested(width, depth - 1))
    indices = draw(st.lists(st.integers(-len(parent), len(parent) - 1), min_size=1, max_size=12))
    return data.Subset(parent, draw(st.sampled_from([list, np.array, torch.tensor]))(indices))


@given(st.sampled_from([2, 600]).flatmap(nested), st.booleans())
def test_any_nest_of_wrappers(dataset, reads_ahead):
    options = {"num_workers": 1, "worker_method": "thread"} if reads_ahead else {}
    order = torch.randperm(len(dataset)).tolist()
    found = list(stoker.DataLoader(dataset, 5, sampler=order, **options))
    same(found, list(data.DataLoader(dataset, 5, sampler=order)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("width", [2, 600])
def test_no_sample_is_taken_by_itself(monkeypatch, width, workers):
    monkeypatch.setattr(PlainFetcher, "fetch", None)
    joined = data.ConcatDataset([tensors(30, width), data.Subset(tensors(40, width), range(30))])
    assert_same_epoch(data.StackDataset(a=joined, b=tensors(60)), num_workers=workers)


def test_many_small_members():
    assert_same_epoch(data.ConcatDataset([tensors(2) for _ in range(100)]))


@pytest.mark.parametrize("indices", [[0.0, 1.0], np.ones(2), [0, 5], [-6, 0]])
@pytest.mark.parametrize("width", [2, 600])
def test_wrong_indices_raise(indices, width):
    with pytest.raises(IndexError):
        list(stoker.DataLoader(data.Subset(tensors(5, width), indices), 2))


def test_a_tensor_with_a_gradient_keeps_it():
    dataset = data.TensorDataset(torch.ones(4, requires_grad=True))
    assert_as_pytorch(lambda kind: [batch[0].requires_grad for batch in kind(dataset, 2)])
