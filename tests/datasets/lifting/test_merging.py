"""The members of a `ConcatDataset` are lifted apart, and their rows and draws keep their order."""

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from tests.datasets.lifting import corpus
from tests.datasets.lifting.comparing import check
from tests.datasets.lifting.test_batches import strides
from tests.datasets.lifting.test_fetcher import Rows, counted
from tests.support import same

JOINED = {kind.__name__: kind for kind in corpus.LIFTED + corpus.TRAPS if "Joined" in kind.__name__}


@pytest.mark.usefixtures("always_lifted")
@pytest.mark.parametrize("size", [2, 9, 35])
@pytest.mark.parametrize("name", [name for name in JOINED if JOINED[name] in corpus.LIFTED])
def test_no_batch_is_refused(root, name, size):
    loader = check(lambda: JOINED[name](root), size=size)
    assert not loader._resources.fetcher.history.last_refusal


@pytest.mark.usefixtures("always_lifted")
@pytest.mark.parametrize("name", ["JoinedChannelsLast", "JoinedLayouts"])
def test_batches_lie_in_memory_as_they_would(root, name):
    def layouts(kind):
        torch.manual_seed(0)
        return list(map(strides, kind(JOINED[name](root), 3, True)))

    assert layouts(stoker.DataLoader) == layouts(data.DataLoader)


@pytest.mark.usefixtures("always_lifted")
@pytest.mark.parametrize("rows", [[-1, 3], np.array([20, 3]), torch.tensor([20, 3])], ids=repr)
def test_unusual_indices(root, rows):
    dataset = corpus.Tensors(root) + corpus.Tensors(root)
    same(*(list(each.DataLoader(dataset, batch_sampler=[rows])) for each in (stoker, data)))


@pytest.mark.parametrize(("members", "is_lifted"), [(2, True), (100, False)])
def test_each_member_must_have_enough_rows_in_a_batch(members, is_lifted):
    dataset = data.ConcatDataset([Rows(10_000 // members) for _ in range(members)])
    with counted() as counts:
        list(stoker.DataLoader(dataset, 500, shuffle=True))
    assert (counts["rows"] < 5000) == is_lifted
