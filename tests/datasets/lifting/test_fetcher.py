"""Batches are lifted once that pays, by counts alone, and are checked against the user's code."""

import gc
import sys
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

import stoker
from stoker.datasets.lifting import array_rules
from stoker.datasets.lifting.batches import lift
from stoker.media.item_cache import ItemCache
from tests.datasets.lifting import corpus
from tests.datasets.lifting.comparing import Forgiving, check, from_cell
from tests.support import same


@contextmanager
def counted():
    """Counts the `lifts`, and the `rows` that a `__getitem__` of these tests is called for."""

    def count(frame, event, _):
        code = frame.f_code
        if event == "call" and code is lift.__code__:
            counts["lifts"] += 1
        elif event == "call" and code.co_name == "__getitem__":
            counts["rows"] += code.co_filename in (__file__, corpus.__file__)

    counts = Counter()
    sys.setprofile(count)
    try:
        yield counts
    finally:
        sys.setprofile(None)


class Rows(data.Dataset):
    def __init__(self, length):
        self.x = torch.arange(length * 4.0).reshape(length, 4)
        self.y = np.arange(length)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Unliftable(Rows):
    def __init__(self, length):
        self.x = list(range(length))

    def __getitem__(self, index):
        return self.x[index] + torch.rand(1)


class MostlyRowByRow(Rows):
    def __getitem__(self, index):
        return self.x[index].sum(), self.x[index].max()


def test_one_batch_of_cheap_rows_at_each_step_is_tried_once():
    loader = stoker.DataLoader(Rows(1000), 128, shuffle=True)
    with counted() as counts:
        for _ in range(20):
            next(iter(loader))
    assert counts == {"lifts": 1, "rows": 20 * 128}


def test_a_new_loader_over_a_few_cheap_rows_tries_nothing():
    with counted() as counts:
        list(stoker.DataLoader(Rows(256), 64))
    assert counts == {"rows": 256}


@pytest.mark.parametrize(
    ("dataset", "size"), [(Rows(150), 16), (Rows(2000), 8), (MostlyRowByRow(2000), 500)]
)
def test_what_would_not_pay_runs_as_written(dataset, size):
    loader = stoker.DataLoader(dataset, size)
    with counted() as counts:
        list(loader), list(loader)
    assert counts["rows"] == 2 * len(dataset) and counts["lifts"] <= 3


def test_a_long_epoch_of_cheap_rows_is_lifted_after_its_first_batches():
    with counted() as counts:
        batches = list(stoker.DataLoader(Rows(5120), 256))
    assert 256 <= counts["rows"] < 1024
    same(batches, list(data.DataLoader(Rows(5120), 256)))


@pytest.mark.parametrize("kind", [corpus.Photos, corpus.Hdf5EachTime, corpus.Saved])
def test_costly_rows_are_lifted_from_the_first_batch(root, kind):
    with counted() as counts:
        next(iter(stoker.DataLoader(kind(root), batch_sampler=[[*range(corpus.ROWS)] * 2])))
    assert counts["rows"] == 3  # those of the check


def test_refusals_are_remembered_across_epochs():
    loader = stoker.DataLoader(Unliftable(20), 2)
    with counted() as counts:
        for _ in range(20):
            list(loader)
    assert counts == {"lifts": 4, "rows": 400}
    assert "test_fetcher.py:" in loader.explain()


def test_a_file_that_the_first_call_opens_is_lifted_from_the_second_batch(root):
    rows = [*range(corpus.ROWS)] * 8
    with counted() as counts:
        list(stoker.DataLoader(corpus.OpenedOnFirstUse(root), batch_sampler=[rows] * 3))
    assert counts["rows"] == len(rows) + 3


class Doubled(Rows):
    def __getitem__(self, index):
        return self.x[index] * 2, self.y[index]


def is_one_array(samples):
    """Whether the samples are rows of one array, as lifted ones are."""
    return len({x.untyped_storage().data_ptr() for x, _ in samples}) == 1


def test_workers_that_are_not_persistent_lift_in_each_epoch():
    loader = stoker.DataLoader(Doubled(2048), 1024, num_workers=2, collate_fn=is_one_array)
    assert [*loader, *loader] == [True] * 4


class Unsized(Rows):
    def __len__(self):
        self.asked = True
        raise NotImplementedError


@pytest.mark.parametrize("workers", [0, 1])
def test_the_length_is_not_asked_for(workers):
    dataset, batches = Unsized(2000), [list(range(2000))]
    loader = stoker.DataLoader(dataset, batch_sampler=batches, num_workers=workers)
    same(list(loader), list(data.DataLoader(dataset, batch_sampler=batches)))
    assert "is lifted" in loader.explain() and not hasattr(dataset, "asked")


@pytest.mark.usefixtures("always_lifted")
def test_an_error_has_the_users_own_lines(root):
    with pytest.raises(IndexError) as raised:
        list(stoker.DataLoader(corpus.OutOfRange(root), 7))
    assert traceback.extract_tb(raised.tb)[-1].line == "return self.y[i + 1]"


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_and_spawned_workers(root, context):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    check(lambda: data.Subset(corpus.Photos(root), [*range(corpus.ROWS)] * 2), size=14, **options)


@pytest.mark.usefixtures("always_lifted")
def test_subsets_seeds_and_resuming(root):
    check(lambda: data.Subset(corpus.Photos(root), np.arange(9)[::-1]))
    loaders = [
        stoker.DataLoader(corpus.Photos(root), 3, True, seed=1, optimize=each)
        for each in (True, False, True)
    ]
    next(batches := iter(loaders[0]))
    loaders[2].load_state_dict(loaders[0].state_dict())
    same([rest := list(batches), list(loaders[2])], [list(loaders[1])[1:], rest])
    assert "optimize is off" in loaders[1].explain()


@pytest.mark.usefixtures("always_lifted")
def test_a_rule_that_is_wrong_is_caught_and_retired(root, monkeypatch, caplog):
    monkeypatch.setattr(array_rules, "take", lambda array, rows: array[rows] * 2)
    assert "a check has found" in check(lambda: corpus.Pairs(root)).explain()
    assert "Pairs in bulk gave other values" in caplog.text


@pytest.mark.usefixtures("always_lifted")
@pytest.mark.parametrize(
    ("owner", "name", "make"),
    [
        (torch, "load", corpus.Saved),
        (np, "load", corpus.SavedArrays),
        (Image, "open", corpus.AnyMode),
        (Image, "fromarray", corpus.TwoViews),
        (Image.Image, "resize", corpus.PhotosToArrays),
        (h5py, "File", corpus.Hdf5EachTime),
        (h5py.Group, "__getitem__", corpus.Hdf5EachTime),
        (h5py.Dataset, "__getitem__", corpus.Hdf5),
        (data.Subset, "__getitems__", lambda root: data.Subset(corpus.Pairs(root), range(9))),
    ],
)
def test_code_that_is_patched_between_epochs_runs_as_often_as_it_would(
    root, monkeypatch, owner, name, make
):
    def counting(*args, **keywords):
        calls[kind] += 1
        return real(*args, **keywords)

    real, calls = getattr(owner, name), Counter()
    for kind in (stoker.DataLoader, data.DataLoader):
        list(loader := kind(make(root), 7))
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, counting)
            list(loader)
    assert calls[stoker.DataLoader] == calls[data.DataLoader] > 0


@pytest.mark.usefixtures("always_lifted")
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("limit", [None, 10_450])
def test_pillows_limit_on_pixels_is_obeyed_also_for_kept_images(root, monkeypatch, limit):
    loaders = [kind(Forgiving(root), 7) for kind in (stoker.DataLoader, data.DataLoader)]
    list(loaders[0])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    same(*map(list, loaders))
    assert ("is lifted" in loaders[0].explain()) == (limit is None)


@pytest.mark.usefixtures("always_lifted")
def test_a_registered_collate_function_is_called_once_for_each_batch(root, monkeypatch):
    class Marker:
        pass

    def collate_markers(batch, **_):
        sizes.append(len(batch))
        return 0

    sizes, dataset = [], from_cell(["return self.x[i], self.markers[i]"])(root)
    dataset.markers = [Marker()] * corpus.ROWS
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, Marker, collate_markers)
    list(stoker.DataLoader(dataset, 7))
    assert sizes == [7, 7]


@pytest.mark.usefixtures("always_lifted")
@pytest.mark.parametrize("kind", [corpus.TwoViews, corpus.Casts, corpus.Windows])
def test_the_default_dtype_is_obeyed(root, kind, caplog):
    torch.set_default_dtype(torch.float64)
    try:
        check(lambda: kind(root))
    finally:
        torch.set_default_dtype(torch.float32)
    assert "other values" not in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_decoded_images_are_kept_and_go_with_their_loader(root, workers):
    dataset = data.Subset(corpus.Photos(root), [*range(corpus.ROWS)] * 4)
    gc.disable()
    try:
        list(loader := stoker.DataLoader(dataset, 28, num_workers=workers))
        cache = weakref.ref(ItemCache.of(dataset))
        assert cache().used > corpus.ROWS * 150 * 127 * 3
        del loader
        assert cache() is None
    finally:
        gc.enable()
