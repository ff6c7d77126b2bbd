"""The life of worker processes, and the tensors that come back from them."""

import gc
import multiprocessing
import time
import weakref

import pytest
import torch
from torch.utils import data

import stoker
from tests.support import counting, ids, same


class Flowing(data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


DATASETS = {
    "list": lambda: list(range(8)),
    "iterable": Flowing,
    "table": lambda: counting(8).map(dict),
    "tensors": lambda: data.TensorDataset(torch.arange(8)),
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("finishes", [True, False])
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("name", DATASETS)
def test_persistent_workers_end_with_their_loader(no_collector, name, seed, finishes):
    before = set(multiprocessing.active_children())
    options = {"num_workers": 1, "persistent_workers": True, "collate_fn": list, "seed": seed}
    loader = stoker.DataLoader(DATASETS[name](), 2, **options)
    list(loader) if finishes else next(iter(loader))
    assert len(set(multiprocessing.active_children()) - before) == 1
    del loader
    assert set(multiprocessing.active_children()) <= before


def test_no_cycle_keeps_a_dropped_loaders_dataset(no_collector):
    alive = weakref.ref(table := counting(8))
    list(stoker.DataLoader(table, 2, shuffle=True, seed=0))
    del table
    assert alive() is None


@pytest.mark.parametrize("side", [4, 100, 400])  # by the pipe, in shared memory, and in a slot
@pytest.mark.parametrize("name", ["list", "iterable", "table"])
def test_tensors_keep_their_strides_and_share_what_they_shared(name, side):
    def views(_):
        images = torch.arange(6.0 * side * side).view(2, 3, side, side)
        last = images.contiguous(memory_format=torch.channels_last)
        return [
            images,
            images[:, 1:],
            images.mT,
            images[0, 0, 0],
            last,
            last[:1].expand(5, -1, -1, -1),
        ]

    [found] = stoker.DataLoader(DATASETS[name](), 8, collate_fn=views, num_workers=1)
    same(found, expected := views(None))
    assert [x.stride() for x in found] == [x.stride() for x in expected]
    found[0].fill_(-1)
    assert all((x == -1).all() for x in found[1:4]) and found[4].min() == 0


def test_a_collate_fn_may_fill_one_buffer_again_and_again():
    buffer = torch.empty(100)
    loader = stoker.DataLoader(range(50), collate_fn=lambda x: buffer.fill_(x[0]), num_workers=1)
    assert [batch.unique().item() for batch in loader] == list(range(50))


class Gated(data.Dataset):
    """Row 0 waits until it is let through."""

    def __init__(self, bad=()):
        self.gate, self.bad = multiprocessing.Event(), bad

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 0:
            self.gate.wait()
        if index in self.bad:
            raise ValueError("bad")
        return {"i": index}


@pytest.mark.parametrize("method", ["process", "thread"])
def test_a_timeout_is_no_batch(method):
    dataset = Gated()
    loader = stoker.DataLoader(dataset, num_workers=1, timeout=0.05, worker_method=method)
    batches, found = iter(loader), []
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    assert loader.state_dict()["batch"] == 0
    dataset.gate.set()
    while len(found) < 2:
        try:
            found.append(next(batches))
        except RuntimeError:
            time.sleep(0.05)
    assert ids(found) == [0, 1] and loader.state_dict()["batch"] == 2


def test_bad_rows_are_replaced_in_batches_that_come_out_of_order():
    dataset = Gated(bad=[3])
    options = {"num_workers": 2, "in_order": False, "on_error": "replace"}
    batches = iter(stoker.DataLoader(dataset, batch_sampler=[[0], [2, 3]], **options))
    assert ids([next(batches)]) == [2, 2]
    dataset.gate.set()
    assert ids(batches) == [0]
